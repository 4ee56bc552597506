"""A template reaches the tokenizer with the white space that its author gave it."""

from pathlib import Path

import pytest

from launcher.recipe.load import dump_recipe, load_recipe, recipe_from_text

START = "# é 🙂 \nextends:\xa0tiny\t\ndata:\n  sources:\n    a:\n      path: a.jsonl\n      template: "


def template_of(text):
    return recipe_from_text(text, Path("r.yaml")).recipe.data.sources["a"].template


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("|\n        Q: {q} \n        A:\t\n        {a} \n", "Q: {q} \nA:\t\n{a} "),
        ("|-  \n          \n        {q}\n         \n        {a}\n           \n\t\n", "\n{q}\n \n{a}"),
        (">\n        {q}  \n        {a}\n", "{q}   {a}"),
        ("|+\n        {q}\n\n", "{q}\n\n"),
        ("|\n        Q:\xa0{q}\xa0\n        \xa0-\xa0{a}\n", "Q:\xa0{q}\xa0\n\xa0-\xa0{a}"),
        ('"Q\xa0:\xa0{q},\xa0{a} "  \n', "Q\xa0:\xa0{q},\xa0{a} "),
        ('"{q}\\n{a}\\n"\n', "{q}\n{a}\n"),
    ],
)
def test_a_template_keeps_its_white_space(written, meant):
    text = f"{START}{written}seed: 1\n"
    assert template_of(text) == meant
    assert template_of(dump_recipe(recipe_from_text(text, Path("r.yaml")).recipe)) == meant


def test_a_block_may_end_the_file_or_be_indented_with_no_break_spaces():
    assert template_of(START + "|\n        {q} ") == "{q} "
    pasted = (START + "|\n        {q} \n        {a}\n").replace("  ", "\xa0\xa0")
    assert template_of(pasted) == "{q} \n{a}"


@pytest.mark.parametrize("template", ["Q: {q} ", " {q}", "{q}\n{a}\n", "{q}", "[INST] {q} [/INST]"])
def test_set_takes_a_template_as_the_shell_gives_it(template):
    overrides = ["data.sources={a: a.jsonl}", f"data.sources.a.template={template}"]
    assert load_recipe("tiny", overrides).recipe.data.sources["a"].template == template
