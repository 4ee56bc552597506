"""Saying that a run is far slower than its plan, and where the time goes. Nothing here touches the device."""

import logging
from dataclasses import dataclass

from launcher.monitor.timeline import Slow, Timeline
from launcher.plan.bandwidth import FAR_SLOWER, AllReduce, remedy, step_s_at
from launcher.plan.estimate import Plan
from launcher.train.stragglers import Times

log = logging.getLogger(__name__)

_LEAST_EXCESS_S = 0.1
"""The plan leaves out what each step costs in Python, which is most of a toy's."""
_RECOVERED = 0.9
"""Of the limit, so that a run close to it is not reported again and again."""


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
