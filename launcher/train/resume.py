"""Decide whether a recipe may go on from a checkpoint, and on which tokens. Imports no torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.checkpoint.manifest import RunState
from launcher.checkpoint.store import Saved, open_latest
from launcher.core.errors import InputError, PretrainError
from launcher.core.files import checksum, compact_json
from launcher.core.position import Change, Position
from launcher.data.cache import cache_folder
from launcher.data.corpus import check_sources
from launcher.data.earlier_tokens import find_tokens
from launcher.data.own_dataset import SOURCE
from launcher.data.prepare_limits import UNLIMITED
from launcher.data.readers.files import is_hub_dataset
from launcher.data.split import Split, check_shared_files, validation_rows
from launcher.data.stream import TokenStream
from launcher.recipe.changes import MODEL_CODE, Difference, Effect, differences
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Data, Source

_FINGERPRINTED_ROWS = 16
_NOT_CONTENT = {"path", "weight", "skip_broken", "template", "cached_tokens"}
TOKENS_OF = "content of "
"""With a source's key, what a change of its tokens is listed as."""


def validation_fingerprint(sources: Mapping[str, Sequence[NDArray[np.int64]]], data: Data) -> str:
    """From a few rows of each source. Checkpoints store it, so it must not change."""
    parts = [compact_json(data.eos_id if data.mask_documents else None)]
    for rows in sources.values():
        some = range(0, len(rows), len(rows) // _FINGERPRINTED_ROWS + 1)
        parts += [compact_json(len(rows)), *(rows[number].astype("<i8").tobytes() for number in some)]
    return checksum(b" ".join(parts))


def validation_digest(sources: Mapping[str, Sequence[NDArray[np.int64]]]) -> str:
    """Of every row. It tells apart sets that differ only in rows which the fingerprint leaves out."""
    digest = xxhash.xxh3_64()
    for rows in sources.values():
        for number in range(len(rows)):
            digest.update(rows[number].astype("<i8").tobytes())
    return digest.hexdigest()


def with_earlier_tokens(recipe: Recipe, saved: Saved | None) -> Recipe:
    """The recipe with `cached_tokens` set in each source that such a run has and that is unchanged."""
    data = recipe.data
    # A run's resolved recipe may be used to start another.
    sources = {name: _pinned(source, None) for name, source in data.sources.items()}
    validation = _pinned(data.validation, None) if isinstance(data.validation, Source) else data.validation
    if saved:
        earlier, then = _earlier_sources(saved), saved.recipe.data.validation
        for name in sources.keys() & earlier.keys():
            if _is_unchanged(sources[name], earlier[name]):
                sources[name] = _pinned(sources[name], saved.manifest.sources[name])
        if isinstance(validation, Source) and isinstance(then, Source) and _is_unchanged(validation, then):
            found = _of_validation(saved, validation, data) if saved.predates_data_rules else None
            validation = _pinned(validation, found or then.cached_tokens)
    data = data.model_copy(update={"sources": sources, "validation": validation})
    return recipe.model_copy(update={"data": data})


def has_earlier_tokens(saved: Saved, name: str) -> bool:
    """Whether an earlier release made the tokens that the run has for this source."""
    return name in _earlier_sources(saved)


def _earlier_sources(saved: Saved) -> dict[str, Source]:
    """The sources whose tokens an earlier release made. One that was dropped counts, since it may return."""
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


def _pinned(source: Source, fingerprint: str | None) -> Source:
    return source.model_copy(update={"cached_tokens": fingerprint})


def _is_unchanged(source: Source, before: Source) -> bool:
    """Local files may move, and are then known by their content."""
    if source.path != before.path and (is_hub_dataset(source.path) or is_hub_dataset(before.path)):
        return False
    # The same recipe file gave a template with less white space.
    same_template = (source.template or "").split() == (before.template or "").split()
    return same_template and source.model_dump(exclude=_NOT_CONTENT) == before.model_dump(
        exclude=_NOT_CONTENT
    )


def _of_validation(saved: Saved, source: Source, data: Data) -> str | None:
    """A checkpoint knows a validation source only by the rows that were scored."""
    then = saved.recipe

    def was_scored(stream: TokenStream) -> bool:
        with suppress(PretrainError):  # Its files may be gone.
            rows = validation_rows({"": Split(stream, 1)}, then.data.seq_len, then.eval.tokens)
            return validation_fingerprint(rows, then.data) == saved.manifest.fingerprints.get("validation")
        return False

    stream = find_tokens("data.validation", source, cache_folder(data.cache), UNLIMITED, was_scored)
    return stream.fingerprint if stream else None


def find_saved(recipe: Recipe) -> Saved | None:
    return open_latest(recipe.output, recipe.train.branch_from)


def with_own_tokens(recipe: Recipe) -> Recipe:
    """`with_earlier_tokens`, for a command that does not otherwise open the run."""
    with suppress(InputError):
        return with_earlier_tokens(recipe, find_saved(recipe))
    return recipe


def check_data(recipe: Recipe) -> None:
    """`check_sources`, but for those whose tokens the run has from an earlier release."""
    try:
        saved = find_saved(recipe)
    except InputError:
        return  # Which files the run needs is then unknown. `read_intent` reports the checkpoint's fault.
    data = with_earlier_tokens(recipe, saved).data
    check_sources(data)
    check_shared_files(data, saved.recipe.data if saved else None)


def check_changes(
    saved: Saved,
    recipe: Recipe,
    *,
    tokenizer: str | None,
    sources: Mapping[str, str],
    fingerprints: Mapping[str, str],
    allow_change: bool,
) -> list[Difference]:
    """Every difference from the saved run, if all are allowed. Tokenizer and sources are fingerprints."""
    found = differences(saved.recipe, recipe) + _content_differences(saved, recipe, tokenizer, sources)
    found += _part_differences(saved.manifest.fingerprints, fingerprints)
    reread = [difference for difference in found if difference.key.startswith(TOKENS_OF)]
    if reread and not allow_change:
        raise _other_tokens(saved, recipe, reread)
    allowed = Effect.BRANCH if saved.branch else Effect.TRAINING if allow_change else Effect.HARMLESS
    refused = [difference for difference in found if difference.effect > allowed]
    if not refused:
        return found

    listed = "".join(f"\n  {difference}" for difference in refused)
    worst = max(difference.effect for difference in refused)
    if saved.branch:
        raise InputError(
            f"This recipe cannot branch from {saved.folder}, whose state would not fit it:{listed}\n"
            "Undo these changes, or take only the weights with model.init_from."
        )
    ways_out = {
        Effect.TRAINING: "Add --allow-change to accept these changes, or start anew with --set output=...",
        Effect.BRANCH: "--allow-change does not cover this. To go on from this state in a new folder, add "
        f"--set output=... --set train.branch_from={recipe.output}",
        Effect.IDENTITY: "--allow-change does not cover this. Undo it, or start anew with --set output=...",
    }
    raise InputError(f"{recipe.output} holds a run that trained something else:{listed}\n{ways_out[worst]}")


def _other_tokens(saved: Saved, recipe: Recipe, reread: list[Difference]) -> InputError:
    listed = "".join(f"\n  {difference}" for difference in reread)
    return InputError(
        f"{saved.folder} is from an earlier release, and its sources now give other tokens:{listed}\n"
        f"The tokens that it began with are not in the cache, {cache_folder(recipe.data.cache)}, or a source "
        "has changed. This release's rules differ: they leave out other splits and stray files, and read "
        "special tokens, end-of-text lines, tables and token files as CHANGELOG.md lists.\n"
        "Restore the cache, or set data.cache to it. Or add --allow-change to go on with the corrected data, "
        "which has another order and other held-out text."
    )


def _content_differences(
    saved: Saved, recipe: Recipe, tokenizer: str | None, sources: Mapping[str, str]
) -> list[Difference]:
    found, before = [], saved.manifest
    if tokenizer != before.tokenizer and before.tokenizer is not None:
        old, new = f"{saved.recipe.data.tokenizer} ({before.tokenizer[:8]})", recipe.data.tokenizer
        return [Difference("data.tokenizer", old, f"{new} ({str(tokenizer)[:8]})", Effect.IDENTITY)]
    names = {fingerprint: name for name, fingerprint in before.sources.items()}
    for name, fingerprint in sources.items():
        key = f"data.sources.{name}"
        # A position counts samples by source name, which means nothing for other tokens.
        if before.sources.get(name, fingerprint) != fingerprint:
            old, new = f"tokens {before.sources[name][:8]}", f"tokens {fingerprint[:8]}"
            if has_earlier_tokens(saved, name):
                found.append(Difference(f"{TOKENS_OF}{key}", old, new, Effect.TRAINING))
                continue
            found.append(Difference(key, old, f"{new} (new data needs a new source name)", Effect.IDENTITY))
        elif name not in before.sources and names.get(fingerprint, name) not in sources:
            renamed = f"the tokens of source {names[fingerprint]}, which a new name would repeat"
            found.append(Difference(key, None, renamed, Effect.IDENTITY))
    return found


def _part_differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[Difference]:
    old, new = ({part for part in parts if part.startswith(MODEL_CODE)} for parts in (before, now))
    # A module is watched in a checkout but not once installed. So modules may come or go, but not both.
    code = sorted(old | new if old - new and new - old else old & new)
    effects = dict.fromkeys((*code, "teacher", "schedule"), Effect.TRAINING)
    # Another optimizer's state may have the same names, and mean something else.
    effects["optimizer"] = Effect.IDENTITY
    return [
        Difference(part, before.get(part), now.get(part), effect)
        for part, effect in effects.items()
        if before.get(part) != now.get(part)
    ]


def continued(before: RunState, found: list[Difference]) -> Position:
    """The saved position, with a record of the changes that alter the training from here on."""
    position = before.position
    changed = [difference for difference in found if difference.effect > Effect.HARMLESS]
    if not changed:
        return position
    change = Change(
        step=position.step,
        tokens=position.tokens,
        samples=position.samples,
        before={difference.key: difference.before for difference in changed},
        after={difference.key: difference.after for difference in changed},
    )
    return position.model_copy(update={"changes": (*position.changes, change)})
