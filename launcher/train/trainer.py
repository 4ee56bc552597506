"""Train one start of a run on one rank: set up, loop, save, roll back and export."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import check_replaceable
from launcher.checkpoint.load import Reader, load_latest
from launcher.checkpoint.manifest import RunIdentity, RunState
from launcher.checkpoint.save import Checkpointer
from launcher.checkpoint.store import SavedCheckpoint, final_checkpoint, sweep_leftovers
from launcher.core import heartbeat
from launcher.core.collectives import all_gather_json, on_all_ranks, on_rank_zero
from launcher.core.errors import InputError, SettingError
from launcher.core.files import checksum
from launcher.core.lock import RunLock, lock_run
from launcher.core.logs import log_to_file
from launcher.core.position import Position
from launcher.core.ranks import Ranks
from launcher.core.slices import WEIGHT, Slice
from launcher.data.loader import Batch, RunOrder, batches, epoch
from launcher.data.prepare_limits import UNLIMITED, PrepareLimits
from launcher.data.summary import describe_data
from launcher.engines.base import DTYPES, Engine
from launcher.engines.build import build_engine, build_network
from launcher.engines.fsdp import Frozen
from launcher.evaluate.evaluator import Evaluator
from launcher.model.attention import HeadsSeen, Trial, check_flash3, choose, preferring, prepare_to_prefer
from launcher.model.external.skeleton import OwnWeights
from launcher.model.init import RandomWeights
from launcher.model.loss import Distillation, Objective, kernel_backend, next_token, with_first_token
from launcher.model.spec import ModelSpec
from launcher.monitor.device import PeakMemory, profiling
from launcher.monitor.metrics import Metrics
from launcher.optim.schedule import run_tokens, warn_of_long_warmup
from launcher.parallel.mesh import DistributedContext, Meshes
from launcher.parallel.parallelize import compile_blocks
from launcher.pretrained.source import first_weights
from launcher.recipe.changes import Difference, Effect
from launcher.recipe.load import LoadedRecipe
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Parallel
from launcher.recipe.shape import ModelShape
from launcher.train import final_model, guards, rollback
from launcher.train.buffer_state import BufferState
from launcher.train.callbacks import CompileCache, Stragglers, Times
from launcher.train.device import checked_all_reduce, choose_device, configure_torch, joined
from launcher.train.guards import Diverged, EarlyStop, log_new_rules
from launcher.train.layout import explaining_out_of_memory, log_peak, own_plan, settle_layout
from launcher.train.output import write_recipes
from launcher.train.reporting import Reporter
from launcher.train.spec import Progress, RunData, RunSpec, Supervision, UserParts, open_data, read_spec
from pretrain_kernels.cross_entropy import IGNORE
from pretrain_kernels.distillation import Blend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    skipped: bool
    extra: dict[str, float]
    """The objective's own metrics."""
    votes: tuple[bool, ...]
    """Whether any rank cast each of the votes."""


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    objective: Objective
    world: DistributedContext
    micro_batch: int
    clip: float | None
    attention: str | None = None

    def train(
        self,
        inputs: Tensor,
        targets: Tensor,
        lr: float,
        loss_scale: float = 1.0,
        votes: Sequence[bool] = (),
        spike: float = math.inf,
    ) -> StepResult:
        """`inputs` and `targets` are this rank's part of the batch. Votes ride along with the loss."""
        on_host, inputs, targets = inputs, self.world.put(inputs), self.world.put(targets)
        split = self.engine.network.split
        targets = split.own_positions(targets)
        count = (targets != IGNORE).sum()
        dist.all_reduce(count)
        # Each token weighs the same wherever it is. Engines average over ranks, so undo that.
        # A tensor group's ranks each count its tokens, and are not averaged over: the two cancel out.
        factor = loss_scale * self.world.size
        scale = factor / count.clamp(min=1)

        names = self.objective.extra_names
        totals = self.world.put(torch.tensor([0] * (1 + len(names)) + [*votes], dtype=torch.float64))
        extra = totals[1 : 1 + len(names)]
        with preferring(self.attention):
            for start in range(0, len(inputs), self.micro_batch):
                rows = slice(start, start + self.micro_batch)
                host_tokens, last = on_host[rows].numpy(), rows.stop >= len(inputs)
                head_fn = self.objective.head_fn(inputs[rows], targets[rows], extra, scale, host_tokens)
                weight_of_mean = scale * (targets[rows] != IGNORE).sum()
                totals[0] += self.engine.accumulate(
                    inputs[rows], head_fn, weight_of_mean, host_tokens, last=last
                )
                self.world.report_progress()
        norm = self.engine.update(lr, self.clip, loss_scale, spike)

        dist.all_reduce(totals)
        extra /= count.clamp(min=1)
        # Our only wait for the device. docs/performance.md lists those of DeepSpeed.
        loss, *others, grad_norm = torch.cat([totals, norm.double()[None]]).tolist()
        cast = tuple(ayes > 0 for ayes in others[len(names) :])
        means = dict(zip(names, others, strict=False))
        if "cross_entropy" in means:  # The loss is then a blend, whose exponential would mean nothing.
            means["perplexity"] = math.exp(min(means["cross_entropy"], 700))
        return StepResult(loss / factor, grad_norm, not grad_norm < spike, means, cast)


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout's randomness follows from the position, so a checkpoint needs no generator state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1, np.uint64)[0]))


def restore(engine: Engine, spec: RunSpec, world: DistributedContext) -> SavedCheckpoint | None:
    """Returns the checkpoint whose position the run goes on from, if any."""
    recipe, shape, run = spec.recipe, spec.shape, Path(spec.recipe.output)

    def everything(reader: Reader) -> None:
        reader.require_tensors(shape.tensors())
        engine.fill(reader.fill, reader.manifest.optimizer_steps)

    def weights_only(fill: Callable[[Slice], None]) -> None:
        def weight_or_zero(piece: Slice) -> None:
            if piece.kind == WEIGHT:
                fill(piece)
            else:
                piece.data.zero_()
            heartbeat.advance()

        engine.fill(weight_or_zero, optimizer_steps=0)

    if manifest := load_latest(run, everything, world.host_group):
        return SavedCheckpoint(store.step_folder(run, manifest.position.step), manifest)
    if spec.saved:
        with Reader(spec.saved.folder) as reader:
            everything(reader)
    elif first := first_weights(recipe, spec.commits):
        with first.weights(shape) as fill:
            weights_only(fill)
    elif isinstance(shape, ModelShape):
        weights_only(RandomWeights(shape, recipe.seed, recipe.model.init_std).fill)
    else:
        must_agree = recipe.model.factory is not None and world.size > 1
        weights_only(OwnWeights(shape.construct, recipe.seed, twice=must_agree).fill)
    return spec.saved


@dataclass(frozen=True)
class Rig:
    stepper: Stepper
    evaluator: Evaluator
    checkpointer: Checkpointer
    stragglers: Stragglers
    memory: PeakMemory
    supervision: Supervision
    compiled: CompileCache | None
    buffers: BufferState

    @classmethod
    def of(
        cls,
        spec: RunSpec,
        recipe: Recipe,
        stepper: Stepper,
        lock: RunLock | None,
        memory: PeakMemory,
        supervision: Supervision,
    ) -> "Rig":
        engine, world = stepper.engine, stepper.world
        checkpointer = Checkpointer(
            Path(spec.recipe.output),
            # An early stop exports the best checkpoint, whatever else is kept.
            recipe.checkpoint.model_copy(update={"keep_best": True})
            if recipe.eval.patience
            else recipe.checkpoint,
            spec.shape.tensors(),
            group=world.checkpoint_group,
            replica=engine.replica,
            stream=engine.streams,
            extra_files=spec.files,
            lock=lock,
        )
        checkpointer.reserve(engine.slices)
        evaluator = Evaluator(
            engine.evaluating,
            stepper.objective,
            world,
            stepper.micro_batch,
            spec.tokenizer,
            engine.network.split,
            stepper.attention,
        )
        compiled = CompileCache(recipe, world.device) if recipe.train.compile else None
        if compiled:
            compiled.load()
        stragglers = Stragglers(engine.network.blocks, world)
        buffers = BufferState(engine.network.module, spec.shape, world)
        return cls(stepper, evaluator, checkpointer, stragglers, memory, supervision, compiled, buffers)


def build_stepper(spec: RunSpec, recipe: Recipe, engine: Engine, world: DistributedContext) -> Stepper:
    """`recipe` has no `auto` left, and the engine is filled."""
    if not isinstance(spec.shape, ModelShape):
        for note in spec.shape.notes(spec.shape.outline):
            log.info("%s", note)
    # Until a kernel is chosen, only torch's own run.
    with preferring("flash"):
        with engine.evaluating() as model, (seen := HeadsSeen()):
            engine.network.inspect(
                lambda tokens, head_fn: model(world.put(tokens), head_fn), recipe.train.loss == "fused"
            )
        objective = _objective(spec, recipe, world, engine.network.split)
    assert isinstance(recipe.train.micro_batch, int)
    attention = _attention(spec.shape, recipe, world, seen)
    prepare_to_prefer(attention, world.device)
    return Stepper(
        engine,
        objective,
        world,
        recipe.train.micro_batch,
        recipe.optimizer.clip,
        attention,
    )


def _attention(shape: ModelSpec, recipe: Recipe, world: DistributedContext, seen: HeadsSeen) -> str:
    """Rank 0's choice, so that all ranks round alike."""
    train, masks = recipe.train, recipe.data.mask_documents
    if train.attention not in ("auto", "flash3"):
        return train.attention
    is_ours = isinstance(shape, ModelShape)
    if train.attention == "flash3" and not is_ours:
        raise SettingError(
            "train.attention",
            "train.attention is flash3, which needs the built-in decoder: it would fail on another model's "
            "dropout. Use auto or flash.",
        )
    heads = _own_heads(shape, recipe.parallel) if isinstance(shape, ModelShape) else seen.heads
    if world.device.type != "cuda" or heads is None or (train.attention == "auto" and train.deterministic):
        return "flash"
    size = (int(train.micro_batch), recipe.data.seq_len, *heads)
    trial = Trial(*size, DTYPES[train.precision], world.device, recipe.model.dropout, masks)
    chosen: str = train.attention
    if chosen == "auto":
        # Not `math`, which holds every score.
        names = ["flash", *["flash3"] * is_ours, *["cudnn", "efficient"] * (not masks)]
        chosen = on_rank_zero(lambda: choose(trial, names), world.host_group)
        log.info("The attention kernel is %s.", chosen)
    if chosen == "flash3":
        on_all_ranks(lambda: check_flash3(trial), world.host_group)
    return chosen


def _own_heads(shape: ModelShape, parallel: Parallel) -> tuple[int, int, int]:
    """A rank's query heads and key heads, and their width."""
    together = parallel.tensor * parallel.context
    heads = shape.heads // together
    return heads, math.gcd(max(shape.kv_heads // together, 1), heads), shape.head_dim


def _objective(spec: RunSpec, recipe: Recipe, world: DistributedContext, split: Meshes) -> Objective:
    train, distill, teacher = recipe.train, recipe.distill, spec.teacher
    if distill is None or teacher is None:
        return next_token(train, split)
    model_spec = teacher.origin.model_spec(recipe.trust_code)
    precision = distill.teacher_precision(train.precision)
    is_sharded = distill.shards_teacher(model_spec.parameters, train.precision)
    shards = (recipe.parallel.shard_size or world.size) if is_sharded else 1
    log.info(
        "The teacher has %s parameters, in %s%s.",
        f"{model_spec.parameters:,}",
        precision,
        f", sharded over {shards} ranks" if shards > 1 else "",
    )
    network = build_network(model_spec, recipe, world.device, 0.0, precision)
    if train.compile:
        compile_blocks(network.blocks, whole=network.is_ours)
    with teacher.origin.weights(model_spec) as fill:
        frozen = Frozen(network, fill, DTYPES[precision], world.device, shards)
    blend = Blend(distill.alpha, distill.temperature, teacher.shared_vocab)
    prompted = with_first_token(frozen, teacher.origin.bos_id() if distill.bos else None)
    return Distillation(prompted, blend, train.loss == "fused", kernel_backend(train))


@contextmanager
def collecting_by_hand() -> Iterator[None]:
    """Left to itself, each rank would collect garbage at another step, and all would wait at every one.

    The loop collects young objects after each step, and the rest at each save.
    """
    was_enabled = gc.isenabled()
    gc.freeze()  # What exists by now lives as long as the run, so need never be walked again.
    gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()  # Or Triton's bindings would list pages of leaks when the process ends.
        if was_enabled:
            gc.enable()


@dataclass
class Loop:
    job: RunData
    rig: Rig
    metrics: Metrics
    state: RunState
    compare_with_plan: Callable[[Times], None]
    _saved_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        decay_start = self.job.decay_start(self.state.position)
        self.state = self.state.model_copy(update={"decay_start_tokens": decay_start})

    def run(self, batches: Iterator[Batch], last_step: int, stop_after: int | None) -> None:
        """Train up to `last_step`, or until told to stop. Either way the last step is saved."""
        recipe, first = self.job.recipe, self.state.position
        rate, order = self.job.rate(first, last_step), self.job.order(first)
        early_stop = self.job.early_stop(first)
        stop_step = min(last_step, stop_after or last_step)
        if first.step == last_step and not self.state.has_stopped_early(recipe.eval.patience):
            # A run that was shortened to this step, or that an earlier release finished.
            guards.check_health(self.state, recipe.recovery, is_last_step=True)
        ending = self._is_over(stop_step)
        while not ending:
            before = self.state.position
            self.rig.supervision.begin("compile" if before is first else "step", before.step + 1)
            result, lr = self._step(batches, rate, order)
            told_to_stop, time_to_save, saving_failed = result.votes

            if before.step == 0:  # Later, a refusal would strand what has been trained.
                self.rig.buffers.refuse_changes()
            if before is first:
                self._keep_what_was_compiled()
            if saving_failed:
                self.rig.checkpointer.wait()
            is_last_step = self.state.position.step == last_step
            guards.check_health(self.state, recipe.recovery, is_last_step=is_last_step)
            if is_last_step or self._is_due(recipe.eval.every, before):
                self._evaluate(early_stop)
            told_to_stop |= self._call_back(result, lr)
            ending = told_to_stop or self._is_over(stop_step)
            if ending or time_to_save or self._is_due(recipe.checkpoint.every, before) or self._is_kept():
                self.save()
        self.rig.checkpointer.wait()

    def save(self) -> None:
        step, started = self.state.position.step, time.perf_counter()
        self.rig.supervision.begin("save", step)
        self.metrics.sync()
        self.rig.checkpointer.save(self.state, self.rig.stepper.engine.slices, self.rig.buffers.files())
        gc.collect()
        self._saved_at = time.monotonic()
        self.metrics.saved(step, stall_s=time.perf_counter() - started)

    def _step(
        self, batches: Iterator[Batch], rate: Callable[[int], float], order: RunOrder
    ) -> tuple[StepResult, float]:
        recipe, rig, state, started = self.job.recipe, self.rig, self.state, time.perf_counter()
        batch = next(batches)
        data_wait_s = time.perf_counter() - started
        state = guards.before_step(state, order, self.job.chance_loss)
        rare = guards.rare_sources(state.health, state.position, batch.position)
        inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
        lr = rate(batch.position.tokens)
        scale = state.loss_scale.scale if state.loss_scale else None
        # Ranks see clocks and signals differently, so they vote, and all act at the same step.
        minutes = recipe.checkpoint.every_minutes
        overdue = bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)
        votes = (rig.supervision.stop_requested, overdue, rig.checkpointer.failed)

        seed_step(recipe.seed, batch.position.step, rig.stepper.world.rank)
        with rig.memory.watching(), rig.stragglers.timing(), self._profiling(batch.position.step):
            spike = guards.spike_norm(state.health, recipe, rare)
            result = rig.stepper.train(inputs, targets, lr, scale or 1.0, votes, spike)

        gc.collect(1)
        step_s = time.perf_counter() - started
        if times := rig.stragglers.after_step(data_wait_s=data_wait_s, step_s=step_s):
            self.compare_with_plan(times)
        self.metrics.step(
            batch.position,
            batch_tokens=batch.position.tokens - state.position.tokens,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=lr,
            step_s=step_s,
            data_wait_s=data_wait_s,
            epoch=epoch(self.job.corpus, batch.position),
            loss_scale=scale,
            skipped=result.skipped,
            extra=result.extra,
        )
        state = state.model_copy(update={"position": batch.position, "eval_loss": None})
        self.state = guards.after_step(
            state,
            recipe.recovery,
            loss=result.loss,
            norm=result.grad_norm,
            skipped=result.skipped,
            rare=rare,
            chance_loss=self.job.chance_loss,
        )
        return result, lr

    def _evaluate(self, early_stop: EarlyStop) -> None:
        recipe, step, started = self.job.recipe, self.state.position.step, time.perf_counter()
        self.rig.supervision.begin("evaluate", step)
        held_out = self.job.corpus.validation(recipe.eval.tokens)
        if samples := self.rig.evaluator.samples(recipe.eval, held_out, recipe.data.seq_len):
            self.metrics.samples(step, samples)
        if held_out:
            scores = self.rig.evaluator.scores(held_out)
            self.metrics.evaluation(step, scores, eval_s=time.perf_counter() - started)
            # Held-out rows that are all prompt have no loss.
            loss = scores["eval_loss"] if math.isfinite(scores["eval_loss"]) else None
            self.state = early_stop.after_evaluation(self.state, loss)

    def _keep_what_was_compiled(self) -> None:
        gc.collect()
        gc.freeze()
        world = self.rig.stepper.world
        if self.rig.compiled and world.rank == (world.device.index or 0):  # The first node's ranks.
            self.rig.compiled.save()

    def _profiling(self, step: int) -> AbstractContextManager[None]:
        recipe, world = self.job.recipe, self.rig.stepper.world
        if step in recipe.log.profile_steps and world.rank in recipe.log.profile_ranks:
            return profiling(Path(recipe.output), step, world.rank, world.device)
        return nullcontext()

    @cached_property
    def _any_rank_calls_back(self) -> bool:
        return any(all_gather_json(bool(self.job.spec.custom.callbacks), self.rig.stepper.world.host_group))

    def _call_back(self, result: StepResult, lr: float) -> bool:
        if not self._any_rank_calls_back:
            return False
        position = self.state.position
        progress = Progress(
            position.step, position.tokens, result.loss, result.grad_norm, lr, self.state.eval_loss
        )
        answers = [callback(progress) for callback in self.job.spec.custom.callbacks]
        # NumPy's and torch's truths count, but not whatever else a logging call may return.
        answers = [getattr(answer, "item", lambda answer=answer: answer)() is True for answer in answers]
        return any(all_gather_json(any(answers), self.rig.stepper.world.host_group))

    def _is_over(self, stop_step: int) -> bool:
        state = self.state
        return state.position.step >= stop_step or state.has_stopped_early(self.job.recipe.eval.patience)

    def _is_due(self, every: int | str | None, before: Position) -> bool:
        now, corpus = self.state.position, self.job.corpus
        if isinstance(every, int):
            return now.step % every == 0
        return every == "epoch" and int(epoch(corpus, now)) > int(epoch(corpus, before))

    def _is_kept(self) -> bool:
        """Whether this step is to be kept, though no save may be due at it."""
        recipe, best, step = self.job.recipe, self.state.best, self.state.position.step
        if best and best.step == step and (recipe.checkpoint.keep_best or recipe.eval.patience):
            return True
        position, decay_start = self.state.position, self.state.decay_start_tokens
        if decay_start and position.tokens <= decay_start < run_tokens(recipe, position, step + 1):
            return True
        return bool(recipe.checkpoint.keep_every and step % recipe.checkpoint.keep_every == 0)


@dataclass(frozen=True)
class TrainResult:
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
    custom: UserParts | None = None,
) -> TrainResult:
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
            return TrainResult(step, finished=True)
        spec = read_spec(loaded.recipe, allow_change=allow_change, custom=custom, keep_commits=True)
        job, saved = open_data(spec, _limits(loaded, device)), spec.saved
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
                return TrainResult(saved.manifest.position.step, finished=True)
            recipe = settle_layout(job.recipe, world, must_fit=not force, model=spec.shape)
            check_replaceable(run / final_model.FINAL, spec.files)
            on_rank_zero(partial(final_model.keep_earlier_records, run), world.host_group)
            reporter.begin(job, world, own_plan(recipe, job.spec.shape, world), all_reduce)
            with explaining_out_of_memory(job.recipe, recipe, job.spec.shape, world):
                ending = _train(loaded, job, recipe, world, lock, supervision, reporter, stop_after)
        # After the ranks have parted: none of them sits in a collective while a large model is written.
        if ending.final and ranks.rank == 0:
            supervision.begin("export", ending.step)
            final_model.write_final(run, ending.final, force=force)
    return ending


def _limits(loaded: LoadedRecipe, device: torch.device) -> PrepareLimits:
    if device.type != "cuda":
        return UNLIMITED
    return PrepareLimits(loaded.recipe.data.prepare_limit_bytes, f"pretrain prepare {loaded.arguments()}")


def _check_same_job(job: RunData, world: DistributedContext) -> None:
    """Nodes read their own copies of recipe, tokenizer and data, and any difference would go unnoticed."""
    own = {
        "recipe": checksum(job.recipe.model_dump_json(exclude={"data": {"cache"}}).encode()),
        "commits of hub repositories": job.spec.commits.known,
        "tokenizer": job.spec.tokenizer_id,
        "data": job.corpus.fingerprints,
        "validation data": job.scored_on,
        "model code, teacher, optimizer or schedule": job.spec.fingerprints,
    }
    first, *others = all_gather_json(own, world.host_group)
    for rank, theirs in enumerate(others, start=1):
        for what in own:
            if theirs[what] != first[what]:
                raise InputError(
                    f"Rank {rank} does not have the same {what} as rank 0. Give every node the same files."
                )


def _nothing_left(job: RunData, saved: SavedCheckpoint, world: DistributedContext) -> bool:
    """Whether the run is finished and exported, so that the model need not even be built."""
    run, state = Path(job.recipe.output), job.first_state(saved)[0]
    if not job.is_finished(state) or saved.branch or _ends_otherwise(job, saved, state):
        return False
    return bool(on_rank_zero(lambda: final_model.is_complete(run, _final(job, state)), world.host_group))


def _ends_otherwise(job: RunData, saved: SavedCheckpoint, state: RunState) -> bool:
    """Whether a new `eval` section changes which step is final. Other commands go by the saved one."""
    stopped_early = saved.manifest.has_stopped_early(saved.recipe.eval.patience)
    return job.is_finished(state) and state.has_stopped_early(job.recipe.eval.patience) != stopped_early


def _final(job: RunData, state: RunState) -> Path:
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
    job: RunData,
    recipe: Recipe,
    world: DistributedContext,
    lock: RunLock | None,
    supervision: Supervision,
    reporter: Reporter,
    stop_after: int | None,
) -> TrainResult:
    """`recipe` is the job's, with no `auto` left."""
    run, shape = Path(recipe.output), job.spec.shape
    memory = PeakMemory(world.device, track_on_cpu=recipe.log.track_memory)
    with memory.watching():
        engine = build_engine(recipe, shape, world.device, job.spec.custom.optimizer)
        saved, state, changes, unsaved = _resume(job, engine, world, lock)
        stepper = build_stepper(job.spec, recipe, engine, world)
    first_step, last_step = state.position.step + 1, job.last_step(state.position)
    _announce(recipe, job, world, saved, changes)
    if job.spec.custom.schedule is None:
        warn_of_long_warmup(job.recipe, state.position, last_step)
    if world.rank == 0:
        log.info(
            "%s", describe_data(job.order(state.position), state.position, last_step, recipe.data.eos_id)
        )
        sweep_leftovers(run)
        write_recipes(loaded, job.recipe, job.spec.saved)

    rig = Rig.of(job.spec, recipe, stepper, lock, memory, supervision)
    rig.buffers.restore(saved)
    state = _run(job, rig, reporter, state, lock, stop_after, unsaved=unsaved)
    engine.close()

    step, finished = state.position.step, job.is_finished(state)
    readings = all_gather_json(memory.readings() if step >= first_step else {}, world.host_group)
    worst = {name: max(each.get(name, 0) for each in readings) for name in readings[0]}
    reporter.end(state, finished=finished, memory=worst)
    if world.rank == 0:
        log_peak(own_plan(recipe, shape, world), worst)
    return TrainResult(step, finished, _final(job, state) if finished else None)


def _resume(
    job: RunData, engine: Engine, world: DistributedContext, lock: RunLock | None
) -> tuple[SavedCheckpoint | None, RunState, list[Difference], bool]:
    """Fill the engine. Returns from where, the state, how the recipe differs, and whether to save at once."""

    def clear_the_way() -> list[object]:
        if lock:
            lock.check()
        return rollback.clear_the_way(Path(job.recipe.output))

    skips = on_rank_zero(clear_the_way, world.host_group)
    saved = restore(engine, job.spec, world)
    # Changes that were allowed after a rollback's checkpoint now take effect from it.
    state, changes = job.first_state(saved, allow_change=bool(skips))
    run = Path(job.recipe.output)
    identity = on_rank_zero(lambda: final_model.identify(run, saved).model_dump(), world.host_group)
    state = state.model_copy(update={"run": RunIdentity.model_validate(identity)})
    # A branch must not depend on a checkpoint that its parent may rotate away.
    unsaved = bool(skips or (saved and (saved.branch or _ends_otherwise(job, saved, state))))
    return saved, rollback.skipping(state, skips) if skips else state, changes, unsaved


def _run(
    job: RunData,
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
                    rig.checkpointer.wait()
                    on_rank_zero(partial(rollback.conclude, run), world.host_group)
                loop.run(data, last_step, stop_after)
            return loop.state
        except Diverged as diverged:
            rig.supervision.begin("start")
            rig.checkpointer.wait()
            on_rank_zero(
                partial(rollback.decide, diverged, run, job.recipe.recovery.max_rollbacks), world.host_group
            )
            saved, state, _, unsaved = _resume(job, rig.stepper.engine, world, lock)
            rig.buffers.restore(saved)


def _announce(
    recipe: Recipe,
    job: RunData,
    world: DistributedContext,
    saved: SavedCheckpoint | None,
    changes: list[Difference],
) -> None:
    train, parallel = recipe.train, recipe.parallel
    log.info(
        "Training %s parameters on %d x %s: %s stage %s%s, %s, micro-batch %s, activation checkpointing %s.",
        f"{job.spec.shape.parameters:,}",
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
