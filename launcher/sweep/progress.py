"""A trial's validation losses, read from its folder as they come."""

from pathlib import Path

import numpy as np

from launcher.monitor.jsonl import METRICS
from launcher.monitor.lines import Tail
from launcher.monitor.timeline import Train, read_timeline

_PERCENTS = range(5, 101, 5)


class Progress:
    def __init__(self, run: Path) -> None:
        self._run, self._tail = run, Tail(run / METRICS)
        self._losses: dict[int, float] = {}

    def news(self) -> dict[int, float] | None:
        """The loss by percent of the run, between its first evaluation and its latest. None if unchanged."""
        lines = [line for block in self._tail.blocks() for line in block if "eval_loss" in line]
        for line in lines:
            if isinstance(line.get("step"), int) and isinstance(line["eval_loss"], float):
                # After a rollback or a restart, the later steps are void.
                self._losses = {step: loss for step, loss in self._losses.items() if step < line["step"]}
                self._losses[line["step"]] = line["eval_loss"]
        if not lines or not self._losses:
            return None
        loops = [entry for entry in read_timeline(self._run) if isinstance(entry, Train)]
        if not loops:
            return None
        reached, losses = (
            [100 * step / loops[-1].last_step for step in self._losses],
            [*self._losses.values()],
        )
        within = [percent for percent in _PERCENTS if reached[0] <= percent <= reached[-1]]
        return {percent: float(np.interp(percent, reached, losses)) for percent in within}
