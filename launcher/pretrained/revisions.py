"""Resolve the hub commits of the model, the teacher and the tokenizer that a recipe names."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from launcher.checkpoint.hf_import import (
    has_weights,
)
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.core import hub
from launcher.core.commits import Commits
from launcher.core.errors import SettingError
from launcher.data.tokenizer_files import holds_tokenizer
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Distill, Model

MODEL_KEY = "model.revision"


def run_commits(
    output: str, saved: SavedCheckpoint | None, *, write: bool = False, configs_only: bool = False
) -> Commits:
    return Commits(saved.manifest.commits if saved else {}, output, write=write, configs_only=configs_only)


def recorded_commit(saved: SavedCheckpoint, name: str, revision: str | None) -> str | None:
    return saved.manifest.commits.get(hub.ref_name("model", name, revision))


def revised_model(model: Model) -> str:
    """Return the hub id that `model.revision` belongs to."""
    named = [each for each in (model.hf, model.init_from) if each]
    on_hub = {each for each in named if hub.is_model_id(each)}
    if len(on_hub) > 1:
        raise SettingError(
            MODEL_KEY,
            f"{MODEL_KEY} is ambiguous: model.hf is {model.hf}, and model.init_from is {model.init_from}. "
            "Remove it, or download one of the two and name its folder.",
        )
    if not on_hub:
        raise _not_on_hub(MODEL_KEY, named[-1])
    return on_hub.pop()


def model_commit(model: Model, source: str, commits: Commits) -> str | None:
    """Resolve the commit of `source`, which is `model.hf` or `model.init_from`. None for a local path."""
    revision = model.revision if model.revision and revised_model(model) == source else None
    if source == model.init_from:
        return _resolve_commit(commits, source, revision, has_weights, "model.init_from", MODEL_KEY)
    return _resolve_commit(commits, source, revision, hub.has_config, "model.hf", MODEL_KEY)


def teacher_commit(distill: Distill, commits: Commits) -> str | None:
    keys = "distill.teacher", "distill.revision"
    return _resolve_commit(commits, distill.teacher, distill.revision, has_weights, *keys)


def tokenizer_revision(recipe: Recipe) -> str | None:
    """Return the revision of `data.tokenizer`. By default it is that of the same-named model or teacher."""
    data, model, distill = recipe.data, recipe.model, recipe.distill
    if data.tokenizer_revision or not data.tokenizer or not hub.is_model_id(data.tokenizer):
        return data.tokenizer_revision
    if data.tokenizer in (model.hf, model.init_from):
        return model.revision
    return distill.revision if distill and distill.teacher == data.tokenizer else None


def tokenizer_commit(recipe: Recipe, commits: Commits) -> str | None:
    if (spec := recipe.data.tokenizer) is None or spec == "bytes":
        return None
    keys = "data.tokenizer", "data.tokenizer_revision"
    return _resolve_commit(commits, spec, tokenizer_revision(recipe), holds_tokenizer, *keys)


def _resolve_commit(
    commits: Commits,
    source: str,
    revision: str | None,
    is_usable: Callable[[Path], bool],
    key: str,
    revision_key: str,
) -> str | None:
    """Return the run's commit of `source`. Errors name the recipe's `key` or `revision_key`."""
    if revision and not hub.is_model_id(source):
        raise _not_on_hub(revision_key, source)
    with hub.blaming(key, revision_key):
        return commits.of_model(source, revision, is_usable)


def _not_on_hub(revision_key: str, source: str) -> SettingError:
    return SettingError(
        revision_key, f"{revision_key} is for a hub id, but {source} is a local path. Set it to null."
    )
