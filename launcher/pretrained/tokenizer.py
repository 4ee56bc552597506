"""Choose a run's tokenizer, and give the model of `init_from` rows for any tokens that it adds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.checkpoint.manifest import TOKENIZER
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.checkpoint.shard import cut
from launcher.core.commits import Commits
from launcher.core.errors import InputError, SettingError
from launcher.core.slices import WEIGHT, Box, Shape, Slice, WeightSource
from launcher.data.sources import needs_tokenizer
from launcher.data.tokenizer import Tokenizer, is_file_of, load_tokenizer, read_tokenizer
from launcher.data.tokenizer_files import has_tokenizer
from launcher.model.spec import ModelSpec
from launcher.pretrained.revisions import model_commit, tokenizer_commit, tokenizer_revision
from launcher.pretrained.source import ModelSource, choose_model
from launcher.recipe.schema import Recipe

if TYPE_CHECKING:
    from torch import Tensor


_CHUNK_BYTES = 16 << 20


def choose_tokenizer(
    recipe: Recipe,
    saved: SavedCheckpoint | None,
    init_from: ModelSource | None,
    teacher: ModelSource | None,
    commits: Commits,
    *,
    reads_sources: bool,
) -> tuple[Tokenizer | None, Recipe]:
    """Return the tokenizer, and the recipe with `data.tokenizer` and `data.bos` resolved.

    `reads_sources` is false when a script passes its own dataset.
    """
    data, tokenizer = recipe.data, None
    if saved and saved.manifest.tokenizer:
        spec = None if data.tokenizer_yields_to and saved.recipe.data.tokenizer is None else data.tokenizer
        tokenizer = _tokenizer_on_resume(spec, recipe, saved, commits)
    else:
        has_text = reads_sources and needs_tokenizer(data)
        yields_to_weights = "init_from" in data.tokenizer_yields_to and init_from and init_from.has_tokenizer
        yields_to_token_files = "token_files" in data.tokenizer_yields_to and reads_sources and not has_text
        spec = None if yields_to_weights or yields_to_token_files else data.tokenizer
        if spec:
            tokenizer = load_tokenizer(spec, tokenizer_commit(recipe, commits))
            # Asked first, as it fails where an offline cache cannot tell. New rows depend on the answer.
            if init_from and init_from.has_tokenizer and not data.replace_tokenizer:
                tokenizer = _matched_to_weights(tokenizer, spec, init_from)
        elif has_text or not saved:  # A resume on token files opens no model for a tokenizer.
            tokenizer = _tokenizer_of_named_models(recipe, init_from, teacher, commits)
        if tokenizer is None and has_text:
            lacking = f", and {init_from.source} has none" if init_from else ""
            raise SettingError(
                "data.tokenizer",
                f"The data is text, so it needs a tokenizer{lacking}. Set data.tokenizer to a hub id, "
                "a folder or a tokenizer.json, or to bytes for one id for each byte.",
            )
    resolved: dict[str, object] = {"tokenizer": spec, "tokenizer_yields_to": ()}
    if spec is None:
        resolved["tokenizer_revision"] = None
    if tokenizer:
        tokenizer = tokenizer if data.bos == "auto" else tokenizer.with_bos(data.bos)
        resolved["bos"] = bool(tokenizer.start_ids)
    return tokenizer, recipe.model_copy(update={"data": data.model_copy(update=resolved)})


def _tokenizer_on_resume(
    spec: str | None, recipe: Recipe, saved: SavedCheckpoint, commits: Commits
) -> Tokenizer:
    """Return the checkpoint's copy, or `spec` if that differs, for the caller to refuse."""
    own = read_tokenizer(saved.folder / TOKENIZER)
    if spec is None:
        return own
    is_same_revision = (tokenizer_revision(recipe) or "main") == (tokenizer_revision(saved.recipe) or "main")
    if spec == saved.recipe.data.tokenizer and is_same_revision and not Path(spec).expanduser().exists():
        return own  # The hub may be unreachable or have changed, and a folder may be gone.
    commit = tokenizer_commit(recipe, commits)
    if is_file_of(own, spec, commit):
        return own
    named = load_tokenizer(spec, commit)
    return own if named.fingerprint == own.fingerprint else named


def _tokenizer_of_named_models(
    recipe: Recipe, init_from: ModelSource | None, teacher: ModelSource | None, commits: Commits
) -> Tokenizer | None:
    if init_from and init_from.has_tokenizer:
        return init_from.tokenizer
    if source := recipe.model.hf:
        commit = model_commit(recipe.model, source, commits)
        if has_tokenizer(source, commit):
            return load_tokenizer(source, commit)
    return teacher.tokenizer if teacher else None


def _matched_to_weights(tokenizer: Tokenizer, spec: str, init_from: ModelSource) -> Tokenizer:
    """Refuse a tokenizer with other ids than the model's. Keep the model's chat template for the export."""
    try:
        theirs = init_from.tokenizer
    except InputError:
        theirs = None  # The recipe may name a tokenizer because the model's cannot be loaded.
    if theirs and (difference := theirs.first_difference(tokenizer)):
        number, trained, named = difference
        raise SettingError(
            "data.tokenizer",
            f"data.tokenizer is {spec}, but {init_from.source} was trained with another tokenizer: "
            f"id {number} is {trained!r} there, and {named!r} here. Set data.tokenizer to null to take "
            "the model's own. To train its weights on new ids, set data.replace_tokenizer: true.",
        )
    return tokenizer.with_settings_of(theirs) if theirs else tokenizer


@dataclass(frozen=True)
class Extension:
    stored_as: ModelSpec
    """The model with the vocabulary of `init_from`."""
    vocab: int
    old_ids: int
    """The rows from here on are new, also those that were only padding."""
    by_token: dict[str, Shape]
    """The stored shapes of the tensors that have a row for each token."""

    @contextmanager
    def weights(self, source: ModelSource) -> Iterator[WeightSource]:
        with source.weights(self.stored_as) as stored:
            yield _ExtendedWeights(self, stored)


def find_extension(
    recipe: Recipe, init_from: ModelSource | None, tokenizer: Tokenizer | None, commits: Commits
) -> Extension | None:
    """Return the extension, if the tokenizer has all of the model's tokens under their ids, and more."""
    if not (init_from and tokenizer and recipe.data.tokenizer and (rows := init_from.vocab)):
        return None
    theirs = None
    with suppress(InputError):  # The recipe may name a tokenizer because the model's cannot be loaded.
        theirs = init_from.tokenizer
    if theirs is None or tokenizer.vocab_size <= theirs.vocab_size or not tokenizer.has_tokens_of(theirs):
        return None
    needed = max(rows, tokenizer.vocab_size)
    if (vocab := recipe.model.vocab or needed) < needed:
        raise SettingError(
            "model.vocab",
            f"model.vocab is {vocab}, but with the tokenizer's new tokens the model needs {needed} rows. "
            "Use at least that, or null.",
        )
    stored_as, wider = (
        choose_model(recipe, None, init_from, None, None, commits, n) for n in (rows, rows + 1)
    )
    grown = wider.tensors()
    by_token = {name: shape for name, shape in stored_as.tensors().items() if shape != grown[name]}
    if odd := [name for name, shape in by_token.items() if grown[name] != (rows + 1, *shape[1:])]:
        raise SettingError(
            "data.tokenizer",
            f"data.tokenizer has new tokens, but {odd[0]} does not grow by one row for each.",
        )
    return Extension(stored_as, vocab, min(theirs.vocab_size, rows), by_token)


@dataclass(frozen=True)
class _ExtendedWeights:
    """A `WeightSource` whose new rows are the mean of the old."""

    extension: Extension
    stored: WeightSource
    _means: dict[str, Tensor] = field(default_factory=dict)

    def fill(self, piece: Slice) -> None:
        if piece.name not in self.extension.by_token:
            self.stored.fill(piece)
            return
        old = min(max(self.extension.old_ids - piece.offset[0], 0), len(piece.data))
        if old:
            self.stored.fill(Slice(piece.name, piece.kind, piece.offset, piece.data[:old]))
        if old < len(piece.data):
            mean, columns = self._mean(piece.name, piece.data), Box(piece.offset[1:], piece.box.shape[1:])
            piece.data.detach()[old:].copy_(mean[columns.within(Box.whole(tuple(mean.shape)))])

    def _mean(self, name: str, like: Tensor) -> Tensor:
        if name not in self._means:
            row = Box.whole(self.extension.by_token[name][1:])
            total = like.new_zeros(row.shape, device="cpu").double()
            for box in cut(Box.whole((self.extension.old_ids, *row.shape)), _CHUNK_BYTES):
                rows = like.new_empty(box.shape, device="cpu")
                self.stored.fill(Slice(name, WEIGHT, box.offset, rows))
                total[Box(box.offset[1:], box.shape[1:]).within(row)] += rows.double().sum(0)
            self._means[name] = (total / self.extension.old_ids).float()
        return self._means[name]
