"""The axes and colours of the charts on the plan's page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

COLOURS = ("#2563a8", "#d9822b", "#2f9e6e", "#8a5fbf", "#c8475b", "#1fa3b5", "#a08b1e", "#7a4b2a")
PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 64, 816, 16, 300
TICK_STEPS = {4: (1,), 2: (1, 3), 0.9: (1, 2, 5), 0: (1, 1.5, 2, 3, 5, 7)}
"""The ticks in each decade, for an axis that spans more than this many decades."""
_EVEN_DECADES, _MOST_EVEN_TICKS = 0.5, 8
"""An axis that spans less has evenly spaced values."""


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float, margin: float = 1.25) -> "LogAxis":
        return cls(min(values) / margin, max(values) * margin, start, end)

    def at(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        decades = math.log10(self.high / self.low)
        if decades < _EVEN_DECADES:
            least = (self.high - self.low) / _MOST_EVEN_TICKS
            even = min(
                n for n in (n * 10.0 ** math.floor(math.log10(least)) for n in (1, 2, 5, 10)) if n >= least
            )
            return [n * even for n in range(math.ceil(self.low / even), math.floor(self.high / even) + 1)]
        steps = next(steps for least, steps in TICK_STEPS.items() if decades > least)
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        return [
            tick
            for power in powers
            for step in steps
            if self.low <= (tick := step * 10.0**power) <= self.high
        ]
