"""Tell whether a run is finished, without starting ranks. The answer is no if that takes the data."""

from pathlib import Path

from launcher.checkpoint.export_folder import FINAL
from launcher.checkpoint.remote_export import record_at
from launcher.monitor.remote_records import history_at
from launcher.monitor.results import finished_step
from launcher.monitor.timeline import EndEntry
from launcher.recipe.changes import differences
from launcher.recipe.schema import Recipe
from launcher.train.output import check_final
from launcher.train.spec import read_spec


def finished_message(recipe: Recipe) -> str | None:
    """Return None unless the run is finished. With `checkpoint.remote`, it must be so in the bucket."""
    url = recipe.checkpoint.remote
    if _is_finished_at(recipe, url) if url else _is_finished_here(recipe):
        run = url or Path(recipe.output)
        return f"{run} is finished. Its model is in {run}/{FINAL}."
    return None


def _is_finished_here(recipe: Recipe) -> bool:
    run = Path(recipe.output)
    if (step := finished_step(run)) is None or not any(run.glob(f"{FINAL}/*.safetensors")):
        return False
    return bool(check_final(recipe, force=True)) or _would_end_at(recipe, step)


def _is_finished_at(recipe: Recipe, url: str) -> bool:
    if (model := record_at(f"{url}/{FINAL}")) is None or model.checkpoint is None:
        return False
    end = next(reversed(history_at(url)[0].timeline), None)
    if not (isinstance(end, EndEntry) and end.status == "finished" and end.step):
        return False
    # A run that was made longer has an earlier model there, until the new one is uploaded.
    return (model.step == end.step or end.stopped_early) and _would_end_at(recipe, end.step)


def _would_end_at(recipe: Recipe, step: int) -> bool:
    """Whether the newest checkpoint is of the step at which the run ended, and the recipe is still its."""
    spec = read_spec(recipe, allow_change=True)
    if spec.saved is None or spec.saved.branch or spec.saved.manifest.position.step != step:
        return False
    # Another way to evaluate may undo an early stop.
    return not any(
        change.may_change_training or change.key.startswith(("eval.", "data.validation"))
        for change in differences(spec.saved.recipe, spec.recipe)
    )
