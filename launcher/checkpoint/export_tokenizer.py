"""Keeps `AutoTokenizer` from changing an export's ids.

For some model types, such as `qwen2`, it ignores the class that tokenizer_config.json names. It uses that
model's own class, which takes only the vocabulary from tokenizer.json.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.checkpoint.export_config import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, Json, encode
from launcher.errors import SettingError
from launcher.recipe.hf_config import CONFIG_FILE

_MODULE = "tokenization_plain"
_CODE = b'''"""Loads tokenizer.json as it is. The tokenizer class of this model type would give other ids."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def keeps_ids(config: Json, files: Mapping[str, bytes]) -> bool:
    """Whether `AutoTokenizer` gives tokenizer.json's ids when the files lie beside this config."""
    if TOKENIZER_FILE not in files:
        return True
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / CONFIG_FILE).write_bytes(encode(config))
        for name in files.keys() & {TOKENIZER_FILE, TOKENIZER_CONFIG_FILE}:
            (Path(folder) / name).write_bytes(files[name])
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception:  # A class fails in its own way on a vocabulary of another kind.
            return False
        if type(loaded) is PreTrainedTokenizerFast:
            return True
        return _rules(loaded) == _rules(PreTrainedTokenizerFast.from_pretrained(folder))


def with_plain_class(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """`AutoTokenizer` forces no class on a tokenizer that names code, whether or not that code is trusted."""
    config = json.loads(files.get(TOKENIZER_CONFIG_FILE, b"{}"))
    config["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.PlainTokenizer"]}
    return {**files, TOKENIZER_CONFIG_FILE: encode(config), f"{_MODULE}.py": _CODE}


def check_exportable(config: Json, files: Mapping[str, bytes]) -> None:
    """Refuse a model whose export could not be loaded with the ids of training."""
    if not (keeps_ids(config, files) or keeps_ids(config, with_plain_class(files))):
        raise SettingError(
            "data.tokenizer",
            f"transformers loads the tokenizer of every {config.get('model_type')} model with a class of its "
            "own, which would give other ids than training. Use that model's tokenizer, or another model.",
        )


def with_max_length(files: Mapping[str, bytes], length: int) -> dict[str, bytes]:
    """A tokenizer that truncates at less than `length` is told of the longer context."""
    config = json.loads(files.get(TOKENIZER_CONFIG_FILE, b"{}"))
    if config.get("model_max_length", length) >= length:
        return dict(files)
    return {**files, TOKENIZER_CONFIG_FILE: encode(config | {"model_max_length": length})}


def _rules(tokenizer: Any) -> list[Any]:
    """All that decides a text's ids."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    tables = [definition["model"].pop(name, None) for name in ("vocab", "merges")]
    steps = [definition[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
    return [tables, _without_defaults(steps), tokenizer.encode("a")]


def _without_defaults(value: Any) -> Any:
    """Files spell an unused option as null, false or "". `trim_offsets` changes no id."""
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items() if item and key != "trim_offsets"}
    return [_without_defaults(item) for item in value] if isinstance(value, list) else value
