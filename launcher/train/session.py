"""One start of a run on one rank: set everything up, train, and leave the folder in order."""

import logging
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from launcher.checkpoint.agree import all_gather_json, on_rank_zero
from launcher.checkpoint.export_folder import check_replaceable
from launcher.checkpoint.files import checksum
from launcher.checkpoint.lock import RunLock, lock_run
from launcher.checkpoint.manifest import RunIdentity, RunState
from launcher.checkpoint.saved import Saved
from launcher.checkpoint.store import final_checkpoint, sweep_leftovers
from launcher.data.allowance import UNLIMITED, Allowance
from launcher.data.loader import batches
from launcher.data.summary import describe_data
from launcher.engines.base import Engine
from launcher.engines.build import build_engine
from launcher.errors import InputError
from launcher.monitor.logs import log_to_file
from launcher.monitor.memory import PeakMemory
from launcher.ranks import Ranks
from launcher.recipe.changes import Difference, Effect
from launcher.recipe.load import LoadedRecipe
from launcher.recipe.schema import Recipe
from launcher.train import final_model, folder, rollback
from launcher.train.all_reduce import checked_all_reduce
from launcher.train.custom import Custom
from launcher.train.guard_state import log_new_rules
from launcher.train.guards import Diverged
from launcher.train.intent import read_intent
from launcher.train.job import Job, open_job
from launcher.train.layout import explaining_out_of_memory, log_peak, own_plan, settle_layout
from launcher.train.loop import Loop, collecting_by_hand
from launcher.train.recipe_files import write_recipes
from launcher.train.reporting import Reporter
from launcher.train.restore import restore
from launcher.train.rig import Rig, build_stepper
from launcher.train.schedule import warn_of_long_warmup
from launcher.train.supervision import Supervision
from launcher.train.world import World, choose_device, configure_torch, joined

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    step: int
    finished: bool
    final: Path | None = None
    """The checkpoint that is yet to be exported."""


def train(
    loaded: LoadedRecipe,
    ranks: Ranks,
    supervision: Supervision,
    *,
    stop_after: int | None,
    allow_change: bool,
    force: bool = False,
    custom: Custom | None = None,
) -> Ending:
    """Every rank calls this. It resumes the run in the recipe's output folder, if there is one."""
    run = Path(loaded.recipe.output)
    device = choose_device(loaded.recipe.train, ranks)
    configure_torch(device, ranks, deterministic=loaded.recipe.train.deterministic)
    with (
        lock_run(run) if ranks.rank == 0 else nullcontext() as lock,
        Reporter(run, ranks, supervision) as reporter,
    ):
        # Before the ranks meet, so that no collective's timeout limits how long this may take.
        supervision.begin("prepare")
        if step := final_model.check_final(loaded.recipe, force=force, custom=custom):
            log.info("The last checkpoint is gone. To train again, move %s away.", run / final_model.FINAL)
            return Ending(step, finished=True)
        intent = read_intent(loaded.recipe, allow_change=allow_change, custom=custom, keep_commits=True)
        job, saved = open_job(intent, _allowance(loaded, device)), intent.saved
        if not force:
            job.refuse_endless_repeats()
        supervision.begin("start")
        connecting = partial(supervision.begin, "connect")
        with joined(device, ranks, job.recipe.recovery.hang_timeout_s, connecting) as world:
            all_reduce = checked_all_reduce(device) if world.size > 1 else None
            supervision.begin("start")
            _check_same_job(job, world)
            log_to_file(run, world.rank)
            if saved and _nothing_left(job, saved, world):
                return Ending(saved.manifest.position.step, finished=True)
            recipe = settle_layout(job.recipe, world, must_fit=not force, model=intent.shape)
            check_replaceable(run / final_model.FINAL, intent.files)
            on_rank_zero(partial(final_model.keep_earlier_records, run), world.host_group)
            reporter.begin(job, world, own_plan(recipe, job.intent.shape, world), all_reduce)
            with explaining_out_of_memory(job.recipe, recipe, job.intent.shape, world):
                ending = _train(loaded, job, recipe, world, lock, supervision, reporter, stop_after)
        # After the ranks have parted: none of them sits in a collective while a large model is written.
        if ending.final and ranks.rank == 0:
            supervision.begin("export", ending.step)
            folder.write_final(run, ending.final, force=force)
    return ending


def _allowance(loaded: LoadedRecipe, device: torch.device) -> Allowance:
    if device.type != "cuda":
        return UNLIMITED
    return Allowance(loaded.recipe.data.prepare_limit_bytes, f"pretrain prepare {loaded.arguments()}")


def _check_same_job(job: Job, world: World) -> None:
    """Nodes read their own copies of recipe, tokenizer and data, and any difference would go unnoticed."""
    own = {
        "recipe": checksum(job.recipe.model_dump_json(exclude={"data": {"cache"}}).encode()),
        "commits of hub repositories": job.intent.commits.known,
        "tokenizer": job.intent.tokenizer_id,
        "data": job.corpus.fingerprints,
        "validation data": job.scored_on,
        "model code, teacher, optimizer or schedule": job.intent.fingerprints,
    }
    first, *others = all_gather_json(own, world.host_group)
    for rank, theirs in enumerate(others, start=1):
        for what in own:
            if theirs[what] != first[what]:
                raise InputError(
                    f"Rank {rank} does not have the same {what} as rank 0. Give every node the same files."
                )


def _nothing_left(job: Job, saved: Saved, world: World) -> bool:
    """Whether the run is finished and exported, so that the model need not even be built."""
    run, state = Path(job.recipe.output), job.first_state(saved)[0]
    if not job.is_finished(state) or saved.branch or _ends_otherwise(job, saved, state):
        return False
    return bool(on_rank_zero(lambda: folder.is_complete(run, _final(job, state)), world.host_group))


def _ends_otherwise(job: Job, saved: Saved, state: RunState) -> bool:
    """Whether a new `eval` section changes which step is final. Other commands go by the saved one."""
    stopped_early = saved.manifest.has_stopped_early(saved.recipe.eval.patience)
    return job.is_finished(state) and state.has_stopped_early(job.recipe.eval.patience) != stopped_early


def _final(job: Job, state: RunState) -> Path:
    final = final_checkpoint(Path(job.recipe.output), state, job.recipe.eval.patience)
    if state.best and state.has_stopped_early(job.recipe.eval.patience):
        log.info(
            "Stopped early: %d evaluations in a row have not beaten the validation loss of %.4f, at step %d. "
            "The final weights are those of %s.",
            state.best.evaluations_since,
            state.best.loss,
            state.best.step,
            final,
        )
    return final


def _train(
    loaded: LoadedRecipe,
    job: Job,
    recipe: Recipe,
    world: World,
    lock: RunLock | None,
    supervision: Supervision,
    reporter: Reporter,
    stop_after: int | None,
) -> Ending:
    """`recipe` is the job's, with no `auto` left."""
    run, shape = Path(recipe.output), job.intent.shape
    memory = PeakMemory(world.device, track_on_cpu=recipe.log.track_memory)
    with memory.watching():
        engine = build_engine(recipe, shape, world.device, job.intent.custom.optimizer)
        saved, state, changes, unsaved = _resume(job, engine, world, lock)
        stepper = build_stepper(job.intent, recipe, engine, world)
    first_step, last_step = state.position.step + 1, job.last_step(state.position)
    _announce(recipe, job, world, saved, changes)
    if job.intent.custom.schedule is None:
        warn_of_long_warmup(job.recipe, state.position, last_step)
    if world.rank == 0:
        log.info(
            "%s", describe_data(job.order(state.position), state.position, last_step, recipe.data.eos_id)
        )
        sweep_leftovers(run)
        write_recipes(loaded, job.recipe, job.intent.saved)

    rig = Rig.of(job.intent, recipe, stepper, lock, memory, supervision)
    rig.buffers.restore(saved)
    state = _run(job, rig, reporter, state, lock, stop_after, unsaved=unsaved)
    engine.close()

    step, finished = state.position.step, job.is_finished(state)
    readings = all_gather_json(memory.readings() if step >= first_step else {}, world.host_group)
    worst = {name: max(each.get(name, 0) for each in readings) for name in readings[0]}
    reporter.end(state, finished=finished, memory=worst)
    if world.rank == 0:
        log_peak(own_plan(recipe, shape, world), worst)
    return Ending(step, finished, _final(job, state) if finished else None)


def _resume(
    job: Job, engine: Engine, world: World, lock: RunLock | None
) -> tuple[Saved | None, RunState, list[Difference], bool]:
    """Fill the engine. Returns from where, the state, how the recipe differs, and whether to save at once."""

    def clear_the_way() -> list[object]:
        if lock:
            lock.check()
        return rollback.clear_the_way(Path(job.recipe.output))

    skips = on_rank_zero(clear_the_way, world.host_group)
    saved = restore(engine, job.intent, world)
    # Changes that were allowed after a rollback's checkpoint now take effect from it.
    state, changes = job.first_state(saved, allow_change=bool(skips))
    run = Path(job.recipe.output)
    identity = on_rank_zero(lambda: final_model.identify(run, saved).model_dump(), world.host_group)
    state = state.model_copy(update={"run": RunIdentity.model_validate(identity)})
    # A branch must not depend on a checkpoint that its parent may rotate away.
    unsaved = bool(skips or (saved and (saved.branch or _ends_otherwise(job, saved, state))))
    return saved, rollback.skipping(state, skips) if skips else state, changes, unsaved


def _run(
    job: Job,
    rig: Rig,
    reporter: Reporter,
    state: RunState,
    lock: RunLock | None,
    stop_after: int | None,
    *,
    unsaved: bool,
) -> RunState:
    """Run the loop, and again after each rollback."""
    world, together = rig.stepper.world, rig.stepper.engine.network.split.ranks
    run = Path(job.recipe.output)
    while True:
        position, last_step = state.position, job.last_step(state.position)
        data = batches(job.order(position), position, world.rank // together, world.size // together)
        try:
            with closing(data), collecting_by_hand():
                metrics = reporter.metrics(position, last_step, rig.memory)
                loop = Loop(job, rig, metrics, state, reporter.compare_with_plan)
                if unsaved:
                    loop.save()
                    rig.saver.wait()
                    on_rank_zero(partial(rollback.conclude, run), world.host_group)
                loop.run(data, last_step, stop_after)
            return loop.state
        except Diverged as diverged:
            rig.supervision.begin("start")
            rig.saver.wait()
            on_rank_zero(
                partial(rollback.decide, diverged, run, job.recipe.recovery.max_rollbacks), world.host_group
            )
            saved, state, _, unsaved = _resume(job, rig.stepper.engine, world, lock)
            rig.buffers.restore(saved)


def _announce(recipe: Recipe, job: Job, world: World, saved: Saved | None, changes: list[Difference]) -> None:
    train, parallel = recipe.train, recipe.parallel
    log.info(
        "Training %s parameters on %d x %s: %s stage %s%s, %s, micro-batch %s, activation checkpointing %s.",
        f"{job.intent.shape.parameters:,}",
        world.size,
        world.device.type,
        parallel.engine,
        parallel.zero_stage,
        "".join(
            f", {name} {n}"
            for name, n in (("tensor", parallel.tensor), ("context", parallel.context))
            if n > 1
        )
        + (", weights kept gathered" if parallel.keep_gathered and parallel.zero_stage == 3 else ""),
        train.precision,
        train.micro_batch,
        train.activation_checkpointing,
    )
    if world.device.type == "cpu" and train.precision != "fp32":
        log.info("Most CPUs are many times faster with train.precision: fp32.")
    if saved:
        log.info("%s from %s.", "Branching" if saved.branch else "Resuming", saved.folder)
        log_new_rules(saved.manifest)
    for change in changes:
        log.info("Changed %s%s", change, "" if change.effect > Effect.HARMLESS else " (harmless)")
