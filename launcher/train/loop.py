"""The training loop."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from launcher.checkpoint.agree import all_gather_json
from launcher.checkpoint.manifest import RunState
from launcher.data.loader import Batch, epoch
from launcher.data.run_order import RunOrder
from launcher.monitor.metrics import Metrics
from launcher.monitor.profiles import profiling
from launcher.position import Position
from launcher.train import guard_state, guards
from launcher.train.custom import Progress
from launcher.train.early_stop import EarlyStop
from launcher.train.job import Job
from launcher.train.rig import Rig
from launcher.train.schedule import run_tokens
from launcher.train.step import StepResult, seed_step
from launcher.train.stragglers import Times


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
    job: Job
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
                self.rig.saver.wait()
            is_last_step = self.state.position.step == last_step
            guards.check_health(self.state, recipe.recovery, is_last_step=is_last_step)
            if is_last_step or self._is_due(recipe.eval.every, before):
                self._evaluate(early_stop)
            told_to_stop |= self._call_back(result, lr)
            ending = told_to_stop or self._is_over(stop_step)
            if ending or time_to_save or self._is_due(recipe.checkpoint.every, before) or self._is_kept():
                self.save()
        self.rig.saver.wait()

    def save(self) -> None:
        step, started = self.state.position.step, time.perf_counter()
        self.rig.supervision.begin("save", step)
        self.metrics.sync()
        self.rig.saver.save(self.state, self.rig.stepper.engine.slices, self.rig.buffers.files())
        gc.collect()
        self._saved_at = time.monotonic()
        self.metrics.saved(step, stall_s=time.perf_counter() - started)

    def _step(
        self, batches: Iterator[Batch], rate: Callable[[int], float], order: RunOrder
    ) -> tuple[StepResult, float]:
        recipe, rig, state, started = self.job.recipe, self.rig, self.state, time.perf_counter()
        batch = next(batches)
        data_wait_s = time.perf_counter() - started
        state = guard_state.before_step(state, order, self.job.chance_loss)
        rare = guards.rare_sources(state.health, state.position, batch.position)
        inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
        lr = rate(batch.position.tokens)
        scale = state.loss_scale.scale if state.loss_scale else None
        # Ranks see clocks and signals differently, so they vote, and all act at the same step.
        minutes = recipe.checkpoint.every_minutes
        overdue = bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)
        votes = (rig.supervision.stop_requested, overdue, rig.saver.failed)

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
        return any(all_gather_json(bool(self.job.intent.custom.callbacks), self.rig.stepper.world.host_group))

    def _call_back(self, result: StepResult, lr: float) -> bool:
        if not self._any_rank_calls_back:
            return False
        position = self.state.position
        progress = Progress(
            position.step, position.tokens, result.loss, result.grad_norm, lr, self.state.eval_loss
        )
        answers = [callback(progress) for callback in self.job.intent.custom.callbacks]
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
