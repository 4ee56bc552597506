"""The commit of each hub model and tokenizer that a recipe names."""

from launcher import hub
from launcher.checkpoint.saved import Saved
from launcher.errors import SettingError
from launcher.recipe.schema import Distill, Model, Recipe

MODEL_KEY, TOKENIZER_KEY, TEACHER_KEY = "model.revision", "data.tokenizer_revision", "distill.revision"


def run_commits(output: str, saved: Saved | None, *, write: bool = False) -> hub.Commits:
    """With `write`, a commit that is new to the run is kept in its folder."""
    return hub.Commits(saved.manifest.commits if saved else {}, output, write=write)


def revised_model(model: Model) -> str:
    """The hub id that `model.revision` belongs to."""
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


def model_commit(model: Model, source: str, commits: hub.Commits) -> str | None:
    """Of `model.hf` or `model.init_from`, whichever `source` is. None for a local path."""
    revision = model.revision if model.revision and revised_model(model) == source else None
    key = "model.init_from" if source == model.init_from else "model.hf"
    return _commit(key, source, MODEL_KEY, revision, commits)


def teacher_commit(distill: Distill, commits: hub.Commits) -> str | None:
    return _commit("distill.teacher", distill.teacher, TEACHER_KEY, distill.revision, commits)


def tokenizer_revision(recipe: Recipe) -> str | None:
    """The revision of `data.tokenizer`. Without its own, it follows the model or teacher of that name."""
    data, model, distill = recipe.data, recipe.model, recipe.distill
    if data.tokenizer_revision or not data.tokenizer or not hub.is_model_id(data.tokenizer):
        return data.tokenizer_revision
    if data.tokenizer in (model.hf, model.init_from):
        return model.revision
    return distill.revision if distill and distill.teacher == data.tokenizer else None


def tokenizer_commit(recipe: Recipe, commits: hub.Commits) -> str | None:
    if (spec := recipe.data.tokenizer) is None or spec == "bytes":
        return None
    return _commit("data.tokenizer", spec, TOKENIZER_KEY, tokenizer_revision(recipe), commits)


def _commit(
    key: str, source: str, revision_key: str, revision: str | None, commits: hub.Commits
) -> str | None:
    if revision and not hub.is_model_id(source):
        raise _not_on_hub(revision_key, source)
    with hub.blaming(key, revision_key):
        return commits.of_model(source, revision)


def _not_on_hub(revision_key: str, source: str) -> SettingError:
    return SettingError(
        revision_key, f"{revision_key} is for a hub id, but {source} is a local path. Set it to null."
    )
