"""Which tokenizer a run takes, when recipes extend one another and weights bring their own."""

from pathlib import Path

import numpy as np
import pytest

from launcher.core.errors import InputError
from launcher.data.tokenizer import load_tokenizer
from launcher.recipe.load import dump_recipe, load_recipe
from launcher.train.spec import read_spec
from tests.data.test_token_ids import llama_3
from tests.support.external import save_model

DONOR = ["model=null", "model.init_from=donor", "data.seq_len=16"]
TOKENS = "data.sources={a: tokens.npy}"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("donor"), "llama", vocab_size=400)
    llama_3(Path("donor"))
    np.save("tokens.npy", np.arange(200))


def spec(recipe, *overrides):
    """The same from the recipe and from its frozen copy."""
    loaded = load_recipe(recipe, overrides).recipe
    Path("frozen.yaml").write_text(dump_recipe(loaded))
    assert load_recipe("frozen.yaml").recipe == loaded
    return read_spec(loaded, allow_change=False)


def test_the_weights_own_tokenizer_replaces_an_inherited_one():
    Path("child.yaml").write_text("extends: tiny\nmodel: null")
    Path("grandchild.yaml").write_text("extends: child\nmodel: {init_from: donor}\ndata: {seq_len: 16}")
    for found in (spec("tiny", *DONOR), spec("grandchild.yaml")):
        assert found.tokenizer_id == load_tokenizer("donor").fingerprint
        assert (found.recipe.data.tokenizer, found.recipe.data.bos) == (None, True)


def test_an_inherited_tokenizer_serves_weights_that_have_none():
    for path in Path("donor").glob("tokenizer*"):
        path.unlink()
    assert spec("tiny", *DONOR).tokenizer.is_bytes
    with pytest.raises(InputError, match="needs a tokenizer, and donor has none"):
        spec("tiny", *DONOR, "data.tokenizer=null")


@pytest.mark.parametrize("order", [1, -1])
def test_a_tokenizer_named_beside_weights_with_other_ids_must_be_meant(order):
    named = [*DONOR[:1], *[*DONOR[1:], "data.tokenizer=bytes"][::order]]
    with pytest.raises(InputError, match="donor was trained with another tokenizer: id 4"):
        spec("tiny", *named)
    assert spec("tiny", *named, "data.replace_tokenizer=true").tokenizer.is_bytes


def test_the_weights_tokenizer_may_gain_tokens():
    from transformers import AutoTokenizer

    extended = AutoTokenizer.from_pretrained("donor")
    extended.add_tokens(["<|tool|>"], special_tokens=True)
    extended.save_pretrained("extended")
    assert "<|tool|>" in spec("tiny", *DONOR, "data.tokenizer=extended").tokenizer.special_ids()


def test_token_files_get_only_a_tokenizer_that_was_named_for_them():
    assert spec("tiny", TOKENS).tokenizer is None
    assert spec("tiny", TOKENS, "data.tokenizer=bytes").tokenizer.is_bytes
    assert spec("tiny", "data.sources.more=tokens.npy").tokenizer.is_bytes
    Path("mine.yaml").write_text("extends: tiny\ndata: {tokenizer: bytes, sources: {a: earlier.npy}}")
    assert spec("mine.yaml", TOKENS).tokenizer.is_bytes


def test_text_without_a_tokenizer_is_refused():
    with pytest.raises(InputError, match="needs a tokenizer"):
        spec("tiny", "data.tokenizer=null")


def test_bos_needs_a_start_token():
    with pytest.raises(InputError, match="names no start token"):
        spec("tiny", "data.bos=true")


@pytest.mark.slow
def test_a_resume_and_the_export_keep_the_weights_tokenizer_and_its_start_token(runs):
    from transformers import AutoTokenizer

    Path("a.txt").write_text("river lamp 2024\n</s>\n" * 200)
    runs.recipe.write_text(runs.recipe.read_text().replace("data:\n", "data:\n  tokenizer: bytes\n"))
    words = [*DONOR, "data.sources={a: a.txt}", "data.validation=0.1", "train.steps=2"]
    runs.start("run", *words, "--stop-after=1", status=75)
    expected = AutoTokenizer.from_pretrained("donor").encode("river 2024")
    Path("donor").rename("gone")
    assert "Changed" not in runs.start("run", *words)
    assert AutoTokenizer.from_pretrained("run/final").encode("river 2024") == expected and expected[0] == 1
