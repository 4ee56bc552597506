"""Naming a rank that holds the others up.

Ranks wait for each other, so their steps all take equally long. What differs is the time between
collectives: in the blocks' own forward passes, and waiting for data.
"""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn

from launcher.checkpoint.agree import all_gather_json
from launcher.ranks import this_host
from launcher.train.world import World

log = logging.getLogger(__name__)

_STEPS_BETWEEN_COMPARISONS = 20
_COMPARISONS_IN_A_ROW = 3
_SLOWER = 1.25
_LEAST_SHARE_OF_STEP = 0.1
_BACKWARD_TOO = 3


class Times(NamedTuple):
    forward_s: float
    data_wait_s: float
    step_s: float


class Stragglers:
    def __init__(self, blocks: Sequence[nn.Module], world: World) -> None:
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
