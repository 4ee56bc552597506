"""Write a run's recipes and its final model, without losing those of an earlier run in its folder."""

import logging
import shutil
from pathlib import Path

import yaml

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import FINAL, Record, model_in
from launcher.checkpoint.manifest import RunIdentity, read_manifest
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.core.errors import InputError
from launcher.core.files import dated, make_folder, remove_file, replace, replace_keeping_copy, writing
from launcher.core.redaction import redact
from launcher.monitor.results import says_finished
from launcher.monitor.summary import SUMMARY
from launcher.monitor.timeline import METRICS, SAMPLES, EndEntry, Entry, SaveEntry, TrainEntry, read_timeline
from launcher.recipe.changes import differences
from launcher.recipe.document import read_text
from launcher.recipe.load import (
    ORIGINAL_FILE,
    RESOLVED_FILE,
    LoadedRecipe,
    dump_recipe,
    is_as_dumped,
    load_recipe,
)
from launcher.recipe.schema import LENGTH_KEYS, Recipe
from launcher.train.continuation import with_warmup
from launcher.train.resume import find_saved
from launcher.train.spec import read_spec
from launcher.train.user_parts import UserParts

log = logging.getLogger(__name__)

_EARLIER_RUN = "earlier-run"


def check_final(recipe: Recipe, *, force: bool, user: UserParts | None = None) -> int | None:
    """Refuse a start that would replace the model in final/ with anything but a later one of the same run.

    Return the run's last step if it is finished, and its last checkpoint has been deleted.
    """
    run = Path(recipe.output)
    if (model := model_in(run / FINAL)) is None:
        return None
    advice = f"Choose another output, move {run / FINAL} away, or add --force to replace that model."
    newest = next(store.newest_first(run), None)
    if newest and not model.is_from(identify(run, find_saved(recipe))):
        if force:
            return None
        raise InputError(
            f"{run / FINAL} holds the model of another run, which this one would replace. {advice}"
        )
    if newest and store.step_of(newest) >= model.step:
        return None

    before = _last_recipe(run)
    changes = _changes(before, recipe, user) if before else None
    if changes == [] and (end := _finish(run)) and end.step:
        return end.step
    # An earlier checkpoint of the same run leads to the same model again, or to a later one.
    if force or (newest and before and (changes == [] or _is_longer(recipe, before))):
        return None
    listed = "".join(f"\n  {change}" for change in changes or ())
    start = f"step {store.step_of(newest):,}" if newest else "the beginning"
    raise InputError(
        f"{run / FINAL} holds a model from step {model.step:,}, whose checkpoint is gone. This run would "
        f"train from {start} and replace it.{' The recipe differs:' if listed else ''}{listed}\n{advice} "
        f"To train on from its weights, set model.init_from={run / FINAL} with another output."
    )


def _finish(run: Path) -> EndEntry | None:
    """Return the timeline's last entry, if it says that the run finished."""
    last = next(reversed(read_timeline(run)), None)
    return last if isinstance(last, EndEntry) and last.status == "finished" else None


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
    lengths = ((getattr(new, key), getattr(old, key)) for key in LENGTH_KEYS)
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

    end = _finish(run)
    return end is not None and says_finished(run, end) and is_export_of(run / FINAL, checkpoint)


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


def write_recipes(loaded: LoadedRecipe, resolved: Recipe, saved: SavedCheckpoint | None = None) -> None:
    """Write the original and resolved recipes, and keep a copy of an edited one. `saved` is being resumed."""
    run = Path(resolved.output)
    own, original, dumped = run / RESOLVED_FILE, as_written(loaded), dump_recipe(resolved)
    if (text := recipe_text(own)) is not None and text not in (original, dumped):
        if not (run / ORIGINAL_FILE).is_file() or not is_as_dumped(text):
            replace(aside := dated(own), own.read_bytes())
            log.warning("%s was edited, and the run writes its own there. Yours is kept as %s.", own, aside)
        elif text != loaded.text and not (saved and yaml.safe_load(text) == saved.manifest.recipe):
            # Its values were edited, or are those of a start that never saved.
            replace(aside := dated(own), redact(text))
            log.info("This start does not use the settings that were in %s. They are kept as %s.", own, aside)
    replace_keeping_copy(run / ORIGINAL_FILE, original)
    replace(own, dumped)


def as_written(loaded: LoadedRecipe) -> str:
    """Return the user's recipe without its secrets. For a resolved recipe, that is the original beside it."""
    return redact(read_text(loaded.path.with_name(ORIGINAL_FILE)) if is_resolved(loaded) else loaded.text)


def is_resolved(loaded: LoadedRecipe) -> bool:
    """Whether the recipe was loaded from the resolved copy in its own run's folder."""
    path, run = loaded.path, Path(loaded.recipe.output).resolve()
    is_inside = path.name == RESOLVED_FILE and path.resolve().is_relative_to(run)
    return is_inside and path.with_name(ORIGINAL_FILE).is_file()


def recipe_text(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        return read_text(path)
    except InputError:
        return path.read_text(encoding="utf-8", errors="replace")
