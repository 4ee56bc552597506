"""Keeping a run that an earlier release began, and its branches, on the tokens that it began with."""

from contextlib import suppress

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
    sources = {name: _unpinned(source) for name, source in data.sources.items()}
    validation = _unpinned(data.validation) if isinstance(data.validation, Source) else data.validation
    if saved:
        then = saved.recipe.data
        for name in sources.keys() & then.sources.keys():
            sources[name] = _resumed(sources[name], then.sources[name], earlier_fingerprint(saved, name))
        if isinstance(validation, Source) and isinstance(then.validation, Source):
            validation = _resumed(validation, then.validation, _of_validation(saved, then.validation, data))
    data = data.model_copy(update={"sources": sources, "validation": validation})
    return recipe.model_copy(update={"data": data})


def earlier_fingerprint(saved: Saved, name: str) -> str | None:
    """Of a source's tokens, if an earlier release made them."""
    source, fingerprint = saved.recipe.data.sources.get(name), saved.manifest.sources.get(name)
    if source is None or source.path == SOURCE.path:
        return None
    return fingerprint if saved.predates_data_rules or source.cached_tokens == fingerprint else None


def _unpinned(source: Source) -> Source:
    """A run's resolved recipe may be used to start another."""
    return source.model_copy(update={"cached_tokens": None})


def _resumed(source: Source, before: Source, fingerprint: str | None) -> Source:
    return (
        source.model_copy(update={"cached_tokens": fingerprint}) if _is_unchanged(source, before) else source
    )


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
    if not saved.predates_data_rules:
        return source.cached_tokens
    then = saved.recipe

    def was_scored(stream: TokenStream) -> bool:
        with suppress(PretrainError):  # Its files may be gone.
            rows = validation_rows({"": Split(stream, 1)}, then.data.seq_len, then.eval.tokens)
            return validation_fingerprint(rows, then.data) == saved.manifest.fingerprints.get("validation")
        return False

    stream = find_tokens("data.validation", source, cache_folder(data.cache), UNLIMITED, was_scored)
    return stream.fingerprint if stream else None
