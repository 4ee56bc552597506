"""Render a report as terminal tables or as one HTML file."""

from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from launcher.plan import units
from launcher.plan.axes import COLOURS, PLOT_BOTTOM, PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, LogAxis
from launcher.plan.estimate import Plan
from launcher.plan.hardware import Catalogue
from launcher.plan.ladder_charts import ladder_charts
from launcher.plan.report import PICK_NAMES, Report, summary

BAR_CELLS = 40
MOST_UNPROVEN = 3
LABEL_WIDTH = 20
ASCII = str.maketrans("█▏▓░└─┘†", "#|!.[-]+")
GREYS = ("#9aa5b1", "#616e7c")
MOST_LINES = 6


def render_report(report: Report) -> str:
    return _rendered(lambda console: _print_report(report, console))


def render_catalogue(catalogue: Catalogue) -> str:
    table = _table("GPU", "GiB", "TFLOP/s", "GB/s", "Precisions", "$/hour", "Priced", left=(0, 4))
    for gpu in catalogue.values():
        price = gpu.price_usd_per_hour
        table.add_row(
            gpu.name + ("" if gpu.proven else " *"),
            f"{gpu.memory_mib / 1024:.0f}",
            f"{gpu.fp16_tflops:,.0f}",
            f"{gpu.memory_gb_s:,.0f}",
            " ".join(name for name in ("fp16", "bf16", "fp8") if gpu.peak_flops(name)),
            "" if price is None else f"{'' if gpu.price_is_firm else '† '}{price:.2f}",
            gpu.price_date or "",
        )
    return _rendered(
        lambda console: console.print(
            table, Text("* Unproven, so not recommended.\n† One marketplace quote.", "dim")
        )
    )


def render_page(report: Report, same_card: Sequence[Plan] = ()) -> str:
    """Render the HTML page. Without a search, the chart shows `same_card`: plans for other GPU counts."""
    import jinja2  # Slow to import, and a terminal report does not need it.

    plan, parts = report.plan, report.memory_parts
    required, capacity = plan.memory.required_bytes, plan.hardware.gpu.memory_bytes
    colours = (*COLOURS[: len(parts) - len(GREYS)], *GREYS)
    picks = report.search.picks if report.search else {}
    others = report.alternatives if len(report.alternatives) > 1 else []
    unproven = report.unproven[:MOST_UNPROVEN]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        report=report,
        plan=plan,
        units=units,
        today=date.today().isoformat(),
        likely_range=plan.likely_range,
        parts=[(name, size, colour) for (name, size), colour in zip(parts.items(), colours, strict=True)],
        required=required,
        capacity=capacity,
        scale=max(required, capacity),
        picks={PICK_NAMES[name]: summary(pick, report.basis) for name, pick in picks.items()},
        hardware=summary(plan, report.basis)["GPUs"],
        alternatives=[_row(each, report) for each in others],
        unproven=[_row(each, report) for each in unproven],
        notes=report.notes([*others, *unproven]),
        ladder_charts=ladder_charts(report.allocation) if report.allocation else [],
        chart=_chart(report, report.search.plans if report.search else same_card),
    )


def _rendered(draw: Callable[[Console], None]) -> str:
    """Capture what `draw` prints. Fall back to ASCII if standard output cannot encode the bars."""
    console = Console(highlight=False, markup=False, emoji=False)
    with console.capture() as capture:
        draw(console)
    text = capture.get()
    if console.options.ascii_only:
        text = text.translate(ASCII).encode("ascii", "replace").decode()
    return "\n".join(line.rstrip() for line in text.splitlines())


def _print_report(report: Report, console: Console) -> None:
    if report.answer:
        console.print(report.answer, style="bold", end="\n\n")
    console.print(report.title, style="bold")
    console.print(report.subtitle, style="dim")
    if report.remarks:
        console.print()
    for line in report.remarks:
        console.print(line, style="yellow", soft_wrap=True)
    picks = report.search.picks if report.search else {}
    others = [
        plan
        for plan in report.alternatives
        if picks
        and plan not in picks.values()
        and plan.hardware.gpu != picks.get("cheapest", report.plan).hardware.gpu
    ]
    unproven = report.unproven[:MOST_UNPROVEN]
    if picks or unproven:
        console.print()
        console.print(_comparison(report, picks, others, unproven))
    if passed_over := report.passed_over:
        console.print("", *passed_over, sep="\n")
    console.print()
    console.print(report.verdict, style="bold green" if report.is_feasible else "bold red")
    for line in report.remedies:
        console.print(line, soft_wrap=True)  # So that flags can be copied whole.

    console.print(f"\nMemory of each {'rank' if report.plan.hardware.is_cpu else 'GPU'}", style="bold")
    console.print(Padding(_memory(report), (0, 0, 0, 2), expand=False))
    for title, rows in report.sections.items():
        grid = _grid()
        for row in rows:
            grid.add_row(*row)
        console.print(f"\n{title}", style="bold")
        console.print(Padding(grid, (0, 0, 0, 2), expand=False))
    console.print()
    for note in report.notes([*others, *unproven]):
        console.print(note, style="dim")


def _table(*headings: str, left: tuple[int, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    return table


def _comparison(report: Report, picks: dict[str, Plan], others: list[Plan], unproven: list[Plan]) -> Table:
    headings = [name for name in summary(report.plan, report.basis) if name != "Memory"]
    table = _table("", *headings, left=(0, 1, 4, 6))
    for column in table.columns:  # Only a long list of degrees may take a second line.
        column.no_wrap = column.header != "Stage"
    groups = [(PICK_NAMES[name].split()[0], [plan], "bold") for name, plan in picks.items()]
    for label, plans, style in (*groups, ("Others", others, ""), ("Unproven", unproven, "dim")):
        if plans is unproven:
            table.add_section()
        for index, plan in enumerate(plans):
            row = summary(plan, report.basis)
            table.add_row("" if index else label, *(row[name] for name in headings), style=style)
    return table


def _grid() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(min_width=LABEL_WIDTH)
    grid.add_column(overflow="fold")
    return grid


def _memory(report: Report) -> Table:
    """Draw a bar for each part, starting where the last one ended, above a bar for the whole card."""
    required, capacity = report.plan.memory.required_bytes, report.plan.hardware.gpu.memory_bytes

    def cell(size: float) -> int:
        return round(size / max(required, capacity) * BAR_CELLS)

    grid = Table.grid(padding=(0, 2))
    grid.add_column(min_width=LABEL_WIDTH)
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(no_wrap=True, overflow="crop")
    start = 0
    for name, size in report.memory_parts.items():
        bar = "█" * (cell(start + size) - cell(start)) or "▏"
        grid.add_row(name, units.size(size), Text(" " * min(cell(start), BAR_CELLS - 1) + bar, "cyan"))
        start += size
    within = Text("█" * cell(min(required, capacity)), "green")
    over = Text("▓" * (cell(required) - cell(capacity)), "red")
    free = Text("░" * (cell(capacity) - cell(required)), "dim")
    grid.add_row(
        f"required, {required / capacity:.0%}", units.size(required), within + over + free, style="bold"
    )
    grid.add_row("available", units.size(capacity), Text("└" + "─" * (cell(capacity) - 2) + "┘", "dim"))
    return grid


def _row(plan: Plan, report: Report) -> dict[str, str]:
    row, budget_usd = summary(plan, report.basis), report.search and report.search.budget_usd
    if budget_usd and (plan.cost_usd or 0) > budget_usd:
        row["Cost"] += ", over budget"
    return row


def _chart(report: Report, plans: Sequence[Plan]) -> dict[str, Any] | None:
    """Lay out the chart of cost against time: a line for each leading card, a point for each count."""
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
