"""An export's config.json and generation_config.json: the parent's, with what the run changed."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from launcher.checkpoint.manifest import RunState
from launcher.checkpoint.saved import Saved
from launcher.errors import InputError
from launcher.recipe.hf_config import CONFIG_FILE, config_from_shape, positions_of, shape_from_config
from launcher.recipe.schema import Model
from launcher.recipe.shape import ModelShape, resolve_shape
from launcher.redaction import redact_recipe

log = logging.getLogger(__name__)

Json = dict[str, Any]

PARENT_FILE = "parent_config.json"
"""In a checkpoint: the config of the model that the run continues."""
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

# These describe the parent's files or code, or would take precedence over our keys.
_NOT_INHERITED = (
    "auto_map",
    "quantization_config",
    "tokenizer_class",
    "transformers_version",
    "transformers_weights",
    "original_max_position_embeddings",
)
_FAMILY_KEYS = ("attention_bias", "layer_types", "max_window_layers", "sliding_window", "use_sliding_window")
_MTP_COUNT = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")


def encode(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def setting(manifest: RunState, section: str, key: str) -> Any:
    keys = manifest.recipe.get(section)
    return keys.get(key) if isinstance(keys, dict) else None


def model_of(saved: Saved) -> Model:
    # Only the model's keys are read, so a change to the rest of the recipe's schema cannot block an export.
    manifest = saved.manifest
    try:
        model = Model.model_validate(manifest.recipe.get("model"))
        shape = None if model.is_foreign else resolve_shape(model)
    except (ValidationError, InputError) as error:
        raise InputError(
            f"{saved.folder} cannot be exported: its recipe gives no decoder's shape. {error}"
        ) from error
    if shape and (shape.layers > len(manifest.tensors) or shape.tensors() != manifest.tensors):
        raise InputError(
            f"{saved.folder} cannot be exported: its tensors are not those of the decoder in its recipe."
        )
    return model


def export_configs(saved: Saved, carried: Mapping[str, bytes]) -> tuple[Json, Json]:
    """The model's config and its generation config. `carried` has the checkpoint's and the parent's files."""
    model, seq_len = model_of(saved), setting(saved.manifest, "data", "seq_len")
    if not isinstance(seq_len, int):
        raise InputError("The checkpoint cannot be exported: its recipe has no data.seq_len.")
    parent, generation = (json.loads(carried.get(name, b"{}")) for name in (PARENT_FILE, GENERATION_FILE))
    chosen = {key: model.options[key] for key in ID_KEYS if model.hf and key in model.options}
    own = special_ids(carried, setting(saved.manifest, "data", "eos_id"))
    # A null id stays in the config, or transformers would assume its own default.
    ids = _merged_ids(own, parent | chosen, own["eos_token_id"], model.vocab)
    generation |= _merged_ids(ids, generation | chosen, own["eos_token_id"], model.vocab)
    generation = {key: value for key, value in generation.items() if value is not None or key not in ID_KEYS}
    if model.factory:
        # An earlier release's manifest may have secrets.
        stored = redact_recipe({"model": model.model_dump(include={"factory", "options", "vocab"})})
        return stored["model"] | {"seq_len": seq_len}, generation
    if model.hf:
        return json.loads(carried[CONFIG_FILE]) | ids, generation
    config = _decoder_config(resolve_shape(model), seq_len, parent) | ids
    if parent and generation.get("max_length") == positions_of(parent):
        generation["max_length"] = positions_of(config)
    return config, generation


def _decoder_config(shape: ModelShape, seq_len: int, parent: Json) -> Json:
    positions = max(seq_len, positions_of(parent)) if parent else seq_len
    scaling = shape.rope_scaling
    is_inherited = bool(parent) and scaling == shape_from_config(parent, PARENT_FILE).rope_scaling
    if scaling and scaling.original_seq_len and not is_inherited:
        # transformers expects the length that the scaling is meant for, even if this run's was shorter.
        positions = max(positions, round(scaling.original_seq_len * scaling.factor))
    config = config_from_shape(shape, positions, parent.get("model_type"))
    dropped = _NOT_INHERITED + (() if config["model_type"] == parent.get("model_type") else _FAMILY_KEYS)
    kept = {key: value for key, value in parent.items() if key not in dropped and not key.startswith("_")}
    return without_mtp(kept) | config


def as_llama(config: Json, shape: ModelShape) -> Json:
    """A Qwen2 config as that of a Llama, whose `o_proj` also has a bias."""
    kept = {key: value for key, value in config.items() if key not in _FAMILY_KEYS}
    return kept | config_from_shape(shape, positions_of(config), "llama")


def without_mtp(config: Json) -> Json:
    """The config without layers for multi-token prediction, which a server would look for in the weights."""
    changed: Json = {}
    for key, value in config.items():
        if value and _MTP_COUNT.fullmatch(key):
            changed[key] = 0
        elif value and key == "use_mtp":
            changed[key] = False
        elif isinstance(value, list) and key.startswith("mtp_"):
            changed[key] = None  # One entry for each such layer.
        elif isinstance(value, dict):
            changed[key] = without_mtp(value)
    return config | changed


def with_dtype(config: Json, dtype: str) -> Json:
    """Also in the configs of the model's parts, which take precedence for those parts."""
    parts = {
        key: with_dtype(part, dtype)
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict) and part.keys() & {"dtype", "torch_dtype"}
    }
    return config | parts | {"dtype": dtype, "torch_dtype": dtype}


def ids_in(value: object) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]


def _merged_ids(defaults: Json, given: Json, end_id: int | None, vocab: int | None) -> Json:
    """The given ids that the model has rows for. The id that ended documents in training is an end too."""
    ids: Json = {}
    for key in ID_KEYS:
        choices = [given[key], defaults[key]] if key in given else [defaults[key]]
        fitting = (each for each in choices if all(0 <= n < (vocab or n + 1) for n in ids_in(each)))
        ids[key] = next(fitting, None)
    if ids["eos_token_id"] is None:
        ids["eos_token_id"] = defaults["eos_token_id"]
    if end_id is not None and end_id not in (ends := ids_in(ids["eos_token_id"])):
        ids["eos_token_id"] = [*ends, end_id]
    return ids


def special_ids(tokenizer: Mapping[str, bytes], eos_id: int | None) -> Json:
    ids: Json = dict.fromkeys(ID_KEYS) | {"eos_token_id": eos_id}
    if TOKENIZER_FILE not in tokenizer:
        return ids
    from tokenizers import Tokenizer

    try:
        vocabulary = Tokenizer.from_buffer(tokenizer[TOKENIZER_FILE])
        named: Json = {}
        for file in ("special_tokens_map.json", TOKENIZER_CONFIG_FILE):
            named |= {key: value for key, value in json.loads(tokenizer.get(file, b"{}")).items() if value}
        for key in ids:
            if ids[key] is None and (token := named.get(key.removesuffix("_id"))):
                ids[key] = vocabulary.token_to_id(token["content"] if isinstance(token, dict) else token)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        log.warning("The tokenizer's files cannot be parsed, so the config has no special ids: %s", error)
    return ids
