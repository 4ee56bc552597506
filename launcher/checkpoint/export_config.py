"""Make an export's config and tokenizer files, inheriting from the model that the run began from."""

import json
import logging
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from launcher.checkpoint import store
from launcher.checkpoint.fetch import as_folder
from launcher.checkpoint.manifest import read_extra_files, read_manifest
from launcher.checkpoint.saved import SavedCheckpoint, names_a_run, open_final
from launcher.core import hub
from launcher.core.commits import Commits
from launcher.core.errors import InputError, PretrainError, SettingError
from launcher.core.redaction import redact_recipe
from launcher.recipe.hf_config import (
    CONFIG_FILE,
    COUNT_KEYS,
    config_from_shape,
    context_of,
    positions_of,
    read_config,
    shape_from_config,
)
from launcher.recipe.sections import Model
from launcher.recipe.shape import ModelShape, resolve_shape

log = logging.getLogger(__name__)

Json = dict[str, Any]
Files = Mapping[str, bytes]

PARENT_FILE = "parent_config.json"
"""A checkpoint's copy of the config of its parent, the model that the run began from."""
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
    *COUNT_KEYS,
)
_FAMILY_KEYS = ("attention_bias", "layer_types", "max_window_layers", "sliding_window", "use_sliding_window")
_MTP_COUNT = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")
_MODULE = "tokenization_plain"
_CODE = b'''"""Loads tokenizer.json as it is. The tokenizer class of this model type would give other ids."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_PARENT_FILES = (PARENT_FILE, GENERATION_FILE, *PROCESSOR_FILES)
# transformers reads these from config.json when a model has no generation_config.json.
_GENERATION_KEYS = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "num_beams",
    "max_length",
    "repetition_penalty",
    "no_repeat_ngram_size",
)
_ID_LISTS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")


def export_configs(saved: SavedCheckpoint, carried: Files) -> tuple[Json, Json]:
    """Return the model's config and generation config. `carried` has the checkpoint's and parent's files."""
    model, seq_len = model_of(saved), saved.manifest.setting("data", "seq_len")
    if not isinstance(seq_len, int):
        raise InputError("The checkpoint cannot be exported: its recipe has no data.seq_len.")
    parent, generation = (json.loads(carried.get(name, b"{}")) for name in (PARENT_FILE, GENERATION_FILE))
    chosen = {key: model.options[key] for key in ID_KEYS if model.hf and key in model.options}
    own = special_ids(carried, saved.manifest.setting("data", "eos_id"))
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


def exported_context(model: Model, seq_len: int, files: Files) -> int:
    """Return the context length that an export states. `files` are those that checkpoints carry."""
    if model.factory:
        return seq_len
    if model.hf:
        return context_of(json.loads(files[CONFIG_FILE]))
    return positions_of(
        _decoder_config(resolve_shape(model), seq_len, json.loads(files.get(PARENT_FILE, b"{}")))
    )


def parent_files(model: Model, saved: SavedCheckpoint | None, tokenizer: Files, commits: Commits) -> Files:
    """Return the parent's files for a run's checkpoints. `saved` is the one it resumes or branches from."""
    if saved is None:
        return _files_of_source(model, tokenizer, frozenset(), commits)
    return _files_of_run(saved, tokenizer, frozenset()) if saved.branch else carried_parent_files(saved)


def carried_parent_files(saved: SavedCheckpoint, visited: frozenset[Path] = frozenset()) -> Files:
    """Return a checkpoint's copies of its parent's files. If it has none, read the parent again."""
    carried = read_extra_files(saved.folder, saved.manifest)
    if PARENT_FILE in carried or saved.folder.resolve() in visited:
        return {name: carried[name] for name in _PARENT_FILES if name in carried}
    model, visited = model_of(saved), visited | {saved.folder.resolve()}
    try:
        commits = Commits(saved.manifest.commits)
        files = _files_of_source(model, carried, visited, commits)
        files = files or _files_of_branch_parent(saved, carried, visited)
        if files and not model.is_external:
            shape = shape_from_config(json.loads(files[PARENT_FILE]), "The parent")
            if shape.tensors() != saved.manifest.tensors:
                raise InputError("The parent's path now holds a model of another shape.")
        return files
    except PretrainError as error:
        log.warning(
            "%s has no copy of its parent's settings, and the parent cannot be read. Until it can, an export "
            "lacks the parent's generation settings, and may have a shorter context. %s",
            saved.folder,
            error,
        )
    return {PARENT_FILE: carried[CONFIG_FILE]} if model.hf and model.init_from else {}


def check_exportable(config: Json, files: Files) -> None:
    """Refuse a model whose export could not be loaded with the ids of training."""
    if not (keeps_ids(config, files) or keeps_ids(config, with_plain_class(files))):
        raise SettingError(
            "data.tokenizer",
            f"transformers loads the tokenizer of every {config.get('model_type')} model with a class of its "
            "own, which would give other ids than training. Use that model's tokenizer, or another model.",
        )


def keeps_ids(config: Json, files: Files) -> bool:
    """Return whether `AutoTokenizer` gives tokenizer.json's ids when the files lie beside this config.

    For some model types, such as `qwen2`, it ignores the class that tokenizer_config.json names, and uses
    that model's own class, which takes only the vocabulary from tokenizer.json.
    """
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
        return _tokenizer_rules(loaded) == _tokenizer_rules(PreTrainedTokenizerFast.from_pretrained(folder))


def with_plain_class(files: Files) -> dict[str, bytes]:
    """Name a class in `auto_map`. Then `AutoTokenizer` forces none, whether or not the code is trusted."""
    config = json.loads(files.get(TOKENIZER_CONFIG_FILE, b"{}"))
    config["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.PlainTokenizer"]}
    return {**files, TOKENIZER_CONFIG_FILE: encode(config), f"{_MODULE}.py": _CODE}


def with_max_length(files: Files, length: int) -> dict[str, bytes]:
    """Raise the tokenizer's `model_max_length` to `length`, if it is lower."""
    config = json.loads(files.get(TOKENIZER_CONFIG_FILE, b"{}"))
    if config.get("model_max_length", length) >= length:
        return dict(files)
    return {**files, TOKENIZER_CONFIG_FILE: encode(config | {"model_max_length": length})}


def as_llama(config: Json, shape: ModelShape) -> Json:
    """Turn a Qwen2 config into that of a Llama, whose `o_proj` also has a bias."""
    kept = {key: value for key, value in config.items() if key not in _FAMILY_KEYS}
    return kept | config_from_shape(shape, positions_of(config), "llama")


def without_mtp(config: Json) -> Json:
    """Remove multi-token prediction layers from a config, since a server would look for their weights."""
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
    """Set the dtype, also in the sub-configs, which take precedence for their parts of the model."""
    parts = {
        key: with_dtype(part, dtype)
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict) and part.keys() & {"dtype", "torch_dtype"}
    }
    return config | parts | {"dtype": dtype, "torch_dtype": dtype}


def special_ids(tokenizer: Files, eos_id: int | None) -> Json:
    ids: Json = dict.fromkeys(ID_KEYS) | {"eos_token_id": eos_id}
    if TOKENIZER_FILE not in tokenizer:
        return ids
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


def ids_in(value: object) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]


def model_of(saved: SavedCheckpoint) -> Model:
    # Only the model's keys are read, so a change to the rest of the recipe's schema cannot block an export.
    manifest = saved.manifest
    try:
        model = Model.model_validate(manifest.recipe.get("model"))
        shape = None if model.is_external else resolve_shape(model)
    except (ValidationError, InputError) as error:
        raise InputError(
            f"{saved.folder} cannot be exported: its recipe gives no decoder's shape. {error}"
        ) from error
    if shape and (shape.layers > len(manifest.tensors) or shape.tensors() != manifest.tensors):
        raise InputError(
            f"{saved.folder} cannot be exported: its tensors are not those of the decoder in its recipe."
        )
    return model


def encode(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _decoder_config(shape: ModelShape, seq_len: int, parent: Json) -> Json:
    positions = max(seq_len, positions_of(parent)) if parent else seq_len
    scaling = shape.rope_scaling
    theirs = shape_from_config(parent, PARENT_FILE) if parent else None
    is_inherited = theirs and scaling == theirs.rope_scaling
    if scaling and scaling.original_seq_len and not is_inherited:
        # transformers expects the length that the scaling is meant for, even if this run's was shorter.
        positions = max(positions, round(scaling.original_seq_len * scaling.factor))
    config = config_from_shape(shape, positions, parent.get("model_type"))
    is_alike = theirs and (config["model_type"], shape.windows) == (parent["model_type"], theirs.windows)
    dropped = _NOT_INHERITED + (() if is_alike else _FAMILY_KEYS)
    if config["model_type"] == "mistral":  # With this key, transformers would load it as a Ministral.
        dropped += ("layer_types",)
    kept = {key: value for key, value in parent.items() if key not in dropped and not key.startswith("_")}
    return without_mtp(kept) | config


def _merged_ids(defaults: Json, given: Json, end_id: int | None, vocab: int | None) -> Json:
    """Take the given special ids that fit the vocabulary, else the defaults. Add training's EOS id."""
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


def _tokenizer_rules(tokenizer: Any) -> list[Any]:
    """Return everything that decides a text's ids."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    tables = [definition["model"].pop(name, None) for name in ("vocab", "merges")]
    steps = [definition[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
    return [tables, _without_defaults(steps), tokenizer.encode("a")]


def _without_defaults(value: Any) -> Any:
    """Drop unused options (null, false or "") and `trim_offsets`, which changes no id."""
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items() if item and key != "trim_offsets"}
    return [_without_defaults(item) for item in value] if isinstance(value, list) else value


def _files_of_source(model: Model, tokenizer: Files, visited: frozenset[Path], commits: Commits) -> Files:
    source = model.init_from or model.hf
    if source is None or model.factory:
        return {}
    if names_a_run(source):
        return _files_of_run(open_final(as_folder(source)), tokenizer, visited)
    commit = commits.of_model(source, model.revision)
    config = read_config(source, commit)
    names = (GENERATION_FILE, TOKENIZER_FILE, *(PROCESSOR_FILES if config.get("vision_config") else ()))
    paths = {name: found for name in names if (found := _locate(source, commit, name))}
    if GENERATION_FILE in paths:
        generation = read_config(str(paths[GENERATION_FILE]), kind=GENERATION_FILE)
    else:
        generation = {key: config[key] for key in _GENERATION_KEYS if config.get(key) is not None}
    files = {name: path.read_bytes() for name, path in paths.items()}
    return _inherited(config, generation, files, tokenizer, has_weights=model.init_from is not None)


def _locate(source: str, commit: str | None, name: str) -> Path | None:
    """Return the path of a file in a model's folder or hub repository, or None if it has no such file."""
    folder = Path(source).expanduser()
    if commit:
        folder = hub.snapshot(source, commit)
        with suppress(hub.Offline):  # Then the cache is taken to hold all that the model has.
            hub.download(source, commit, [name])
    return folder / name if (folder / name).is_file() else None


def _files_of_branch_parent(saved: SavedCheckpoint, tokenizer: Files, visited: frozenset[Path]) -> Files:
    if not (source := saved.manifest.setting("train", "branch_from")):
        return {}
    try:
        folder = store.find_checkpoint(as_folder(source))
    except InputError:
        return {}  # It may have been rotated away, and this run names no other model.
    return _files_of_run(SavedCheckpoint(folder, read_manifest(folder)), tokenizer, visited)


def _files_of_run(run: SavedCheckpoint, tokenizer: Files, visited: frozenset[Path]) -> Files:
    """Return the files to inherit from a run, as its export would have them."""
    if model_of(run).factory:
        return {}
    carried = {**read_extra_files(run.folder, run.manifest), **carried_parent_files(run, visited)}
    return _inherited(*export_configs(run, carried), carried, tokenizer, has_weights=True)


def _inherited(config: Json, generation: Json, files: Files, tokenizer: Files, *, has_weights: bool) -> Files:
    """Return the parent's files, without the ids that mean other tokens to this run's tokenizer."""
    text = config.get("text_config") or {}
    config = {key: value for key, value in text.items() if key.endswith("_token_id")} | {
        key: value for key, value in config.items() if value is not None or key not in text
    }
    ids = {number for each in (config, generation) for key in _id_keys(each) for number in ids_in(each[key])}
    if mismatched := ids - _shared_ids(ids, files, tokenizer, has_weights=has_weights):
        config, generation = _without_ids(config, mismatched), _without_ids(generation, mismatched)
    processor = {name: files[name] for name in PROCESSOR_FILES if name in files}
    return {PARENT_FILE: encode(config), GENERATION_FILE: encode(generation), **processor}


def _shared_ids(ids: set[int], parent: Files, tokenizer: Files, *, has_weights: bool) -> set[int]:
    ids = {number for number in ids if number >= 0}
    if (ours := _parsed(tokenizer)) is None:
        return ids
    if theirs := _parsed(parent):
        return {number for number in ids if ours.id_to_token(number) == theirs.id_to_token(number)}
    if not has_weights:
        return set()  # A config without weights may be paired with any tokenizer.
    # A config that does not name our EOS token may hold only its class's default ids.
    knows_our_end = special_ids(tokenizer, None)["eos_token_id"] in ids
    return ids if knows_our_end else ids & ours.get_added_tokens_decoder().keys()


def _parsed(files: Files) -> Any:
    try:
        return Tokenizer.from_buffer(files[TOKENIZER_FILE])
    except (KeyError, ValueError):
        return None


def _id_keys(settings: Json) -> list[str]:
    return [key for key in settings if key.endswith("_token_id")]


def _without_ids(settings: Json, mismatched: set[int]) -> Json:
    kept = {key: value for key, value in settings.items() if key not in _ID_LISTS}
    for key in _id_keys(settings):
        if mismatched.intersection(ids := ids_in(settings[key])):
            kept[key] = [number for number in ids if number not in mismatched]
            if not kept[key]:
                del kept[key]
    return kept
