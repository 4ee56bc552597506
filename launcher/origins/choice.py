"""The model that a recipe means, once the other models that it names have had their say."""

from launcher.checkpoint.manifest import TOKENIZER
from launcher.checkpoint.saved import Saved
from launcher.errors import SettingError
from launcher.hub import Commits
from launcher.model.blueprint import Blueprint, foreign_model
from launcher.origins.origin import Origin
from launcher.origins.revisions import model_commit
from launcher.recipe.schema import Model, Recipe
from launcher.recipe.shape import resolve_shape
from launcher.redaction import same_but_for_secrets

_FIRST = "model.init_from"


def first_weights(recipe: Recipe, commits: Commits, saved: Saved | None = None) -> Origin | None:
    """A run that has started stands in for its source, which it needs no more and may have lost."""
    if (source := recipe.model.init_from) is None:
        return None
    if saved and saved.recipe.model.init_from == source:
        return Origin(_FIRST, source, saved)
    return Origin.open(_FIRST, source, model_commit(recipe.model, source, commits))


def choose_model(
    recipe: Recipe,
    saved: Saved | None,
    first: Origin | None,
    teacher: Origin | None,
    ids: int | None,
    commits: Commits,
) -> Blueprint:
    """`ids` is the size of the tokenizer. No weights are read, so the constants of `first` are missing."""
    model = recipe.model
    if teacher and not (model.vocab or model.hf or first):
        # Padded as the teacher is, or transformers would not take the student as its assistant.
        vocab = saved.recipe.model.vocab if saved else max(teacher.vocab or 0, ids or 0)
        model = model.model_copy(update={"vocab": vocab or None})
    if not model.is_foreign:
        if first and first.run and (theirs := first.run.recipe.model).is_foreign:
            raise SettingError(
                _FIRST, f"{first.source} trained {theirs.hf or theirs.factory}. Name that in this recipe too."
            )
        return resolve_shape(model, first.decoder_shape() if first else None, ids)
    # A checkpoint's copy of the config comes first: the hub may be out of reach, or have changed.
    runs = [saved] if saved else []
    if first and first.run and model.revision in (None, first.run.recipe.model.revision):
        runs.append(first.run)
    same = next((run for run in runs if _is_same(model, run.recipe.model)), None)
    if model.factory and first and not first.run:
        raise SettingError(_FIRST, f"{_FIRST} must be one of your runs, for a model from model.factory.")
    return foreign_model(
        model,
        seq_len=recipe.data.seq_len,
        vocab=same.recipe.model.vocab if same else ids,
        trusted=recipe.trust_code,
        carried=same.folder / TOKENIZER if same else None,
        commit=model_commit(model, model.hf, commits) if model.hf and not same else None,
    )


def _is_same(model: Model, trained: Model) -> bool:
    # The balance loss may be turned on or off, since the config does not decide that.
    ours, theirs = (
        [each.hf, each.factory, each.options | ({"output_router_logits": None} if each.hf else {})]
        for each in (model, trained)
    )
    is_named = same_but_for_secrets(ours, theirs)
    return is_named and model.vocab in (None, trained.vocab)
