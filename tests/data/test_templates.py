import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from launcher.core.errors import InputError
from launcher.data import tokenizer
from launcher.data.stream import NO_LOSS, inputs_and_targets
from launcher.recipe.load import dump_recipe, load_recipe

TEMPLATE = "Q: {question}\nA: {answer}"


def write(*rows):
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "a.jsonl"


def test_a_template_joins_fields(read):
    path = write(
        {"n": 7, "meta": {"Title": "{t}"}, "turns": ["a", "b"]}, {"n": None, "meta": None, "turns": ["", ""]}
    )
    assert read(path, template="{{{n}}} {meta.title}: {turns.1}.") == [*b"{7} {t}: b.", 256]
    with pytest.raises(
        InputError, match=r"a\.jsonl:1: there is no field 'm'.*'n', 'meta', 'turns'.*template"
    ):
        read(path, template="{n} {m}")


@pytest.mark.parametrize("repeats", [1, 700])
def test_only_the_answer_and_the_end_are_targets(read, monkeypatch, repeats):
    monkeypatch.setattr(tokenizer, "PIECE_CHARS", 1100)
    path = write(
        {"question": "é or ü?" * repeats, "answer": "é it is" * repeats}, {"question": "2+2", "answer": 4}
    )
    plain = read(path, template=TEMPLATE)
    inputs, targets = inputs_and_targets(np.array([read(path, template=TEMPLATE, prompt_loss=False)]))
    assert inputs[0].tolist() == plain[:-1]
    assert targets[targets != NO_LOSS].tolist() == [*"é it is".encode() * repeats, 256, *b"4", 256]


@pytest.mark.parametrize("first", [2, 32_767, 128_000])
def test_a_token_that_reaches_into_the_answer_is_a_target(read, first):
    words = ["Q", ":", "Ġwhy", "Ċ", "A", "Ġbecause"]
    vocab = {"</s>": 0} | {word: first + number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "</s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.save("words.json")
    stored = read(
        write({"question": "why", "answer": "because"}), "words.json", template=TEMPLATE, prompt_loss=False
    )
    assert stored == [*(~vocab[word] for word in ["Q", ":", "Ġwhy", "Ċ", "A", ":"]), vocab["Ġbecause"], 0]


def test_a_template_survives_in_a_resolved_recipe():
    recipe = load_recipe("tiny", ['data.sources.qa={path: a.jsonl, template: "{q}\\n\\n{{x}}: {a}."}']).recipe
    assert recipe.data.sources["qa"].template == "{q}\n\n{{x}}: {a}."
    Path("resolved.yaml").write_text(dump_recipe(recipe))
    assert load_recipe("resolved.yaml", []).recipe == recipe


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("template: {text}", "double quotes"),
        ("template: '{q}\\n{a}'", "line break only in double quotes"),
        ("template: 'no field'", "fields in braces"),
        ("template: '{q} }'", "write {{ or }}"),
        ("template: '{\"q\": {q}}'", "write {{ or }}"),
        ("prompt_loss: false", "only a template says where a prompt ends"),
        ("template: '{q}', text_field: q", "Keep one"),
    ],
)
def test_a_wrong_template_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe("tiny", [f"data.sources.qa={{path: a.jsonl, {settings}}}"])
