import json
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from launcher.core.errors import SettingError
from launcher.data.tokenizer import load_tokenizer

TEXT = "def f(x):\n\treturn 'naïve 日本語 🙂' + 12345  \r\n" + "".join(map(chr, range(0x250)))
HUB = [
    pytest.param(name, marks=pytest.mark.hub)
    for name in ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
]


def words(size=10, end="</s>"):
    """A tokenizer in which the word `w7` has id 7, and the end of text has id 0."""
    backend = tokenizers.Tokenizer(models.WordLevel({end: 0} | {f"w{n}": n for n in range(1, size)}, "w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def saved(backend, folder="words", **config):
    Path(folder).mkdir()
    backend.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_bytes_are_their_own_ids():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (257, 256)
    assert [ids.tolist() for ids in tokenizer.encode([TEXT, ""])] == [list(TEXT.encode()), []]
    assert tokenizer.decode([*TEXT.encode(), 256]) == TEXT + "<|endoftext|>"


def test_the_fingerprint_of_bytes_never_changes():
    """Checkpoints hold it, and refuse to resume with another."""
    assert load_tokenizer("bytes").fingerprint == "fe8c79131c882141a331bc7980e5c114"


@pytest.mark.parametrize("spec", ["bytes", *HUB])
def test_its_files_load_as_the_same_tokenizer_here_and_in_transformers(spec, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(spec)
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 2}')
    ids = tokenizer.encode([TEXT])[0].tolist()

    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXT)["input_ids"] == ids
    assert (len(theirs), theirs.eos_token_id) == (tokenizer.vocab_size, tokenizer.eos_id)
    theirs.save_pretrained(tmp_path / "saved again")
    for path in (tmp_path, tmp_path / "tokenizer.json", tmp_path / "saved again"):
        again = load_tokenizer(str(path))
        assert again.fingerprint == tokenizer.fingerprint
        assert again.encode([TEXT])[0].tolist() == ids


@pytest.mark.parametrize("size", [65_536, 65_537, 128_256])
def test_large_ids_survive_the_cache(read, size):
    Path("a.txt").write_text(f"w65535 w{size - 1}")
    assert read("a.txt", saved(words(size))) == [65_535, size - 1, 0]


def test_documents_are_neither_cut_nor_padded():
    backend = words()
    backend.enable_truncation(2)
    backend.enable_padding(length=9, pad_token="</s>")
    backend.post_processor = processors.TemplateProcessing("w9 $A", special_tokens=[("w9", 9)])
    tokenizer = load_tokenizer(saved(backend))
    assert [ids.tolist() for ids in tokenizer.encode(["w2 w3 w4", "w5"])] == [[2, 3, 4], [5]]
    assert tokenizer.start_ids == (9,)
    assert tokenizer.fingerprint == load_tokenizer(saved(words(), "plain")).fingerprint


def test_the_fingerprint_follows_whatever_changes_ids():
    lowering = words()
    lowering.normalizer = tokenizers.normalizers.Lowercase()
    folders = [
        saved(words(), "a"),
        saved(words(11), "b"),
        saved(lowering, "c"),
        saved(words(), "d", eos_token="w3"),
    ]
    assert len({load_tokenizer(folder).fingerprint for folder in folders}) == 4


def test_the_end_token_comes_from_the_files_beside_it():
    folder = saved(words(end="STOP"))
    with pytest.raises(SettingError, match="names no end-of-text token"):
        load_tokenizer(folder)
    Path(folder, "config.json").write_text('{"eos_token_id": [4, 5]}')
    assert load_tokenizer(folder).eos_id == 4
    Path(folder, "tokenizer_config.json").write_text(
        '{"eos_token": {"__type": "AddedToken", "content": "w6"}}'
    )
    assert load_tokenizer(folder).eos_id == 6


def test_a_chat_template_travels_as_json():
    folder = saved(words())
    Path(folder, "chat_template.jinja").write_text("{{ messages }}")
    config = json.loads(load_tokenizer(folder).files()["tokenizer_config.json"])
    assert config["chat_template"] == "{{ messages }}"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("./missing", "does not exist"),
        ("missing.json", "does not exist"),
        (".", "has no tokenizer.json"),
        ("cut.json", "as JSON"),
        ("other.json", "is not a tokenizer"),
        ("bytes.", "neither a local path nor a model on the hub"),
    ],
)
def test_a_wrong_tokenizer_is_refused_by_its_key(spec, message):
    Path("cut.json").write_text('{"model": ')
    Path("other.json").write_text('{"layers": 2}')
    with pytest.raises(SettingError, match=message) as refusal:
        load_tokenizer(spec)
    assert refusal.value.key == "data.tokenizer"


def test_the_library_still_has_the_private_method_that_enlarges_its_word_cache():
    assert callable(models.BPE()._resize_cache)
