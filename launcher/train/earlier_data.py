"""Keeping a run that an earlier release began, and its branches, on the tokens that it began with."""

from contextlib import suppress
from typing import Any

from launcher.checkpoint.saved import Saved
from launcher.data.allowance import UNLIMITED
from launcher.data.cache import cache_folder
from launcher.data.earlier_tokens import find_tokens
from launcher.data.files import is_hub_dataset
from launcher.data.own_dataset import SOURCE
from launcher.data.split import Split, validation_rows
from launcher.data.stream import TokenStream
from launcher.errors import PretrainError
from launcher.recipe.schema import Data, Recipe, Source
from launcher.train.validation import validation_fingerprint

_NOT_CONTENT = {"path", "weight", "skip_broken", "template", "cached_tokens"}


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
