"""Identify the files and tokens that a checkpoint was trained and scored on."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.checkpoint.manifest import read_extra_files
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.core.errors import InputError, PretrainError
from launcher.core.files import checksum, compact_json
from launcher.core.position import Position
from launcher.data.cache import cache_folder
from launcher.data.earlier_tokens import earlier_files, find_tokens
from launcher.data.own_dataset import SOURCE
from launcher.data.prepare_limits import UNLIMITED
from launcher.data.readers.files import File, is_hub_dataset, root_of
from launcher.data.run_files import (
    FileGroup,
    Growth,
    Listed,
    PinnedSource,
    RunFiles,
    decode_record,
    find_growth,
    name_of,
)
from launcher.data.sources import VALIDATION
from launcher.data.split import Split, validation_rows
from launcher.data.stream import TokenStream
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Data, Source

_FINGERPRINTED_ROWS = 16
_CHOOSING_FILES = ("path", "split", "config", "format", "dtype")
_NOT_CONTENT = {"path", "weight", "skip_broken", "template", "cached_tokens"}


def validation_fingerprint(sources: Mapping[str, Sequence[NDArray[np.int64]]], data: Data) -> str:
    """Hash a few validation rows of each source. Checkpoints store the result, so it must not change."""
    parts = [compact_json(data.eos_id if data.mask_documents else None)]
    for rows in sources.values():
        some = range(0, len(rows), len(rows) // _FINGERPRINTED_ROWS + 1)
        parts += [compact_json(len(rows)), *(rows[number].astype("<i8").tobytes() for number in some)]
    return checksum(b" ".join(parts))


def validation_digest(sources: Mapping[str, Sequence[NDArray[np.int64]]]) -> str:
    """Hash every validation row, to tell apart sets that differ only where the fingerprint does not look."""
    digest = xxhash.xxh3_64()
    for rows in sources.values():
        for number in range(len(rows)):
            digest.update(rows[number].astype("<i8").tobytes())
    return digest.hexdigest()


def with_saved_data(
    recipe: Recipe, saved: SavedCheckpoint | None, join_before: float | None = None
) -> Recipe:
    """Keep each source to the tokens and the files that the run has.

    With `join_before`, a time, the files that were added before then join the run.
    """
    recipe = _with_earlier_tokens(recipe, saved)
    if saved is None:
        return recipe
    data, recorded = recipe.data, saved_files(saved)
    sources = {
        name: _pinned(f"data.sources.{name}", source, data, saved, recorded, join_before)
        for name, source in data.sources.items()
    }
    validation = data.validation
    if isinstance(validation, Source) and not validation.cached_tokens:
        validation = _pinned_validation(validation, saved, recorded, join_before)
    data = data.model_copy(update={"sources": sources, "validation": validation})
    return recipe.model_copy(update={"data": data})


def saved_files(saved: SavedCheckpoint) -> RunFiles:
    name = saved.manifest.source_files
    return decode_record(read_extra_files(saved.folder, saved.manifest)[name]) if name else {}


def _pinned(
    key: str,
    source: Source,
    data: Data,
    saved: SavedCheckpoint,
    recorded: RunFiles,
    join_before: float | None,
) -> Source:
    groups = recorded.get(key)
    if (
        not groups
        and source.cached_tokens
        and (known := earlier_files(key, source, cache_folder(data.cache)))
    ):
        listed = [Listed(name_of(file, root_of(source.path)), file.size_bytes, "") for file in known]
        groups = [FileGroup(listed, source.cached_tokens, source.max_tokens or 0)]
    if not groups or is_hub_dataset(source.path) or source.path == SOURCE.path:
        return source
    growth = find_growth(key, source, groups, is_redefined=_is_redefined(key, source, saved))
    if source.cached_tokens and not growth.kept[0] and len(groups) == 1:
        return source
    before = saved.recipe.data.keyed_sources().get(key, source)
    growth = replace(growth, has_new_settings=not _is_unchanged(source, before))
    has_room = sum(group.tokens for group in groups) < (source.max_tokens or math.inf)
    if join_before is not None and has_room:
        at = Position(**saved.manifest.position.model_dump(include={"step", "tokens", "samples"}))
        growth = replace(growth, joins_at=at, joining=_added_before(growth, join_before))
    return PinnedSource.of(source, growth)


def _pinned_validation(
    source: Source, saved: SavedCheckpoint, recorded: RunFiles, join_before: float | None
) -> Source:
    """Keep to the validation files too. Unlike training data, they may be replaced."""
    if VALIDATION in recorded and not _is_redefined(VALIDATION, source, saved):
        with suppress(InputError):
            growth = find_growth(VALIDATION, source, recorded[VALIDATION], is_redefined=False)
            if join_before is None or not _added_before(growth, join_before):
                return PinnedSource.of(source, growth)
    return source


def _added_before(growth: Growth, time_s: float) -> list[File]:
    return [file for file in growth.added if file.changed_ns / 1e9 < time_s]


def _is_redefined(key: str, source: Source, saved: SavedCheckpoint) -> bool:
    before = saved.recipe.data.keyed_sources().get(key)
    return before is None or any(getattr(source, name) != getattr(before, name) for name in _CHOOSING_FILES)


def _with_earlier_tokens(recipe: Recipe, saved: SavedCheckpoint | None) -> Recipe:
    """Set `cached_tokens` in each unchanged source whose tokens the run has from an earlier release."""
    data = recipe.data
    # A run's resolved recipe may be used to start another.
    sources = {name: _with_cached_tokens(source, None) for name, source in data.sources.items()}
    validation = (
        _with_cached_tokens(data.validation, None) if isinstance(data.validation, Source) else data.validation
    )
    if saved:
        earlier, then = _earlier_sources(saved), saved.recipe.data.validation
        for name in sources.keys() & earlier.keys():
            if _is_unchanged(sources[name], earlier[name]):
                sources[name] = _with_cached_tokens(sources[name], saved.manifest.sources[name])
        if isinstance(validation, Source) and isinstance(then, Source) and _is_unchanged(validation, then):
            found = _find_validation_tokens(saved, validation, data) if saved.predates_data_rules else None
            validation = _with_cached_tokens(validation, found or then.cached_tokens)
    data = data.model_copy(update={"sources": sources, "validation": validation})
    return recipe.model_copy(update={"data": data})


def has_earlier_tokens(saved: SavedCheckpoint, name: str) -> bool:
    """Return whether an earlier release made the tokens that the run has for this source."""
    return name in _earlier_sources(saved)


def _earlier_sources(saved: SavedCheckpoint) -> dict[str, Source]:
    """Return the sources whose tokens an earlier release made. A dropped one counts, since it may return."""
    stored: dict[str, Any] = {}
    for change in saved.manifest.position.changes:
        stored |= {key: value for key, value in change.before.items() if value}
    recipe: Any = saved.manifest.recipe
    stored |= {f"data.sources.{name}": source for name, source in recipe["data"]["sources"].items()}
    return {
        name: Source.model_validate(source)
        for name, fingerprint in saved.manifest.sources.items()
        # The first release stored no `cached_tokens`, and later ones store null for their own tokens.
        if isinstance(source := stored.get(f"data.sources.{name}"), dict)
        and source.get("cached_tokens", fingerprint) == fingerprint
        and source["path"] != SOURCE.path
    }


def _with_cached_tokens(source: Source, fingerprint: str | None) -> Source:
    """Set `cached_tokens`, in a plain source that is pinned to no files."""
    settings: dict[str, Any] = {name: getattr(source, name) for name in Source.model_fields}
    return Source.model_construct(**settings).model_copy(update={"cached_tokens": fingerprint})


def _is_unchanged(source: Source, before: Source) -> bool:
    """Compare the settings that decide the tokens. A local path may change: its content is compared later."""
    if source.path != before.path and (is_hub_dataset(source.path) or is_hub_dataset(before.path)):
        return False
    # The first release dropped some of a template's white space.
    same_template = (source.template or "").split() == (before.template or "").split()
    now, then = (each.model_dump(exclude=_NOT_CONTENT) for each in (source, before))
    return same_template and now == then


def _find_validation_tokens(saved: SavedCheckpoint, source: Source, data: Data) -> str | None:
    """Find a validation source's earlier tokens by the scored rows, since a checkpoint records no more."""
    then = saved.recipe

    def was_scored(stream: TokenStream) -> bool:
        with suppress(PretrainError):  # Its files may be gone.
            rows = validation_rows({"": Split(stream, 1)}, then.data.seq_len, then.eval.tokens)
            return validation_fingerprint(rows, then.data) == saved.manifest.fingerprints.get("validation")
        return False

    stream = find_tokens("data.validation", source, cache_folder(data.cache), UNLIMITED, was_scored)
    return stream.fingerprint if stream else None
