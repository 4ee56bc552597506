"""Callbacks of the training loop: profiling, timing the ranks, garbage collection and users' functions.

Ranks wait for each other, so their steps all take equally long. What differs is the time between
collectives: in the blocks' own forward passes, and waiting for data.

They are code, so they live in the user's own cache folder, and never in a run's, which may be anyone's.
"""

import logging
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from launcher.core.collectives import all_gather_json
from launcher.core.ranks import this_host
from launcher.data.cache import cache_folder, name_for
from launcher.monitor.timeline import Slow, Timeline
from launcher.parallel.mesh import DistributedContext
from launcher.plan.estimate import FAR_SLOWER, AllReduce, Plan, remedy, step_s_at
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

_STEPS_BETWEEN_COMPARISONS = 20
_COMPARISONS_IN_A_ROW = 3
_SLOWER = 1.25
_LEAST_SHARE_OF_STEP = 0.1
_BACKWARD_TOO = 3
_LEAST_EXCESS_S = 0.1
"""The plan leaves out what each step costs in Python, which is most of a toy's."""
_RECOVERED = 0.9
"""Of the limit, so that a run close to it is not reported again and again."""
_KEPT_FILES = 64


class Times(NamedTuple):
    forward_s: float
    data_wait_s: float
    step_s: float


class Stragglers:
    def __init__(self, blocks: Sequence[nn.Module], world: DistributedContext) -> None:
        # A GPU alone is still compared with its plan.
        self._is_timed = world.size > 1 or world.device.type == "cuda"
        self._blocks, self._world = blocks if self._is_timed else (), world
        self._marks: list[float | torch.cuda.Event] = []
        self._recent: list[Times] = []
        self._strikes: Counter[int] = Counter()

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Wraps a step. These hooks lie inside the engine's, so the gathering of weights is left out."""
        self._marks.clear()
        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._mark))
                # A model's own recomputation leaves a block early, by raising.
                hooks.enter_context(block.register_forward_hook(self._mark, prepend=True, always_call=True))
            yield

    def after_step(self, *, data_wait_s: float, step_s: float) -> Times | None:
        """Collective. The device has finished the step. After a comparison, returns the slowest times."""
        if not self._is_timed:
            return None
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        self._recent.append(Times(sum(_seconds(*span) for span in spans), data_wait_s, step_s))
        if len(self._recent) < _STEPS_BETWEEN_COMPARISONS:
            return None
        own = [statistics.median(column) for column in zip(*self._recent, strict=True)]
        self._recent.clear()
        gathered = all_gather_json([this_host(), own], self._world.host_group)
        slow = slow_ranks([Times(*times) for _, times in gathered])
        self._strikes = Counter({rank: self._strikes[rank] + 1 for rank in slow})
        for rank, strikes in self._strikes.items():
            if strikes == _COMPARISONS_IN_A_ROW:
                log.warning("Rank %d on %s is slowing the run down: %s.", rank, gathered[rank][0], slow[rank])
        return Times(*map(max, zip(*(times for _, times in gathered), strict=True)))

    def _mark(self, *_: object) -> None:
        if self._world.device.type == "cuda":
            self._marks.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self._marks.append(time.perf_counter())


def slow_ranks(times: Sequence[Times]) -> dict[int, str]:
    """Each rank that costs a tenth of a step or more, with what it is slow at."""
    usual = Times(*(statistics.median_low(column) for column in zip(*times, strict=True)))
    least_s, slow = _LEAST_SHARE_OF_STEP * usual.step_s, {}
    for rank, own in enumerate(times):
        extra_s = _BACKWARD_TOO * (own.forward_s - usual.forward_s)
        if own.forward_s > _SLOWER * usual.forward_s and extra_s > least_s:
            slow[rank] = (
                f"its forward passes take {own.forward_s:.3g} s a step, against {usual.forward_s:.3g} s. "
                "Check its device's clock and temperature, and what else runs on its node"
            )
        elif own.data_wait_s - usual.data_wait_s > least_s:
            slow[rank] = (
                f"it waits {own.data_wait_s:.3g} s a step for data, against {usual.data_wait_s:.3g} s. "
                "Check its node's connection to the data"
            )
    return slow


def _seconds(start: float | torch.cuda.Event, end: float | torch.cuda.Event) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event)
    return float(start.elapsed_time(end)) / 1000


@dataclass
class Slowness:
    """Rank 0's, on GPUs whose speed the planner knows."""

    plan: Plan
    all_reduce: AllReduce | None
    timeline: Timeline
    _is_slow: bool = False

    def check_network(self) -> None:
        if self.all_reduce is None:
            return
        said = f"An all-reduce over all ranks ran at {self.all_reduce.beside_plan(self.plan.hardware)}."
        if (step_s := step_s_at(self.all_reduce, self.plan)) > self._limit_s:
            cost = f"A step would take {step_s:.3g} s in place of {self.plan.speed.step_s:.3g} s."
            log.warning("%s %s %s", said, cost, remedy(self.plan.hardware))
        else:
            log.info("%s", said)

    def check_steps(self, times: Times) -> None:
        """A batch ramp's steps are smaller than the plan's, so they never look slow by mistake."""
        if not self._is_slow and times.step_s > self._limit_s:
            self._is_slow, message = True, self._explain(times)
            log.warning("This run is far slower than its plan. %s", message)
            self.timeline.add(Slow(message=message))
        elif self._is_slow and times.step_s < _RECOVERED * self._limit_s:
            self._is_slow = False
            log.info("A step takes %.3g s now, which is near the plan.", times.step_s)
            self.timeline.add(Slow())

    @property
    def _limit_s(self) -> float:
        return max(FAR_SLOWER * self.plan.speed.step_s, self.plan.speed.step_s + _LEAST_EXCESS_S)

    def _explain(self, times: Times) -> str:
        work, speed = self.plan.work, self.plan.speed
        others_s = sum(speed.parts_s[part] for part in ("communication", "optimizer", "stragglers"))
        head_share = 6 * work.sizes.embedding / work.shape.flops_per_token(work.seq_len)
        planned_blocks_s = (speed.step_s - others_s) * (1 - head_share)
        planned_rest_s = speed.step_s - planned_blocks_s
        # Only the forward pass is timed. The backward pass has twice its products.
        passes = 3 + work.recomputed_blocks / work.shape.layers
        blocks_s = min(passes * times.forward_s, times.step_s - times.data_wait_s)
        rest_s = times.step_s - times.data_wait_s - blocks_s
        _, advice = max(
            (times.data_wait_s, "Put the token cache on a faster disk."),
            (blocks_s - planned_blocks_s, "Check the GPUs' clocks, and that each rank has CPUs to itself."),
            (rest_s - planned_rest_s, self._about_the_rest()),
        )
        return (
            f"A step takes {times.step_s:.3g} s, {times.step_s / speed.step_s:.1f} times the planned "
            f"{speed.step_s:.3g} s: about {blocks_s:.2f} s in the blocks (planned {planned_blocks_s:.2f}), "
            f"{times.data_wait_s:.2f} s waiting for data, and {rest_s:.2f} s in collectives, the loss and "
            f"the optimizer (planned {planned_rest_s:.2f}). {advice}"
        )

    def _about_the_rest(self) -> str:
        if self.all_reduce and step_s_at(self.all_reduce, self.plan) > self._limit_s:
            return f"At the start, an all-reduce ran at {self.all_reduce.beside_plan(self.plan.hardware)}."
        return "To see more, profile a step with log.profile_steps."


class CompileCache:
    """torch checks each graph in a bundle against what it is asked to compile, so a stale one is harmless."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        layout = {"precision", "micro_batch", "activation_checkpointing", "loss", "kernels"}
        about = recipe.model_dump(include={"model": True, "parallel": True, "distill": True, "train": layout})
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        # A graph is compiled for one of a node's devices.
        name = name_for(
            [about, recipe.data.seq_len, recipe.data.mask_documents, torch.__version__, card, device.index]
        )
        self._path: Path = cache_folder(None).with_name("compiled") / name

    def load(self) -> None:
        """Every rank calls this before the first step."""
        try:
            torch.compiler.load_cache_artifacts(self._path.read_bytes())
        except Exception as error:  # Whatever is wrong with it, compiling anew is right.
            log.debug("No compiled graphs were taken from %s: %r", self._path, error)

    def save(self) -> None:
        """One rank for each of a node's devices calls this, after the first step."""
        try:
            if (bundle := torch.compiler.save_cache_artifacts()) is None:
                return
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self._path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(bundle[0])
            draft.replace(self._path)
            for stale in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_FILES]:
                stale.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Compiled graphs cannot be kept in %s (%s).", self._path.parent, error.strerror)
