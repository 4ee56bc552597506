"""Lay out the page's charts of a ladder: its runs with the fitted law, and the loss against the budget."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.plan import units
from launcher.plan.allocation import Allocation
from launcher.plan.axes import COLOURS, PLOT_BOTTOM, PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, LogAxis
from launcher.plan.ladder import sizes_of
from launcher.plan.law import Forecast

Spot = tuple[float, float]
_INK = "#1f2933"


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    line: Sequence[Spot]
    dots: Sequence[Spot] = ()


def ladder_charts(allocation: Allocation) -> list[dict[str, Any]]:
    found, budgets = allocation.forecast, allocation.by_budget
    fit = _chart(_sizes(allocation), [], found.tokens, found, units.count)
    fit |= {"title": "The ladder and its fit", "x_name": "Tokens. Dots are runs, and lines the fitted law."}
    best = Series("The best size for each budget", COLOURS[0], [(usd, each.loss) for usd, each in budgets])
    band = [(usd, each.loss_range[0]) for usd, each in budgets]
    band += [(usd, each.loss_range[1]) for usd, each in reversed(budgets)]
    cost = _chart([best], band, allocation.budget_usd, found, lambda usd: f"${units.count(usd)}")
    within = f"within {units.duration(allocation.deadline_days)}"
    cost |= {
        "title": "Loss against dollars",
        "x_name": f"Budget, {within}. The band is the forecast's range.",
    }
    return [fit, cost]


def _sizes(allocation: Allocation) -> list[Series]:
    forecaster, found = allocation.forecaster, allocation.forecast

    def law(parameters: float, shortest: float, longest: float) -> list[Spot]:
        lengths = (shortest * (longest / shortest) ** (step / 15) for step in range(16))
        return [(tokens, forecaster.loss(parameters, tokens)) for tokens in lengths]

    series, bounds = [], itertools.pairwise([*sizes_of(forecaster.points), math.inf])
    for (size, above), colour in zip(bounds, itertools.cycle(COLOURS)):
        runs = sorted(
            (each.tokens, each.loss) for each in forecaster.points if size <= each.parameters < above
        )
        series.append(Series(units.count(size), colour, law(size, runs[0][0] / 1.2, runs[-1][0] * 1.2), runs))
    planned = law(found.parameters, found.tokens / 4, found.tokens)
    return [*series, Series(f"{units.count(found.parameters)}, forecast", _INK, planned)]


def _chart(
    series: list[Series], band: list[Spot], at: float, found: Forecast, label: Callable[[float], str]
) -> dict[str, Any]:
    spots = [*(spot for each in series for spot in (*each.line, *each.dots)), *band]
    x = LogAxis.around([at, *(spot[0] for spot in spots)], PLOT_LEFT, PLOT_RIGHT)
    y = LogAxis.around([*found.loss_range, *(spot[1] for spot in spots)], PLOT_BOTTOM, PLOT_TOP, margin=1.02)

    def path(some: Sequence[Spot]) -> str:
        return " ".join(f"{x.at(value)},{y.at(loss)}" for value, loss in some)

    return {
        "box": (PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM),
        "x_ticks": [(x.at(tick), label(tick)) for tick in x.ticks()],
        "y_ticks": [(y.at(tick), units.rounded(tick)) for tick in y.ticks()],
        "band": path(band),
        "lines": [(each.name, each.colour, path(each.line)) for each in series],
        "dots": [
            (x.at(value), y.at(loss), each.colour, f"{each.name} on {label(value)} tokens: {loss:.3f}")
            for each in series
            for value, loss in each.dots
        ],
        "chosen": (x.at(at), y.at(found.loss), *map(y.at, found.loss_range)),
    }
