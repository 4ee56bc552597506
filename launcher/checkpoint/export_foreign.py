"""Exporting a `model.hf` through transformers, which alone knows how its tensors are named in files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from launcher.checkpoint.export_config import ID_KEYS, Json, ids_in, without_mtp
from launcher.checkpoint.load import Reader
from launcher.checkpoint.manifest import TOKENIZER
from launcher.checkpoint.parent import PROCESSOR_FILES
from launcher.checkpoint.shard import cut
from launcher.model.foreign import Foreign
from launcher.model.hugging_face import hf_model
from launcher.model.padding import numbers_positions_by_padding
from launcher.recipe.hf_config import CONFIG_FILE
from launcher.slices import WEIGHT, Box, Slice

_CHUNK_BYTES = 32 << 20


def foreign_config(
    config: Json, files: Mapping[str, bytes], checkpoint: Path, *, is_native: bool
) -> tuple[Json, dict[str, bytes]]:
    """The config of the weights that were trained, with `config`'s special ids, and the files that fit it."""
    trained = json.loads(files[CONFIG_FILE])
    ids = {key: config[key] for key in ID_KEYS}
    if not is_native:
        # We cannot tell what a model's own code does with its padding id.
        return _for_serving(config | {"pad_token_id": trained.get("pad_token_id")}), dict(files)
    module: Any = _model(checkpoint).outline
    if numbers_positions_by_padding(module):
        del ids["pad_token_id"]
    for part in (module.config, module.config.get_text_config(decoder=True)):
        for key, value in ids.items():
            _set_id(part, key, value)
    config = json.loads(module.config.to_json_string(use_diff=False))
    if not any("mtp" in name for name, _ in module.named_parameters()):
        config = without_mtp(config)
    unused = () if config.get("vision_config") else PROCESSOR_FILES
    if config["model_type"] != trained["model_type"]:
        # Such as Mllama, whose language model `AutoModelForCausalLM` finds only under the whole model's type.
        whole = {"model_type": trained["model_type"], "architectures": [type(module).__name__]}
        config = whole | {"text_config": config}
    return _for_serving(config), {name: content for name, content in files.items() if name not in unused}


def _set_id(config: Any, key: str, value: object) -> None:
    """Some configs take no list, or no null. The generation config has every end token all the same."""
    for choice in (value, *ids_in(value)[:1]):
        with suppress(StrictDataclassError):
            setattr(config, key, choice)
            return


def _for_serving(config: Json) -> Json:
    """With `output_router_logits`, generation would compute the balance loss, and fail on a cache."""
    parts = {key: _for_serving(part) for key, part in config.items() if key == "text_config" and part}
    return config | parts | ({"output_router_logits": False} if "output_router_logits" in config else {})


def _model(checkpoint: Path) -> Foreign:
    return hf_model(str(checkpoint / TOKENIZER), {}, key="model.hf", trusted=False)


def save_pretrained(
    reader: Reader, files: Mapping[str, bytes], folder: Path, dtype: torch.dtype, max_shard_bytes: int
) -> list[Path]:
    """Returns the files of weights, and their index. The whole model is in memory meanwhile."""
    module: Any = replace(_model(reader.folder), files=files).skeleton()
    for name, parameter in module.named_parameters():
        whole = Box.whole(tuple(parameter.shape))
        values = torch.empty(whole.shape, dtype=dtype)
        for box in cut(whole, _CHUNK_BYTES):
            reader.fill(Slice(name, WEIGHT, box.offset, rows := torch.empty(box.shape, dtype=torch.float32)))
            values[box.within(whole)] = rows
        # In place, so that tied weights stay tied.
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values))
    module.save_pretrained(folder, max_shard_size=max_shard_bytes)
    return sorted(folder.glob("model*.safetensors*"))
