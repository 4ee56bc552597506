"""Write a run's final/, and tell whether the model there is the run's own."""

import logging
import shutil
from pathlib import Path

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import Record, model_in
from launcher.checkpoint.manifest import RunIdentity, read_manifest
from launcher.checkpoint.store import SavedCheckpoint
from launcher.core.errors import InputError
from launcher.core.files import dated, make_folder, remove_file, writing
from launcher.monitor.results import says_finished
from launcher.monitor.summary import SUMMARY
from launcher.monitor.timeline import METRICS, SAMPLES, EndEntry, Entry, SaveEntry, TrainEntry, read_timeline
from launcher.recipe.changes import differences
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, load_recipe
from launcher.recipe.schema import Recipe
from launcher.train.resume import find_saved
from launcher.train.spec import UserParts, read_spec, with_warmup

log = logging.getLogger(__name__)

FINAL = "final"
_EARLIER_RUN = "earlier-run"


def check_final(recipe: Recipe, *, force: bool, user: UserParts | None = None) -> int | None:
    """Refuse a start that would replace the model in final/ with anything but a later one of the same run.

    Return the run's last step if it is finished, and its last checkpoint has been deleted.
    """
    run = Path(recipe.output)
    if (model := model_in(run / FINAL)) is None:
        return None
    advice = f"Choose another output, move {run / FINAL} away, or add --force to replace that model."
    checkpoints = store.ever_committed(run)
    if checkpoints and not model.is_from(identify(run, find_saved(recipe))):
        if force:
            return None
        raise InputError(
            f"{run / FINAL} holds the model of another run, which this one would replace. {advice}"
        )
    if checkpoints and store.step_of(checkpoints[-1]) >= model.step:
        return None

    before = _last_recipe(run)
    changes = _changes(before, recipe, user) if before else None
    if changes == [] and (step := _finished_step(run)):
        return step
    # An earlier checkpoint of the same run leads to the same model again, or to a later one.
    if force or (checkpoints and before and (changes == [] or _is_longer(recipe, before))):
        return None
    listed = "".join(f"\n  {change}" for change in changes or ())
    start = f"step {store.step_of(checkpoints[-1]):,}" if checkpoints else "the beginning"
    raise InputError(
        f"{run / FINAL} holds a model from step {model.step:,}, whose checkpoint is gone. This run would "
        f"train from {start} and replace it.{' The recipe differs:' if listed else ''}{listed}\n{advice} "
        f"To train on from its weights, set model.init_from={run / FINAL} with another output."
    )


def _finished_step(run: Path) -> int | None:
    last = next(reversed(read_timeline(run)), None)
    return last.step if isinstance(last, EndEntry) and last.status == "finished" else None


def _last_recipe(run: Path) -> Recipe | None:
    """Load the recipe of the last start. Return None if it is gone, or if its length was edited since."""
    try:
        recipe = load_recipe((run / RESOLVED_FILE).absolute()).recipe
    except InputError:
        return None
    lengths = [entry.last_step for entry in read_timeline(run) if isinstance(entry, TrainEntry)]
    return recipe if recipe.train.steps in (None, *lengths[-1:]) else None


def _changes(before: Recipe, recipe: Recipe, user: UserParts | None) -> list[str]:
    """List the changes that affect training. Without a checkpoint, data is compared by path, not content."""
    if recipe.model_copy(update={"output": before.output}) == before:
        return []
    try:
        resolved = read_spec(recipe, allow_change=True, user=user).recipe
    except InputError as error:
        return [str(error)]
    if recipe.schedule.warmup_steps is None:
        resolved = with_warmup(resolved, before.schedule.warmup_steps)
    return [str(change) for change in differences(before, resolved) if change.may_change_training]


def _is_longer(recipe: Recipe, before: Recipe) -> bool:
    new, old = recipe.train, before.train
    lengths = ((new.steps, old.steps), (new.tokens, old.tokens), (new.epochs, old.epochs))
    return any(now and then and now > then for now, then in lengths)


def identify(run: Path, saved: SavedCheckpoint | None) -> RunIdentity:
    """Return the identity of the run that continues from `saved`. A new run or a branch gets a new one."""
    if saved is None or saved.branch:
        return store.new_identity()
    identity = store.identity_of(saved.folder, saved.manifest)
    if saved.manifest.run is None and (model := model_in(run / FINAL)) and _saved_here(run, model):
        older = tuple(dict.fromkeys([*identity.older_checkpoints, model.checkpoint]))
        return RunIdentity.model_validate({"id": identity.id, "older_checkpoints": older})
    return identity


def _saved_here(run: Path, model: Record) -> bool:
    """Whether an export without a run id is of a step that this run has since rotated or saved again."""
    saves = sum(isinstance(entry, SaveEntry) and entry.step == model.step for entry in _since_step_zero(run))
    still_there = 1 if store.step_folder(run, model.step) in store.committed(run) else 0
    return model.run is None and saves > still_there


def _since_step_zero(run: Path) -> list[Entry]:
    timeline = read_timeline(run)
    starts = [n for n, entry in enumerate(timeline) if isinstance(entry, TrainEntry) and entry.step == 0]
    return timeline[max(starts, default=0) :]


def keep_earlier_records(run: Path) -> None:
    """Before a start without checkpoints, copy the records of the run whose checkpoints were deleted.

    A start that never reached a checkpoint has left nothing to keep.
    """
    if store.ever_committed(run) or not (run / METRICS).is_file() or not (run / METRICS).stat().st_size:
        return
    entries = _since_step_zero(run)
    # A save is recorded when it begins, so only a second one shows that the first was committed.
    had_checkpoint = sum(isinstance(entry, SaveEntry) for entry in entries) > 1 or any(
        isinstance(entry, TrainEntry | EndEntry) and entry.step for entry in entries
    )
    if entries and not had_checkpoint:
        return
    kept = dated(run / _EARLIER_RUN)
    with writing(kept):
        make_folder(kept)
        for name in (METRICS, SAMPLES, SUMMARY, RESOLVED_FILE, ORIGINAL_FILE):
            if (run / name).is_file():
                shutil.copyfile(run / name, kept / name)
        remove_file(run / SUMMARY)  # It would pass for this run's.
    log.warning("%s held an earlier run. Its metrics and recipe are kept in %s.", run, kept)


def is_complete(run: Path, checkpoint: Path) -> bool:
    """Whether the run's results are written and final/ is an export of this checkpoint."""
    from launcher.checkpoint.export import is_export_of

    last = next(reversed(read_timeline(run)), None)
    ended = isinstance(last, EndEntry) and last.status == "finished" and says_finished(run, last)
    return ended and is_export_of(run / FINAL, checkpoint)


def write_final(run: Path, checkpoint: Path, *, force: bool) -> None:
    from launcher.checkpoint.export import default_dtype, export, is_export_of

    if is_export_of(run / FINAL, checkpoint):
        return
    manifest, model = read_manifest(checkpoint), model_in(run / FINAL)
    # This was checked at the start too, but that may have been weeks ago.
    if model and not force and not model.is_from(identify(run, SavedCheckpoint(checkpoint, manifest))):
        raise InputError(
            f"The run is trained and saved, but {run / FINAL} now holds the model of another run. "
            "Move that away or add --force, and run the same command again."
        )
    log.info("Writing the model to %s.", run / FINAL)
    export(checkpoint, run / FINAL, default_dtype(manifest))
