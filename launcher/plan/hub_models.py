"""Where the planner reads a hub model's config: at the run's commit, or from a copy in the package.

The copies in `configs/` hold only the sizes of the models that shipped recipes name. docs/planner.md gives
their sources. Training never reads them.
"""

from contextlib import suppress
from pathlib import Path

from launcher import hub
from launcher.checkpoint.saved import open_latest
from launcher.errors import InputError
from launcher.origins.revisions import run_commits
from launcher.recipe.schema import Recipe

_CONFIGS = Path(__file__).with_name("configs")


def commits_of(output: str, branch_from: str | None) -> hub.Commits:
    saved = None
    with suppress(InputError):  # A plan needs no checkpoint.
        saved = open_latest(output, branch_from)
    return run_commits(output, saved)


def config_source(source: str, revision: str | None, commits: hub.Commits) -> str:
    """The shipped copy's path, for a model that has one and of which no commit is chosen or cached yet."""
    copy = _CONFIGS / f"{source.replace('/', '--')}.json"
    if revision or not hub.is_model_id(source) or not copy.is_file():
        return source
    is_known = commits.find(hub.ref_name("model", source, None)) or hub.cached_commit(source, None)
    return source if is_known else str(copy)


def with_shipped_configs(recipe: Recipe, commits: hub.Commits) -> Recipe:
    model, distill = recipe.model, recipe.distill
    if model.init_from:
        model = model.model_copy(
            update={"init_from": config_source(model.init_from, model.revision, commits)}
        )
    if distill:
        distill = distill.model_copy(
            update={"teacher": config_source(distill.teacher, distill.revision, commits)}
        )
    return recipe.model_copy(update={"model": model, "distill": distill})
