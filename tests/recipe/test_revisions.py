import pytest

from launcher.core.errors import InputError
from launcher.recipe.load import dump_recipe, load_recipe

BASE = """
extends: tiny
model: {init_from: acme/a, revision: m}
data: {tokenizer: acme/b, tokenizer_revision: t}
distill: {teacher: acme/c, revision: d}
"""


def revisions(recipe):
    return recipe.model.revision, recipe.data.tokenizer_revision, recipe.distill.revision


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)
    return tmp_path / "base.yaml"


@pytest.mark.parametrize("text", ["1.10", "007", "1e5", "1234567", "1" * 40, "2024-01-01", "refs/pr/1"])
def test_a_revision_that_looks_like_a_number_stays_text(base, text):
    base.write_text(BASE.replace(": m}", f": {text}}}").replace(": t}", f": {text}}}"))
    recipe = load_recipe(base, [f"distill.revision={text}"]).recipe
    assert revisions(recipe) == (text,) * 3
    base.write_text(dump_recipe(recipe))
    assert load_recipe(base).recipe == recipe


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("model: {init_from: acme/other}", (None, "t", "d")),
        ("model: {init_from: null}", (None, "t", "d")),
        ("model: {init_from: acme/other, revision: new}", ("new", "t", "d")),
        ("model: {revision: new, init_from: acme/other}", ("new", "t", "d")),
        ("model: {init_from: acme/a}", ("m", "t", "d")),
        ("model: {hf: acme/a}", ("m", "t", "d")),
        ("model: {init_from: /runs/mine, hf: acme/a}", ("m", "t", "d")),
        ("model: {init_from: acme/other, hf: acme/other}", (None, "t", "d")),
        ("data: {tokenizer: bytes}", ("m", None, "d")),
        ("data: {tokenizer: null}", ("m", None, "d")),
        ("distill: {teacher: acme/other}", ("m", "t", None)),
        ("distill: {alpha: 0.1}", ("m", "t", "d")),
    ],
)
def test_a_revision_is_inherited_only_with_its_repository(base, keys, expected):
    (child := base.with_name("child.yaml")).write_text(f"extends: base.yaml\n{keys}\n")
    assert revisions(load_recipe(child).recipe) == expected
    assert revisions(load_recipe(base, [keys.replace(": ", "=", 1)]).recipe) == expected


def test_the_order_of_overrides_does_not_matter(base):
    words = ["distill.revision=new", "distill.teacher=acme/other"]
    assert load_recipe(base, words).recipe == load_recipe(base, words[::-1]).recipe
    assert load_recipe(base, words).recipe.distill.revision == "new"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.revision=v1", "model.revision is for a hub id"),
        ("data.tokenizer_revision=v1", "data.tokenizer_revision is for a hub id"),
        ("model.revision=../v1", "a branch, tag or commit"),
    ],
)
def test_a_revision_of_nothing_on_the_hub_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("tiny", [override])
