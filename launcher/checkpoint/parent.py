"""The files that a run keeps from the model that it continues, so that its export is served alike."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from launcher import hub
from launcher.checkpoint import store
from launcher.checkpoint.export_config import (
    GENERATION_FILE,
    PARENT_FILE,
    TOKENIZER_FILE,
    Json,
    encode,
    export_configs,
    ids_in,
    model_of,
    setting,
    special_ids,
)
from launcher.checkpoint.manifest import read_extra_files, read_manifest
from launcher.checkpoint.saved import Saved, open_final
from launcher.errors import InputError, PretrainError
from launcher.recipe.hf_config import CONFIG_FILE, read_config, shape_from_config
from launcher.recipe.schema import Model

log = logging.getLogger(__name__)

Files = Mapping[str, bytes]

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


def parent_files(model: Model, saved: Saved | None, tokenizer: Files, commits: hub.Commits) -> Files:
    """What a run's checkpoints carry of its parent. `saved` is the checkpoint that it resumes or branches."""
    if saved is None:
        return _of_source(model, tokenizer, frozenset(), commits)
    return _of_parent_run(saved, tokenizer, frozenset()) if saved.branch else carried_parent_files(saved)


def carried_parent_files(saved: Saved, visited: frozenset[Path] = frozenset()) -> Files:
    """A checkpoint's copies. If it has none, the parent is read again."""
    carried = read_extra_files(saved.folder, saved.manifest)
    if PARENT_FILE in carried or saved.folder.resolve() in visited:
        return {name: carried[name] for name in _PARENT_FILES if name in carried}
    model, visited = model_of(saved), visited | {saved.folder.resolve()}
    try:
        commits = hub.Commits(saved.manifest.commits)
        files = _of_source(model, carried, visited, commits) or _of_branch(saved, carried, visited)
        if files and not model.is_foreign:
            _check_same_tensors(saved, json.loads(files[PARENT_FILE]))
        return files
    except PretrainError as error:
        log.warning(
            "%s has no copy of its parent's settings, and the parent cannot be read. Until it can, an export "
            "lacks the parent's generation settings, and may have a shorter context. %s",
            saved.folder,
            error,
        )
    return {PARENT_FILE: carried[CONFIG_FILE]} if model.hf and model.init_from else {}


def _check_same_tensors(saved: Saved, config: Json) -> None:
    if shape_from_config(config, "The parent").tensors() != saved.manifest.tensors:
        raise InputError("Its path now holds a model of another shape.")


def _of_source(model: Model, tokenizer: Files, visited: frozenset[Path], commits: hub.Commits) -> Files:
    source = model.init_from or model.hf
    if source is None or model.factory:
        return {}
    path = Path(source).expanduser()
    is_ours = path.is_dir() and not (path / CONFIG_FILE).exists()
    if is_ours and (store.was_committed(path) or store.ever_committed(path)):
        return _of_parent_run(open_final(path), tokenizer, visited)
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
    """A file of a model's folder or hub repository, if it has that file."""
    folder = Path(source).expanduser()
    if commit:
        folder = hub.snapshot(source, commit)
        with suppress(hub.Offline):  # Then the cache is taken to hold all that the model has.
            hub.download(source, commit, [name])
    return folder / name if (folder / name).is_file() else None


def _of_branch(saved: Saved, tokenizer: Files, visited: frozenset[Path]) -> Files:
    if not (source := setting(saved.manifest, "train", "branch_from")):
        return {}
    try:
        folder = store.find_checkpoint(Path(source).expanduser())
    except InputError:
        return {}  # A run rotates its checkpoints away, and this one began from no other model.
    return _of_parent_run(Saved(folder, read_manifest(folder)), tokenizer, visited)


def _of_parent_run(run: Saved, tokenizer: Files, visited: frozenset[Path]) -> Files:
    """A run is taken as its export would be."""
    if model_of(run).factory:
        return {}
    carried = {**read_extra_files(run.folder, run.manifest), **carried_parent_files(run, visited)}
    return _inherited(*export_configs(run, carried), carried, tokenizer, has_weights=True)


def _inherited(config: Json, generation: Json, files: Files, tokenizer: Files, *, has_weights: bool) -> Files:
    """The parent's files, without the ids that mean other tokens to this run's tokenizer."""
    text = config.get("text_config") or {}
    config = {key: value for key, value in text.items() if key.endswith("_token_id")} | {
        key: value for key, value in config.items() if value is not None or key not in text
    }
    ids = {number for each in (config, generation) for key in _id_keys(each) for number in ids_in(each[key])}
    if foreign := ids - _shared_ids(ids, files, tokenizer, has_weights=has_weights):
        config, generation = _without(config, foreign), _without(generation, foreign)
    processor = {name: files[name] for name in PROCESSOR_FILES if name in files}
    return {PARENT_FILE: encode(config), GENERATION_FILE: encode(generation), **processor}


def _shared_ids(ids: set[int], parent: Files, tokenizer: Files, *, has_weights: bool) -> set[int]:
    ids = {number for number in ids if number >= 0}
    if (ours := _parsed(tokenizer)) is None:
        return ids
    if theirs := _parsed(parent):
        return {number for number in ids if ours.id_to_token(number) == theirs.id_to_token(number)}
    if not has_weights:
        return set()  # A config alone may get any tokenizer.
    # A config that does not know our end token may have only the defaults of its class.
    knows_our_end = special_ids(tokenizer, None)["eos_token_id"] in ids
    return ids if knows_our_end else ids & ours.get_added_tokens_decoder().keys()


def _parsed(files: Files) -> Any:
    try:
        return Tokenizer.from_buffer(files[TOKENIZER_FILE])
    except (KeyError, ValueError):
        return None


def _id_keys(settings: Json) -> list[str]:
    return [key for key in settings if key.endswith("_token_id")]


def _without(settings: Json, foreign: set[int]) -> Json:
    kept = {key: value for key, value in settings.items() if key not in _ID_LISTS}
    for key in _id_keys(settings):
        if foreign.intersection(ids := ids_in(settings[key])):
            kept[key] = [number for number in ids if number not in foreign]
            if not kept[key]:
                del kept[key]
    return kept
