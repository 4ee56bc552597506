"""Train on one rank, from launch or resume until exit: set up, loop, roll back, save and export."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.checkpoint.export_folder import FINAL
from launcher.checkpoint.manifest import RunIdentity, RunState
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.checkpoint.store import sweep_leftovers
from launcher.core.collectives import all_gather_json, on_rank_zero
from launcher.core.commits import unpinning_if_refused
from launcher.core.logs import log_to_file
from launcher.core.position import Position
from launcher.core.ranks import Ranks
from launcher.data.loader import Batch, RunOrder, batches, epoch
from launcher.engines.build import build_engine
from launcher.evaluate.evaluator import Evaluator
from launcher.evaluate.suite import Suite
from launcher.model.attention import preferring
from launcher.monitor.device import PeakMemory
from launcher.monitor.metrics import Metrics
from launcher.optim.schedule import run_tokens
from launcher.parallel.mesh import DistributedContext
from launcher.recipe.changes import Difference
from launcher.recipe.layout import Layout
from launcher.recipe.load import LoadedRecipe
from launcher.train import guards, output, rollback, setup
from launcher.train.balance import Balance, LoadWatch, load_by_block
from launcher.train.buffer_state import BufferState
from launcher.train.callbacks import StepResult, build_callbacks
from launcher.train.device import checked_all_reduce, choose_device, configure_torch, joined
from launcher.train.diagnostics import NO_DIAGNOSTICS, Diagnostics, Norms, SourceLosses
from launcher.train.reporting import Reporter
from launcher.train.run_data import RunData, open_data
from launcher.train.spec import Supervision, read_spec
from launcher.train.storage import Storage, open_storage
from launcher.train.user_callbacks import UserCallback, UserCallbacks, blaming_callbacks, load_callbacks
from launcher.train.user_parts import UserParts
from launcher.train.waiting import POLL_S, BatchWait, StoppedWaiting
from pretrain_kernels.cross_entropy import IGNORE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    step: int
    finished: bool
    final: Path | None = None
    """The checkpoint that is yet to be exported."""


class Votes(NamedTuple):
    """Ranks see clocks, signals and failures at different times, so they vote, and all act at one step."""

    stop: bool
    save: bool
    save_failed: bool


def train(
    loaded: LoadedRecipe,
    ranks: Ranks,
    supervision: Supervision,
    *,
    stop_after: int | None,
    allow_change: bool,
    force: bool = False,
    join_before: float | None = None,
    user: UserParts | None = None,
) -> TrainResult:
    """Train the recipe, resuming the run in its output folder if there is one. Every rank calls this."""
    recipe, run = loaded.recipe, Path(loaded.recipe.output)
    device = choose_device(recipe.train, ranks)
    configure_torch(device, ranks, deterministic=recipe.train.deterministic)
    resolve = partial(read_spec, recipe, allow_change=allow_change, user=user)
    check_final = partial(output.check_final, recipe, force=force, user=user)
    with (
        open_storage(recipe, ranks, device, supervision) as storage,
        ExitStack() as until_exported,
        unpinning_if_refused(recipe.output),
    ):
        # There is no process group yet, so no collective can time out while the data is tokenised.
        supervision.begin("prepare")
        if step := storage.restore(resolve, check_final, force=force):
            log.info("The last checkpoint is gone. To train again, move %s away.", run / FINAL)
            return TrainResult(step, finished=True)
        join_before = None if storage.is_rolling_back else join_before
        spec = resolve(keep_commits=True, join_before=join_before, find=storage.find_saved)
        callbacks = load_callbacks(recipe.train.callbacks, spec.user.callbacks)
        limits = setup.prepare_limits(loaded, device)
        suite, data = spec.open_suite(limits), open_data(spec, limits)
        if not force:
            data.refuse_endless_repeats()
        recipe, model = data.recipe, data.spec.model

        supervision.begin("start")
        connecting = partial(supervision.begin, "connect")
        with joined(device, ranks, recipe.recovery.hang_timeout_s, connecting) as world:
            all_reduce = checked_all_reduce(device) if world.size > 1 else None
            supervision.begin("start")
            setup.check_ranks_agree(data, suite, world)
            log_to_file(run, world.rank)
            if spec.saved and setup.is_finished_and_exported(data, spec.saved, world):
                storage.start_uploads()
                storage.finish_uploads(step := spec.saved.manifest.position.step, finished=True)
                return TrainResult(step, finished=True)
            layout = setup.choose_layout(recipe, model, world, must_fit=not force)
            plan = setup.plan_of(recipe, layout, model, world)
            setup.claim_final(run, spec, world)
            reporter = until_exported.enter_context(Reporter(data, world, ranks, supervision))
            reporter.begin(plan, all_reduce)
            with setup.explaining_out_of_memory(recipe, layout, model, world), blaming_callbacks(callbacks):
                trainer = Trainer(data, suite, layout, world, storage, supervision, reporter, callbacks)
                if world.rank == 0:
                    sweep_leftovers(run)
                    output.write_recipes(loaded, recipe, spec.saved)
                result = trainer.train(stop_after)

        # The process group is gone, so no rank waits in a collective while a large model is written.
        if result.final and ranks.rank == 0:
            supervision.begin("export", result.step)
            output.write_final(run, result.final, force=force)
    return result


class Trainer:
    """The training loop and all its state. Every rank has one, and calls its methods at the same steps."""

    state: RunState
    """Everything that a checkpoint holds besides tensors."""
    # These follow from the state's position, so `_begin_loop` sets them again after a rollback.
    last_step: int
    order: RunOrder
    lr_at: Callable[[int], float]
    early_stop: guards.EarlyStop
    metrics: Metrics

    def __init__(
        self,
        data: RunData,
        suite: Suite,
        layout: Layout,
        world: DistributedContext,
        storage: Storage,
        supervision: Supervision,
        reporter: Reporter,
        user_callbacks: Sequence[UserCallback],
    ) -> None:
        spec, recipe = data.spec, data.recipe
        self.data, self.recipe, self.suite, self.layout, self.world = data, recipe, suite, layout, world
        self.storage, self.supervision, self.reporter = storage, supervision, reporter
        self.run = Path(recipe.output)
        self.memory = PeakMemory(world.device, track_on_cpu=recipe.log.track_memory)
        with self.memory.watching():
            self.engine = build_engine(recipe, layout, spec.model, world.device, spec.user.optimizer)
            saved, changes = self._load()
            self.objective, self.attention = setup.build_objective(spec, layout, self.engine, world)
        setup.log_start(data, layout, world, self.state, saved, changes)

        self.checkpointer = setup.build_checkpointer(data, self.engine, world, storage.lock, storage.uploader)
        self.evaluator = Evaluator(
            self.engine.evaluating,
            self.objective,
            world,
            layout.micro_batch,
            spec.tokenizer,
            self.engine.meshes,
            self.attention,
        )
        model = self.engine.model
        self.user_callbacks = UserCallbacks(
            user_callbacks, recipe, self.engine, world, lambda: self.metrics, self.checkpointer.wait
        )
        self.callbacks = build_callbacks(spec, layout, model, world, reporter.compare_with_plan)
        self.callbacks.append(self.user_callbacks)
        self.moe = spec.model.shape.moe if spec.model.shape else None
        if self.moe and world.rank == 0:
            self.callbacks.append(LoadWatch(self.run, self.moe))
        self.buffers = BufferState(model.module, spec.model, world)
        self.buffers.restore(saved)
        self._wait = BatchWait(
            world,
            lambda: supervision.stop_requested and self.state.position.step > 0,  # Step 0 cannot be saved.
            recipe.recovery.hang_timeout_s,
            together=data.corpus.is_in_bucket,
        )

    def train(self, stop_after: int | None = None) -> TrainResult:
        """Train to the run's end, or until told to stop. Either way the last step is saved."""
        first_step = self.state.position.step + 1
        self._begin_loop()
        self.storage.start_uploads()
        with ExitStack() as stack:
            for callback in self.callbacks:
                callback.on_train_start(self.state)
                stack.callback(callback.close)
            while True:
                try:
                    self._loop(stop_after)
                    break
                except guards.Diverged as diverged:
                    self._roll_back(diverged)
            for callback in self.callbacks:
                callback.on_train_end(self.state)
        self.engine.close()
        return self._conclude(has_stepped=self.state.position.step >= first_step)

    def _loop(self, stop_after: int | None) -> None:
        """Take a step, check it, and do whatever is due after it, until the run ends or is stopped."""
        self._save_and_check_start()
        first, dims = self.state.position, self.layout.dims
        is_ending, saved_step = self._is_over(stop_after), first.step
        loader = batches(self.order, first, dims.batch_rank(self.world.rank), dims.batch_ranks, POLL_S)
        with closing(loader):
            while not is_ending:
                before = self.state.position
                self.supervision.begin("compile" if before is first else "step", before.step + 1)
                try:
                    result = self.train_step(loader)
                    votes = Votes(*result.votes)
                    self._check_step(votes)
                    if self._is_last_step() or self._is_due(self.recipe.eval.every, before):
                        result = self.evaluate(result)
                    stops = [callback.on_step_end(self.state, result) for callback in self.callbacks]
                except StoppedWaiting:
                    if before.step > saved_step:
                        self.save()
                    break
                finally:
                    self.metrics.flush()
                is_ending = votes.stop or any(stops) or self._is_over(stop_after)
                if is_ending or votes.save or self._is_checkpoint_due(before):
                    self.save()
                    saved_step = self.state.position.step
        self.checkpointer.wait()

    def train_step(self, loader: Iterator[Batch | None]) -> StepResult:
        """Train on the next batch, log the step, and advance the state."""
        recipe, started = self.recipe, time.perf_counter()
        batch, data_wait_s = self._wait.take(loader)
        state = guards.before_step(self.state, self.order, self.data.chance_loss)
        rare = guards.rare_sources(state.health, state.position, batch.position)
        skip_above = guards.spike_norm(state.health, recipe, rare)
        lr = self.lr_at(batch.position.tokens)
        loss_scale = state.loss_scale.scale if state.loss_scale else 1.0
        votes = Votes(self.supervision.stop_requested, self._is_save_overdue(), self.checkpointer.failed)

        seed_step(recipe.seed, batch.position.step, self.world.rank)
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(callback.around_step(batch.position.step))
            inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
            with self.memory.watching():
                diagnostics = self._diagnostics(batch, loss_scale)
                result = self.update(inputs, targets, lr, loss_scale, votes, skip_above, diagnostics)
        result = replace(result, step_s=time.perf_counter() - started, data_wait_s=data_wait_s, inputs=inputs)

        self._log_step(batch.position, result)
        self.state = guards.after_step(
            state.model_copy(update={"position": batch.position, "lr": lr, "eval_loss": None}),
            recipe.recovery,
            loss=result.loss,
            norm=result.grad_norm,
            skipped=result.skipped,
            rare=rare,
            chance_loss=self.data.chance_loss,
        )
        return result

    def update(
        self,
        inputs: Tensor,
        targets: Tensor,
        lr: float,
        loss_scale: float = 1.0,
        votes: Sequence[bool] = (),
        skip_above: float = math.inf,
        diagnostics: Diagnostics = NO_DIAGNOSTICS,
    ) -> StepResult:
        """Run forward, backward and the optimizer's step on this rank's part of a batch."""
        world, engine, micro_batch = self.world, self.engine, self.layout.micro_batch
        host_inputs, inputs = inputs, world.put(inputs)
        targets = engine.meshes.own_targets(world.put(targets))
        count = (targets != IGNORE).sum()
        dist.all_reduce(count)
        # The loss is divided by the batch's token count. Engines average gradients over ranks, so undo that.
        # `count` and `stage_size` both include the tensor-parallel degree, so it cancels.
        factor = loss_scale * self.layout.dims.stage_size
        scale = factor / count.clamp(min=1)

        # The loss, the objective's other metrics, the votes and the diagnostics share one all-reduce.
        names = self.objective.extra_names
        flags = [1.0 if vote else 0.0 for vote in votes]
        totals = world.put(torch.tensor([0.0] * (1 + len(names)) + flags, dtype=torch.float64))
        extra = totals[1 : 1 + len(names)]
        balance = Balance(engine.model.module, self.layout.dims, len(inputs))
        balance_weight = balance.sequence_weight(loss_scale, world.device)
        with preferring(self.attention):
            for start in range(0, len(inputs), micro_batch):
                rows = slice(start, start + micro_batch)
                host_tokens, is_last = host_inputs[rows].numpy(), rows.stop >= len(inputs)
                token_losses = diagnostics.token_losses(rows)
                head_fn = self.objective.head_fn(
                    inputs[rows], targets[rows], extra, scale, host_tokens, token_losses
                )
                aux_loss_scale = balance_weight
                if aux_loss_scale is None:  # An external model's is a mean over the micro-batch.
                    aux_loss_scale = scale * (targets[rows] != IGNORE).sum()
                totals[0] += engine.forward_backward(
                    inputs[rows], diagnostics.watching(head_fn), aux_loss_scale, host_tokens, last=is_last
                )
                world.report_progress()
        norm = engine.optimizer_step(
            lr, self.recipe.optimizer.clip, loss_scale, skip_above, diagnostics.observer
        )

        if measures := diagnostics.sums(targets):
            totals = torch.cat([totals, *measures])
        dist.all_reduce(totals)
        totals[1 : 1 + len(names)] /= count.clamp(min=1)
        tallies = balance.finish_step(is_taken=norm < skip_above)
        # The step's only host sync, but for DeepSpeed's and the experts': see docs/reference/layouts.md.
        on_host = iter(torch.cat([totals, norm.double()[None], tallies]).tolist())
        sizes = (1, len(names), len(votes), sum(map(len, measures)), 1, len(tallies))
        (loss,), means, voted, measured, (grad_norm,), tallied = (list(islice(on_host, n)) for n in sizes)
        balance_metrics, loads = balance.results(tallied)
        metrics = dict(zip(names, means, strict=True)) | balance_metrics
        if "cross_entropy" in metrics:  # The loss is then a blend, whose exponential would mean nothing.
            metrics["perplexity"] = math.exp(min(metrics["cross_entropy"], 700))
        metrics |= diagnostics.metrics(measured)
        any_voted = tuple(total > 0 for total in voted)
        return StepResult(loss / factor, grad_norm, lr, not grad_norm < skip_above, metrics, any_voted, loads)

    def evaluate(self, result: StepResult) -> StepResult:
        """Write samples, and score the validation data, sets and tasks. Add the scores to a step's result."""
        step, seq_len, started = self.state.position.step, self.recipe.data.seq_len, time.perf_counter()
        self.supervision.begin("evaluate", step)
        held_out = self.data.held_out()
        if samples := self.evaluator.samples(self.recipe.eval, held_out, seq_len):
            self.metrics.samples(step, samples)
        scores = self.evaluator.scores(held_out) if held_out else {}
        scores |= self.evaluator.suite_scores(self.suite, seq_len)
        if not scores:
            return result
        self.metrics.evaluation(step, scores, eval_s=time.perf_counter() - started)
        if held_out:
            # Held-out rows that are all prompt have no loss.
            loss = scores["eval_loss"] if math.isfinite(scores["eval_loss"]) else None
            self.state = self.early_stop.after_evaluation(self.state, loss)
        result = replace(result, scores=scores)
        for callback in self.callbacks:
            callback.on_evaluate(self.state, result)
        return result

    def save(self) -> None:
        """Copy the state to the host, and start a thread that writes it."""
        step, started = self.state.position.step, time.perf_counter()
        self.supervision.begin("save", step)
        self.metrics.sync()
        self.checkpointer.save(self.state, self.engine.slices, self.buffers.files())
        for callback in self.callbacks:
            callback.on_save(self.state)
        self._saved_at = time.monotonic()
        self.metrics.saved(step, stall_s=time.perf_counter() - started)

    def _load(self) -> tuple[SavedCheckpoint | None, list[Difference]]:
        """Fill the engine and set the state. Return the checkpoint, and how the recipe differs from it."""

        def finish_rollback() -> list[object]:
            if self.storage.lock:
                self.storage.lock.check()
            return rollback.set_aside_diverged(self.run)

        group = self.world.host_group
        skips = on_rank_zero(finish_rollback, group)
        saved = setup.fill_engine(self.engine, self.data.spec, self.world, self.storage.uploader)
        # Changes that were allowed after a rollback's checkpoint now take effect from it.
        state, changes = self.data.first_state(saved, allow_change=bool(skips))
        identity = on_rank_zero(lambda: output.identify(self.run, saved).model_dump(), group)
        state = state.model_copy(update={"run": RunIdentity.model_validate(identity)})
        self._is_unsaved = bool(skips or (saved and self.data.must_save_first(saved, state, changes)))
        self.state = rollback.with_skips(state, skips) if skips else state
        return saved, changes

    def _begin_loop(self) -> None:
        position = self.state.position
        self.last_step, self.order = self.data.last_step(position), self.data.order(position)
        self.lr_at, self.early_stop = self.data.rate(position), self.data.early_stop(position)
        self.state = self.state.model_copy(update={"decay_start_tokens": self.data.decay_start(position)})
        self.metrics = self.reporter.metrics(position, self.last_step, self.memory)
        self.metrics.holds_records = bool(self.user_callbacks.used_hooks)
        self._saved_at = time.monotonic()

    def _save_and_check_start(self) -> None:
        """Save a state that no checkpoint of this run has, and check one that has no step left to take."""
        if self._is_unsaved:
            self.save()
            self.checkpointer.wait()
            on_rank_zero(partial(rollback.conclude, self.run), self.world.host_group)
        if self._is_last_step() and not self.state.has_stopped_early(self.recipe.eval.patience):
            # A run that was shortened to this step, or that an earlier release finished.
            guards.check_health(self.state, self.recipe.recovery, is_last_step=True)

    def _check_step(self, votes: Votes) -> None:
        if self.state.position.step == 1:  # To refuse the model any later would waste training.
            self.buffers.refuse_changes()
        if votes.save_failed:
            self.checkpointer.raise_failure(self.world.host_group)
        guards.check_health(self.state, self.recipe.recovery, is_last_step=self._is_last_step())

    def _log_step(self, position: Position, result: StepResult) -> None:
        """Log the step that leads from the current state to `position`."""
        if self.moe and position.step % self.recipe.log.every == 0:
            result.extra.update(load_by_block(self.moe, result.expert_loads))
        self.metrics.step(
            position,
            batch_tokens=position.tokens - self.state.position.tokens,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=result.lr,
            step_s=result.step_s,
            data_wait_s=result.data_wait_s,
            epoch=epoch(self.data.corpus, position),
            loss_scale=self.state.loss_scale.scale if self.state.loss_scale else None,
            skipped=result.skipped,
            extra=result.extra,
        )

    def _roll_back(self, diverged: guards.Diverged) -> None:
        self.supervision.begin("start")
        self.checkpointer.wait()
        decide = partial(rollback.decide, diverged, self.run, self.recipe.recovery.max_rollbacks)
        with self.storage.pausing_uploads():
            on_rank_zero(decide, self.world.host_group)
            saved, _ = self._load()
        self.buffers.restore(saved)
        self._begin_loop()

    def _diagnostics(self, batch: Batch, loss_scale: float) -> Diagnostics:
        names, every = list(self.data.corpus.groups), self.recipe.log.norms_every
        is_due = every and batch.position.step % every == 0
        return Diagnostics(
            SourceLosses(names, batch, self.layout.dims, self.world) if len(names) > 1 else None,
            Norms(self.engine, self.world, loss_scale) if is_due else None,
        )

    def _conclude(self, *, has_stepped: bool) -> TrainResult:
        finished = self.data.is_finished(self.state)
        self.storage.finish_uploads(self.state.position.step, finished=finished)
        if self.storage.uploader:
            self.checkpointer.rotate()  # Rotation has spared what was being uploaded.
        readings = all_gather_json(self.memory.readings() if has_stepped else {}, self.world.host_group)
        worst = {name: max(each.get(name, 0) for each in readings) for name in readings[0]}
        self.reporter.end(self.state, finished=finished, memory=worst)
        final = setup.final_checkpoint_of(self.data, self.state) if finished else None
        return TrainResult(self.state.position.step, finished, final)

    def _is_last_step(self) -> bool:
        return self.state.position.step == self.last_step

    def _is_over(self, stop_after: int | None) -> bool:
        has_stopped_early = self.state.has_stopped_early(self.recipe.eval.patience)
        return has_stopped_early or self.state.position.step >= min(self.last_step, stop_after or math.inf)

    def _is_due(self, every: int | str | None, before: Position) -> bool:
        now, corpus = self.state.position, self.data.corpus
        if isinstance(every, int):
            return now.step % every == 0
        return every == "epoch" and int(epoch(corpus, now)) > int(epoch(corpus, before))

    def _is_save_overdue(self) -> bool:
        minutes = self.recipe.checkpoint.every_minutes
        return bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)

    def _is_checkpoint_due(self, before: Position) -> bool:
        """Besides `checkpoint.every`, save what rotation keeps: the best, and the last before the decay."""
        recipe, best, position = self.recipe, self.state.best, self.state.position
        if best and best.step == position.step and (recipe.checkpoint.keep_best or recipe.eval.patience):
            return True
        decay_start = self.state.decay_start_tokens
        if decay_start and position.tokens <= decay_start < run_tokens(recipe, position, position.step + 1):
            return True
        return self._is_due(recipe.checkpoint.every, before) or self._is_due(
            recipe.checkpoint.keep_every, before
        )


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout's randomness follows from the position, so a checkpoint needs no generator state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1, np.uint64)[0]))
