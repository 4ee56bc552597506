"""A report as terminal tables."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from launcher.plan import units
from launcher.plan.calibration import FITTED_FAMILIES
from launcher.plan.catalogue import Catalogue
from launcher.plan.estimate import Plan
from launcher.plan.report import PICK_NAMES, Report, summary

BAR_CELLS = 40
LEADING_CARDS = 4
LABEL_WIDTH = 20
ASCII = str.maketrans("█▏▓░└─┘†", "#|!.[-]+")


def render_report(report: Report) -> str:
    return _rendered(lambda console: _print_report(report, console))


def _rendered(draw: Callable[[Console], None]) -> str:
    """Falls back to ASCII where standard output cannot take the bars."""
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
    others: list[Plan] = []
    if report.search and report.search.picks:
        picks = {PICK_NAMES[name]: plan for name, plan in report.search.picks.items()}
        # The leading few, and the cards that the speed model was fitted to.
        others = [
            plan
            for rank, plan in enumerate(report.alternatives)
            if plan not in picks.values()
            and (rank < LEADING_CARDS or plan.hardware.gpu.family in FITTED_FAMILIES)
        ]
        console.print()
        console.print(_comparison(picks, others))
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
    for note in report.notes(others):
        console.print(note, style="dim")


def render_catalogue(catalogue: Catalogue) -> str:
    table = _table("GPU", "GiB", "TFLOP/s", "GB/s", "Precisions", "$/hour", "Priced", left=(0, 4))
    for gpu in catalogue.values():
        price = gpu.price_usd_per_hour
        table.add_row(
            gpu.name,
            f"{gpu.memory_mib / 1024:.0f}",
            f"{gpu.fp16_tflops:,.0f}",
            f"{gpu.memory_gb_s:,.0f}",
            " ".join(name for name in ("fp16", "bf16", "fp8") if gpu.peak_flops(name)),
            "" if price is None else f"{'' if gpu.price_is_firm else '† '}{price:.2f}",
            gpu.price_date or "",
        )
    return _rendered(lambda console: console.print(table, Text("† One marketplace quote.", "dim")))


def _table(*headings: str, left: tuple[int, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    return table


def _comparison(picks: dict[str, Plan], others: list[Plan]) -> Table:
    headings = [name for name in summary(next(iter(picks.values()))) if name != "Memory"]
    table = _table("", *headings, left=(0, 1, 4, 6))
    rows = [(name.split()[0], plan, "bold") for name, plan in picks.items()]
    rows += [("" if index else "Others", plan, "") for index, plan in enumerate(others)]
    for label, plan, style in rows:
        table.add_row(label, *(summary(plan)[name] for name in headings), style=style)
    return table


def _grid() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(min_width=LABEL_WIDTH)
    grid.add_column(overflow="fold")
    return grid


def _memory(report: Report) -> Table:
    """Each part's bar starts where the last one ended, above a bar for the whole card."""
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
