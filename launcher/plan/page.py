"""A report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import jinja2

from launcher.plan import units
from launcher.plan.estimate import Plan, likely_range
from launcher.plan.report import PICK_NAMES, Report, summary

COLOURS = ("#2563a8", "#d9822b", "#2f9e6e", "#8a5fbf", "#c8475b", "#1fa3b5", "#a08b1e")
GREYS = ("#9aa5b1", "#616e7c")
MOST_LINES = 6
PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 64, 816, 16, 300


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "LogAxis":
        return cls(min(values) / 1.25, max(values) * 1.25, start, end)

    def at(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        decades = math.log10(self.high / self.low)
        steps = (
            (1,)
            if decades > 4
            else (1, 3)
            if decades > 2
            else (1, 2, 5)
            if decades > 0.9
            else (1, 1.5, 2, 3, 5, 7)
        )
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        return [
            tick
            for power in powers
            for step in steps
            if self.low <= (tick := step * 10.0**power) <= self.high
        ]


def render_page(report: Report, same_card: Sequence[Plan] = ()) -> str:
    """`same_card` has other counts of the plan's card, for the chart of a report that made no search."""
    plan, parts = report.plan, report.memory_parts
    required, capacity = plan.memory.required_bytes, plan.hardware.gpu.memory_bytes
    colours = (*COLOURS[: len(parts) - len(GREYS)], *GREYS)
    picks = report.search.picks if report.search else {}
    others = report.alternatives if len(report.alternatives) > 1 else []
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        report=report,
        plan=plan,
        units=units,
        today=date.today().isoformat(),
        likely_range=likely_range,
        parts=[(name, size, colour) for (name, size), colour in zip(parts.items(), colours, strict=True)],
        required=required,
        capacity=capacity,
        scale=max(required, capacity),
        picks={PICK_NAMES[name]: summary(pick) for name, pick in picks.items()},
        hardware=summary(plan)["GPUs"],
        alternatives=[_row(each, report.search.budget_usd if report.search else None) for each in others],
        notes=report.notes(others),
        chart=_chart(report, report.search.plans if report.search else same_card),
    )


def _row(plan: Plan, budget_usd: float | None) -> dict[str, str]:
    row = summary(plan)
    if budget_usd and (plan.cost_usd or 0) > budget_usd:
        row["Cost"] += ", over budget"
    return row


def _chart(report: Report, plans: Sequence[Plan]) -> dict[str, Any] | None:
    """Cost against time: a line for each of the leading cards, a point for each count."""
    chosen, search = report.plan, report.search
    if not (chosen.fits and chosen.cost_usd and chosen.days):
        return None
    leading = [chosen, *(search.picks.values() if search else ()), *report.alternatives]
    names = list(dict.fromkeys(plan.hardware.gpu.name for plan in leading if plan.cost_usd))[:MOST_LINES]
    # Runs of many years would squeeze the ones worth reading into a corner.
    longest_days = max(730, 2 * chosen.days)
    points = [
        (plan, plan.days, plan.cost_usd)
        for plan in plans
        if plan.hardware.gpu.name in names and plan.days and plan.cost_usd and plan.days <= longest_days
    ]
    if len(points) < 2:
        return None
    x = LogAxis.around([chosen.days, *(days for _, days, _ in points)], PLOT_LEFT, PLOT_RIGHT)
    y = LogAxis.around([chosen.cost_usd, *(usd for _, _, usd in points)], PLOT_BOTTOM, PLOT_TOP)
    lines = {
        name: [
            (
                x.at(days),
                y.at(usd),
                plan.hardware.count,
                f"{plan.hardware}: {units.duration(days)}, {units.dollars(usd)}",
            )
            for plan, days, usd in points
            if plan.hardware.gpu.name == name
        ]
        for name in names
    }
    deadline, budget = (search.deadline_days, search.budget_usd) if search else (None, None)
    return {
        "box": (PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM),
        "lines": [
            (name, line, colour) for (name, line), colour in zip(lines.items(), COLOURS, strict=False) if line
        ],
        "x_ticks": [(x.at(tick), units.rounded(tick)) for tick in x.ticks()],
        "y_ticks": [(y.at(tick), f"${units.count(tick)}") for tick in y.ticks()],
        "chosen": (x.at(chosen.days), y.at(chosen.cost_usd)),
        "deadline": x.at(deadline) if deadline and x.low < deadline < x.high else None,
        "budget": y.at(budget) if budget and y.low < budget < y.high else None,
    }
