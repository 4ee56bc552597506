"""Refuse a change on a resume or a branch that would be ignored, or would have an unintended effect.

`resume.py` decides whether a change is permitted. This compares the saved recipe's mixture and learning
rate with the new one's at the saved position. Imports no torch.
"""

import itertools
import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.checkpoint import store
from launcher.checkpoint.fetch import listed_steps, manifests_in, run_of, step_url
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.checkpoint.store import whole_manifests
from launcher.core import hub
from launcher.core.bucket import is_url
from launcher.core.commits import Commits
from launcher.core.errors import InputError, SettingError
from launcher.core.position import Change, Position
from launcher.core.stand_ins import with_urls
from launcher.data.loader import stage_starts
from launcher.monitor.timeline import METRICS, TrainEntry, read_lines, read_timeline
from launcher.optim.schedule import Schedule, last_step, run_tokens
from launcher.pretrained.revisions import MODEL_KEY, recorded_commit, revised_model
from launcher.pretrained.source import ModelSource
from launcher.recipe.changes import Difference, Effect, differences
from launcher.recipe.hf_config import read_config
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Model


@dataclass(frozen=True)
class Schedules:
    """A recipe's learning-rate schedule and data stages, seen from a position."""

    recipe: Recipe
    schedule: Schedule
    stage_starts: list[int]
    stage: int
    """The stage of the next sample, counted from 1. Before the first, it is 0."""

    @classmethod
    def of(cls, recipe: Recipe, position: Position, last_step: int) -> "Schedules":
        schedule = Schedule.of(recipe, position, last_step)
        starts = stage_starts(recipe.data, schedule.total_tokens, schedule.start_tokens)
        return cls(recipe, schedule, starts, sum(1 for start in starts if start <= position.tokens))

    @property
    def mixtures(self) -> list[Mapping[str, float | None]]:
        """The sources' own weights, followed by each stage's."""
        data = self.recipe.data
        own = {name: source.weight for name, source in data.sources.items()}
        return [own, *(stage.weights for stage in data.stages)]

    @property
    def weights(self) -> Mapping[str, float | None]:
        """The sources' weights at the position."""
        return self.mixtures[self.stage]


def check_continuation(
    saved: SavedCheckpoint,
    recipe: Recipe,
    *,
    epoch_samples: float | None,
    has_own_schedule: bool,
    has_new_files: bool = False,
) -> None:
    """Refuse such changes. Without `epoch_samples`, checks that need a length in epochs are skipped."""
    found = differences(saved.recipe, recipe)
    worst = max((change.effect for change in found), default=Effect.HARMLESS)
    starts_own_schedule = saved.branch and recipe.train.branch_tokens
    if worst == Effect.HARMLESS and not (starts_own_schedule or has_new_files):
        return
    if worst > (Effect.BRANCH if saved.branch else Effect.TRAINING):
        return  # `check_changes` has a better reason to refuse.
    _check_starting_point(saved, recipe)
    position = saved.manifest.position
    _check_ramp(saved.recipe, recipe, position)
    if recipe.train.epochs and epoch_samples is None:
        return
    if (saved_last := _saved_last_step(saved, epoch_samples)) is None and starts_own_schedule:
        return
    changed = first_position(saved, recipe, found, epoch_samples)
    last = last_step(recipe, changed, epoch_samples or 0)
    check_not_over(position, last)
    if saved_last is None:
        return
    old, new = Schedules.of(saved.recipe, position, saved_last), Schedules.of(recipe, changed, last)
    if not has_own_schedule:
        _check_first_lr(new.schedule)
    if starts_own_schedule:
        _check_weights(old, new)
        return
    if not has_own_schedule and last > position.step:
        _check_decay(saved, old, new)
        _check_warmup(old, new, position)
        _check_lr(old, new)
    _check_begun_stages(old, new, position)
    _check_past_stages(old, new)
    _check_weights(old, new)


def first_position(
    saved: SavedCheckpoint, recipe: Recipe, found: list[Difference], epoch_samples: float | None = None
) -> Position:
    """Return the position of `saved`, with a record of the branch and of the changes that affect training."""
    parent_lr = _last_lr(saved, epoch_samples) if saved.branch else None
    if saved.branch and recipe.train.branch_tokens and parent_lr is None:
        raise SettingError(
            "train.branch_tokens",
            f"train.branch_tokens goes on from the learning rate of {saved.folder}, which an earlier release "
            f"did not record. Put that run's {METRICS} back in its folder, or give the length as "
            "train.tokens.",
        )
    position = saved.manifest.position
    changed = [difference for difference in found if difference.effect > Effect.HARMLESS]
    if not changed and parent_lr is None:
        return position
    change = Change(
        step=position.step,
        tokens=position.tokens,
        samples=position.samples,
        before={difference.key: difference.before for difference in changed},
        after={difference.key: difference.after for difference in changed},
        parent_lr=parent_lr,
    )
    return position.model_copy(update={"changes": (*position.changes, change)})


def with_warmup(recipe: Recipe, steps: int | None) -> Recipe:
    """Set the warm-up. A default is fixed at the run's start, so that a longer run does not warm up again."""
    return recipe.model_copy(update={"schedule": recipe.schedule.model_copy(update={"warmup_steps": steps})})


def with_saved_warmup(recipe: Recipe, saved: SavedCheckpoint) -> Recipe:
    """Fill in a warm-up that is null. A branch with its own schedule has none."""
    if recipe.schedule.warmup_steps is not None:
        return recipe
    starts_own_schedule = saved.branch and recipe.train.branch_tokens
    return with_warmup(recipe, 0 if starts_own_schedule else saved.recipe.schedule.warmup_steps)


def _last_lr(saved: SavedCheckpoint, epoch_samples: float | None) -> float | None:
    """Return the rate of a checkpoint's step. The first release did not store it, so work that one out."""
    state, position = saved.manifest, saved.manifest.position
    if state.lr is not None:
        return state.lr
    if "schedule" not in state.fingerprints and (last := _saved_last_step(saved, epoch_samples)):
        return Schedule.of(saved.recipe, position, last).lr(position.tokens)
    lines = (line for line in read_lines(_run_of(saved) / METRICS) if line.get("step") == position.step)
    return next((line["lr"] for line in lines if "lr" in line), None)


def check_not_over(position: Position, last_step: int) -> None:
    if last_step < position.step:
        raise InputError(
            f"The recipe ends at step {last_step}, but the run is already at step {position.step}. "
            "Make it longer, or start anew with --set output=..."
        )


def check_model_revision(saved: SavedCheckpoint, model: Model, commits: Commits) -> None:
    """Refuse a new `model.revision` with another config or other weights than the run began from.

    A revision that is removed becomes `main`, and is compared too. So every revision that a checkpoint
    records has the content that the run began from.
    """
    before, revision = saved.recipe.model, model.revision or "main"
    if revision == (before.revision or "main"):
        return
    name = revised_model(model if model.revision else before)
    began = recorded_commit(saved, name, before.revision)
    if began is None or name not in (model.hf, model.init_from):
        return  # The checkpoint has no record to compare with, or the recipe no longer names the model.
    with hub.blaming(MODEL_KEY, MODEL_KEY):
        commit = commits.of_model(name, revision)
        old, new = (ModelSource(MODEL_KEY, name, None, commit=each) for each in (began, commit))
        is_same = commit == began or (
            read_config(name, began) == read_config(name, commit)
            and (name != model.init_from or old.fingerprint() == new.fingerprint())
        )
    if not is_same:
        raise SettingError(
            MODEL_KEY,
            f"{MODEL_KEY} is now {revision}, where {name} is another model, but would be ignored: "
            f"the run began from commit {began}, and goes on from {saved.folder}. To go on, set it back to "
            f"{before.revision or 'null'}. To start from {revision}, {_how_to_start_anew(saved)}",
        )


def _saved_last_step(saved: SavedCheckpoint, epoch_samples: float | None) -> int | None:
    position = saved.manifest.position
    if saved.recipe.train.epochs is None:
        return last_step(saved.recipe, position, 0)
    # An epoch's size may have changed with the sources, so the run's own record comes first.
    loops = [entry for entry in read_timeline(_run_of(saved)) if isinstance(entry, TrainEntry)]
    if earlier := [loop for loop in loops if loop.step < position.step <= loop.last_step]:
        return earlier[-1].last_step
    if epoch_samples is None:
        return None
    return max(last_step(saved.recipe, position, epoch_samples), position.step)


def _run_of(saved: SavedCheckpoint) -> Path:
    folder = saved.folder if len(saved.folder.parts) > 1 else saved.folder.resolve()
    return folder.parent.parent


def _check_starting_point(saved: SavedCheckpoint, recipe: Recipe) -> None:
    starts = {"model.init_from": (saved.recipe.model.init_from, recipe.model.init_from)}
    if not saved.branch:
        starts["train.branch_from"] = saved.recipe.train.branch_from, recipe.train.branch_from
    for key, (old, new) in starts.items():
        if new not in (old, None):
            raise SettingError(
                key,
                f"{key} is now {new}, but would be ignored: the run goes on from {saved.folder}. "
                f"To go on, set it back to {old or 'null'}, which is not read again. To start from {new}, "
                f"{_how_to_start_anew(saved)}",
            )


def _how_to_start_anew(saved: SavedCheckpoint) -> str:
    return "remove train.branch_from" if saved.branch else "choose a new folder with --set output=..."


def _check_ramp(old: Recipe, new: Recipe, position: Position) -> None:
    before, ramp = old.train.batch_ramp, new.train.batch_ramp
    if ramp and ramp != before and max(ramp.tokens, before.tokens if before else 0) <= position.tokens:
        raise SettingError(
            "train.batch_ramp",
            f"The new train.batch_ramp would be ignored: it ends {ramp.tokens:,} tokens after step 0, and "
            f"the run has trained on {position.tokens:,}. Undo the change, or let the ramp end later.",
        )


def _check_first_lr(schedule: Schedule) -> None:
    """Refuse a branch without a warm-up whose parent's last rate is too low to start from."""
    if not schedule.peak:
        raise SettingError(
            "schedule.warmup_steps",
            "The parent's last learning rate is 0, and the branch starts from it, so it would learn nothing. "
            "Set schedule.warmup_steps to warm up to optimizer.lr.",
        )
    if schedule.floor > schedule.peak and schedule.name != "constant":
        raise SettingError(
            "schedule.min_lr",
            f"schedule.min_lr is {schedule.floor:g}, but the branch starts from its parent's last rate, "
            f"{schedule.peak:g}, so its decay would rise. Lower it, or set schedule.warmup_steps to warm up "
            "to optimizer.lr first.",
        )


def _check_warmup(old: Schedules, new: Schedules, position: Position) -> None:
    """Refuse a new warm-up that is already over, unless the schedule's decay begins at its end."""
    before, steps = old.recipe.schedule.warmup_steps, new.recipe.schedule.warmup_steps
    is_over = max(old.schedule.warmup_tokens, new.schedule.warmup_tokens) <= position.tokens
    is_flat = new.schedule.name == "constant" or (
        new.schedule.name == "wsd" and new.schedule.decay_start > new.schedule.warmup_tokens
    )
    if steps and steps != before and is_over and is_flat:
        start = "branch" if new.recipe.train.branch_tokens else "run"
        raise SettingError(
            "schedule.warmup_steps",
            f"schedule.warmup_steps is now {steps}, but would be ignored: it counts from the {start}'s "
            f"start, and the run is at step {position.step}. Set it to null. For a new warm-up, make a new "
            "branch whose length is in train.branch_tokens.",
        )


def _check_lr(old: Schedules, new: Schedules) -> None:
    """Refuse a new `optimizer.lr` in a branch that has started from its parent's rate."""
    lr = new.recipe.optimizer.lr
    if lr not in (old.recipe.optimizer.lr, new.schedule.peak):
        raise SettingError(
            "optimizer.lr",
            f"optimizer.lr is now {lr:g}, but would be ignored: this branch decays from its parent's rate, "
            f"{new.schedule.peak:g}. Undo the change. For another rate, make a new branch with "
            "train.branch_tokens and schedule.warmup_steps.",
        )


def _check_decay(saved: SavedCheckpoint, old: Schedules, new: Schedules) -> None:
    """Refuse to take a wsd run back up from within its decay."""
    before, after, position = old.schedule, new.schedule, saved.manifest.position
    if not before.name == after.name == "wsd" or position.tokens <= before.decay_start:
        return
    if position.tokens < after.warmup_tokens or (saved.branch and after.peak != before.peak):
        return  # The new rate was asked for.
    tokens = run_tokens(new.recipe, position, position.step + 1)
    rate, next_rate = before.lr(position.tokens), after.lr(tokens)
    is_rewound = replace(after, peak=before.peak, floor=before.floor).lr(tokens) > rate
    if not (is_rewound and next_rate > rate):
        return
    stable = _last_stable_checkpoint(saved, before.decay_start, new.recipe.checkpoint.remote)
    if stable is None:
        advice = (
            f"No checkpoint from before the decay is kept in {saved.folder.parent}, so there is none to give "
            "to train.branch_from. To train these weights further with a new warm-up, branch into a new "
            "output with train.branch_tokens and schedule.warmup_steps."
        )
    else:
        overrides = [] if saved.branch else _unused_places(new.recipe)
        overrides.append(f"train.branch_from={stable[0]}")
        if pinned := _pinned_stages(old, new, stable[1]):
            overrides.append(pinned)
        advice = f"Branch from before the decay instead, by adding:\n  {_flags(*overrides)}"
    raise InputError(
        f"{saved.folder} comes after the start of its wsd decay. With this recipe the learning rate would "
        f"jump from {rate:.3g} back to {next_rate:.3g}, which undoes the decay.\n{advice}"
    )


def _last_stable_checkpoint(
    saved: SavedCheckpoint, decay_start: float, remote: str | None
) -> tuple[str, Position] | None:
    """Find the last checkpoint before the decay, in the run or else in the run that it branched from."""

    def last_in(run: str) -> tuple[str, Position] | None:
        for manifest in manifests_in(run) if is_url(run) else whole_manifests(Path(run).expanduser()):
            if not manifest.is_troubled and (position := manifest.position).tokens <= decay_start:
                return _checkpoint_in(run, position.step), position
        return None

    copies = dict.fromkeys([None if saved.branch else remote, with_urls(str(_run_of(saved)))])
    if found := [each for run in copies if run and (each := last_in(run))]:
        return max(found, key=lambda each: each[1].step)
    return last_in(run_of(parent)) if (parent := saved.recipe.train.branch_from) else None


def _checkpoint_in(run: str, step: int) -> str:
    return step_url(run, step) if is_url(run) else str(store.step_folder(Path(run).expanduser(), step))


def _unused_places(recipe: Recipe) -> list[str]:
    """Return overrides that give a longer branch its own folder, and its own place in any bucket."""

    def suffixes() -> Iterator[str]:
        return itertools.chain(["longer"], (f"longer-{number}" for number in itertools.count(2)))

    run, url = Path(recipe.output), recipe.checkpoint.remote
    run = run if run.name not in ("", "..") else run.resolve()
    folders = (run.with_name(f"{run.name}-{suffix}") for suffix in suffixes())
    overrides = [f"output={next(folder for folder in folders if not folder.exists())}"]
    if url:
        urls = (f"{url}{'-' if url.count('/') > 2 else '/'}{suffix}" for suffix in suffixes())
        overrides.append(f"checkpoint.remote={next(each for each in urls if not listed_steps(each))}")
    return overrides


def _check_begun_stages(old: Schedules, new: Schedules, position: Position) -> None:
    if pinned := _pinned_stages(old, new, position):
        raise SettingError(
            "data.stages",
            "data.stages gives the start of a stage that has begun as a share of the run. In the longer "
            "run it starts later, so the mixture would go back to the earlier weights and then change "
            f"again. To stay in the stage, give its start in tokens:\n  {_flags(pinned)}",
        )


def _pinned_stages(old: Schedules, new: Schedules, position: Position) -> str | None:
    """Return the override that keeps stages where they began, if a new length would undo a begun one."""
    began = {
        stage.after: start - old.schedule.start_tokens
        for stage, start in zip(old.recipe.data.stages, old.stage_starts, strict=True)
        if start < position.tokens
    }
    stages = new.recipe.data.stages
    if not any(stage.after in began for stage in stages[new.stage :]):
        return None
    pinned = [{"after": began.get(stage.after, stage.after), "weights": stage.weights} for stage in stages]
    return f"data.stages={json.dumps(pinned, ensure_ascii=False)}"


def _check_past_stages(old: Schedules, new: Schedules) -> None:
    """Refuse new weights for a stage that is over, unless it named a source that has been removed."""
    before, data = old.recipe.data.stages, new.recipe.data
    if [stage.after for stage in before] != [stage.after for stage in data.stages]:
        return
    if before[max(new.stage - 1, 0) :] != data.stages[max(new.stage - 1, 0) :]:
        return
    for number, (was, stage) in enumerate(zip(before, data.stages, strict=True), start=1):
        if stage.weights != was.weights and was.weights.keys() <= data.sources.keys():
            raise SettingError(
                "data.stages",
                f"The new weights of stage {number} of data.stages would be ignored, because the run is in "
                f"stage {new.stage}. Change that one instead.",
            )


def _check_weights(old: Schedules, new: Schedules) -> None:
    """Refuse a new source, or a source's new weight, that the current stage overrides."""
    data, before, own = new.recipe.data, old.recipe.data.sources, new.mixtures[0]
    if not new.stage or shares(own) == shares(new.weights):
        return
    is_restaged = data.stages != old.recipe.data.stages and new.weights != old.weights
    for name, weight in own.items():
        staged = new.weights.get(name) or 0
        if name not in before:
            is_used_later = any(stage.weights.get(name) for stage in data.stages[new.stage :])
            is_ignored = not staged and weight != 0 and not (weight is None and is_used_later)
            what = f"The new source {name}"
        else:
            agrees = not staged if weight == 0 else is_restaged and staged
            is_ignored = weight != before[name].weight and not agrees
            what = f"The new data.sources.{name}.weight"
        if is_ignored:
            raise SettingError(
                f"data.sources.{name}.weight",
                f"{what} would be ignored: the run is in stage {new.stage} of data.stages, whose weights "
                "replace the sources' own. Give the weights in that stage, or go back to the sources' own "
                f"with {_flags('data.stages=[]')}",
            )


def shares(weights: Mapping[str, float | None]) -> dict[str, float]:
    total = sum(weight or 0 for weight in weights.values())
    return {name: round(weight / total, 12) for name, weight in weights.items() if weight}


def _flags(*overrides: str) -> str:
    return shlex.join(word for override in overrides for word in ("--set", override))
