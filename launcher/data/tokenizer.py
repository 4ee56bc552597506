"""Tokenizers: `bytes`, or a tokenizer.json from a file, a folder or the hub."""

import array
import bisect
import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.rows import ids_of
from launcher.errors import SettingError

Json = dict[str, Any]

_KEY = "data.tokenizer"
_DEFINITION = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_REMEMBERED_WORDS = 50_000
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer:
    def __init__(self, definition: Json, eos_token: str, config: Json) -> None:
        """`definition` is a parsed tokenizer.json, and `config` the tokenizer_config.json beside it."""
        import tokenizers

        # Left in, these would cut or pad documents, add tokens to them, or make their ids random.
        definition = definition | {"truncation": None, "padding": None, "post_processor": None}
        if definition["model"].get("dropout"):
            definition["model"] = definition["model"] | {"dropout": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        if eos_token not in self._special_tokens():
            self._backend.add_special_tokens([eos_token])
        self._backend.encode_special_tokens = True
        self._eos_token, self._config = eos_token, config

        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.eos_id = vocabulary[eos_token]
        self.vocab_size = max(vocabulary.values()) + 1
        reserved = self._special_tokens() - {eos_token}
        self.used_ids = max(number for token, number in vocabulary.items() if token not in reserved) + 1
        """Text never gets the ids from here on. Some published models have no rows for those."""
        behaviour = _behaviour(json.loads(self._backend.to_str()))
        self.fingerprint = hashlib.sha256(json.dumps([behaviour, self.eos_id]).encode()).hexdigest()[:32]
        self.is_bytes = behaviour == _behaviour(_bytes_definition())
        # Unigram and word-level models can reach a special token through their own vocabulary.
        self._can_spell_end = self._backend.model.id_to_token(self.eos_id) is not None

    def __setstate__(self, state: Json) -> None:
        self.__dict__ = state
        # The backend's own pickle leaves this out.
        self._backend.encode_special_tokens = True

    def remember_more_words(self) -> None:
        """The library keeps the ids of the first 10,000 words that it meets, which is few for a corpus."""
        # It has no public setting for a loaded model. Without this method, tokenising is only slower.
        if resize := getattr(self._backend.model, "_resize_cache", None):
            resize(_REMEMBERED_WORDS)

    def encode(self, texts: Sequence[str], prompt_chars: Sequence[int] = ()) -> list[NDArray[np.int32]]:
        """Each text's ids. Nothing is added, and none of them is `eos_id`.

        A token that lies wholly within its text's first `prompt_chars` characters comes as `~id`.
        """
        prompts = prompt_chars or [0] * len(texts)
        if self.is_bytes:
            return [_bytes_of(text, prompt) for text, prompt in zip(texts, prompts, strict=True)]
        encoded = self._encode(texts, prompts)
        for number, text in enumerate(texts):
            if self._can_spell_end and (ids_of(encoded[number]) == self.eos_id).any():
                first, rest = re.escape(self._eos_token[:1]), re.escape(self._eos_token[1:])
                parts = re.split(f"(?<={first})(?={rest})", text)
                starts = itertools.accumulate(map(len, parts[:-1]), initial=0)
                ids = np.concatenate(self._encode(parts, [max(prompts[number] - at, 0) for at in starts]))
                encoded[number] = ids[ids_of(ids) != self.eos_id]
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._backend.decode([int(token) for token in ids], skip_special_tokens=False))

    def files(self) -> dict[str, bytes]:
        """Files that transformers and `load_tokenizer` both load as this tokenizer."""
        # The generic class takes tokenizer.json as it is, where a model's own class rebuilds parts of it.
        config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self._eos_token}
        config |= {
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        for role in ("bos_token", "pad_token", "unk_token"):
            if (token := _spelling(self._config.get(role))) in self._special_tokens():
                config[role] = token
        if self._config.get("chat_template"):
            config["chat_template"] = self._config["chat_template"]
        return {_DEFINITION: self._backend.to_str().encode(), _CONFIG: json.dumps(config, indent=2).encode()}

    def _encode(self, texts: Sequence[str], prompts: Sequence[int]) -> list[NDArray[np.int32]]:
        # The fast form does not work out offsets.
        encode = self._backend.encode_batch if any(prompts) else self._backend.encode_batch_fast
        encoded = []
        for encoding, prompt in zip(encode(list(texts), add_special_tokens=False), prompts, strict=True):
            ids = np.frombuffer(array.array("I", encoding.ids), np.int32)
            if prompt:
                count = bisect.bisect_right(encoding.offsets, prompt, key=lambda span: span[1])
                ids[:count] = ~ids[:count]
            encoded.append(ids)
        return encoded

    def _special_tokens(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}


def _bytes_of(text: str, prompt_chars: int) -> NDArray[np.int32]:
    ids = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    if prompt_chars:
        count = len(text[:prompt_chars].encode())
        ids[:count] = ~ids[:count]
    return ids


def load_tokenizer(spec: str) -> Tokenizer:
    """`spec` is `bytes`, a tokenizer.json, a folder that holds one, or a hub id."""
    if spec == "bytes":
        return Tokenizer(_bytes_definition(), _USUAL_ENDS[0], {})
    locate = _locator(spec)
    definition = _read(locate(_DEFINITION))
    if not definition:
        raise SettingError(
            _KEY,
            f"The tokenizer {spec} has no {_DEFINITION}. If transformers can load it, make one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER), and use that folder.",
        )
    with _refusing_others(spec):
        vocabulary = _vocabulary(definition)

    config = _read(locate(_CONFIG))
    ends = _possible_ends(config, locate, vocabulary)
    eos_token = next((token for token in ends if token and token in vocabulary), None)
    if eos_token is None:
        raise SettingError(
            _KEY,
            f"The tokenizer {spec} names no end-of-text token, which goes between documents. "
            f'Put {{"eos_token": "..."}}, with one of its tokens, in a {_CONFIG} beside its {_DEFINITION}.',
        )
    if "chat_template" not in config and (template := locate("chat_template.jinja")):
        config["chat_template"] = template.read_text(encoding="utf-8", errors="replace")
    with _refusing_others(spec):
        return Tokenizer(definition, eos_token, config)


@contextlib.contextmanager
def _refusing_others(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library raises nothing more specific.
        raise SettingError(_KEY, f"{spec} is not a tokenizer ({error!r}). Use a {_DEFINITION}.") from None


def _vocabulary(definition: Json) -> dict[str, int]:
    own = definition["model"]["vocab"]
    # A Unigram model lists its tokens with their scores.
    ids = own if isinstance(own, dict) else {token: number for number, (token, _) in enumerate(own)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}


def first_token(spec: str) -> int | None:
    """The id that the tokenizer, as published, puts before a text."""
    import tokenizers

    encoding = tokenizers.Tokenizer.from_str(
        json.dumps(_read(_locator(spec)(_DEFINITION)) | {"padding": None})
    ).encode("a")
    return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None


def _possible_ends(
    config: Json, locate: Callable[[str], Path | None], vocabulary: dict[str, int]
) -> Iterator[str | None]:
    yield _spelling(config.get("eos_token"))
    yield _spelling(_read(locate("special_tokens_map.json")).get("eos_token"))
    eos_id = _read(locate("config.json")).get("eos_token_id")
    eos_id = eos_id[0] if isinstance(eos_id, list) and eos_id else eos_id
    yield from (token for token, number in vocabulary.items() if number == eos_id)
    yield from _USUAL_ENDS


def _spelling(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _locator(spec: str) -> Callable[[str], Path | None]:
    """A function that finds each of the tokenizer's files by its usual name."""
    path = Path(spec).expanduser()
    if path.is_file() and path.name != _DEFINITION:
        # The files beside it may belong to another tokenizer.
        return {_DEFINITION: path}.get
    if path.exists():
        folder = path if path.is_dir() else path.parent
        return lambda name: folder / name if (folder / name).exists() else None
    if spec.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec):
        raise SettingError(
            _KEY, f"The tokenizer {spec!r} does not exist. Use bytes, a hub id, a folder or a {_DEFINITION}."
        )
    # Here, because it brings in the recipe's schema, which would slow the start of every worker.
    from launcher.data.hub import tokenizer_files

    return tokenizer_files(spec).get


def _read(path: Path | None) -> Json:
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SettingError(_KEY, f"Cannot read {path} as JSON: {error}. Use a whole {_DEFINITION}.") from None
    if not isinstance(content, dict):
        raise SettingError(_KEY, f"{path} does not hold a JSON object. Use the files of a saved tokenizer.")
    return content


def _behaviour(definition: Json) -> str:
    """All that decides which ids a text gets, in one spelling."""
    model = dict(definition["model"])
    tables = [model.pop("vocab"), model.pop("merges", None)]
    added = [[t["id"], t["content"]] if t["special"] else t for t in definition["added_tokens"]]
    settings = _switched_on([model, added, definition.get("normalizer"), definition.get("pre_tokenizer")])
    return json.dumps([settings, tables], sort_keys=True)


def _switched_on(value: Any) -> Any:
    """Without the options that are off, since new releases of tokenizers add such options."""
    if isinstance(value, dict):
        return {name: _switched_on(item) for name, item in value.items() if item or type(item) is int}
    return [_switched_on(item) for item in value] if isinstance(value, list) else value


def _bytes_definition() -> Json:
    """A byte-level BPE without merges, in which each byte's id is its value."""
    # The byte-level scheme spells a visible byte as itself, and numbers the others from U+0100 on.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    scheme = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": _USUAL_ENDS[0], **flags}],
        "pre_tokenizer": scheme,
        "decoder": scheme,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
