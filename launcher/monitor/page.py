"""report.html: one page that needs no other file, no network and no script."""

import base64
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from launcher.monitor.comparison import Comparison
from launcher.monitor.curves import Chart, charts_of
from launcher.monitor.drawing import COLOURS, Easel
from launcher.monitor.facts import facts, time_spent
from launcher.monitor.history import History
from launcher.monitor.summary import Summary
from launcher.monitor.text import columns, number, plain, size
from launcher.monitor.timeline import End, Lost, Start

_MOST_SAMPLED_STEPS = 8
_MOST_SAMPLES = 8
_MOST_EVENTS = 200
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    png: bytes

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def draw(runs: Sequence[tuple[History, Summary]]) -> list[Picture]:
    """Several runs are laid over one another by tokens, since their batches may differ."""
    by_name: dict[str, list[Chart | None]] = {}
    for index, run in enumerate(runs):
        for chart in charts_of(*run, axis="tokens" if len(runs) > 1 else "step"):
            # A title holds a unit, so only charts of one title can share a picture.
            by_name.setdefault(chart.title, [None] * len(runs))[index] = chart
    groups = list(by_name.values())
    if len(runs) > 1:
        comparison = Comparison([history for history, _ in runs])
        groups = [part for charts in groups for part in comparison.split(charts)]
    easel, pictures = Easel(), []
    for charts in groups:
        first = next(filter(None, charts))
        pictures.append(Picture(first.name, first.title, easel.draw(charts)))
    return pictures


def run_page(history: History, summary: Summary, pictures: Sequence[Picture]) -> str:
    evaluations = history.evaluations
    scores = [name for name in evaluations.names if name.startswith("eval_") and name != "eval_s"]
    return _render(
        title=history.name,
        summary=summary,
        facts=facts(summary),
        pictures=pictures,
        time_spent=time_spent(summary.goodput) if summary.goodput else [],
        scores={name.removeprefix("eval_"): number(evaluations.last(name), ".5g") for name in scores},
        machines=_machines(history),
        events=_events(history),
        samples=[
            (step, columns(samples), samples[:_MOST_SAMPLES])
            for step, samples in history.samples(_MOST_SAMPLED_STEPS)
        ],
        recipe=history.recipe_text(),
    )


def page_of(runs: Sequence[tuple[History, Summary]]) -> str:
    if len(runs) == 1:
        return run_page(*runs[0], draw(runs))
    names = distinct_names([history for history, _ in runs])
    comparison = Comparison([history for history, _ in runs])
    all_facts = [
        {"Status": summary.status, **comparison.labelled(index, facts(summary))}
        for index, (_, summary) in enumerate(runs)
    ]
    return _render(
        title=" · ".join(names) if len(names) < 5 else f"{len(names)} runs",
        runs=[(name, COLOURS[index % len(COLOURS)]) for index, name in enumerate(names)],
        compared=_side_by_side(all_facts, missing=""),
        notes=comparison.notes(names),
        differences=recipe_differences([history for history, _ in runs]),
        pictures=draw(runs),
    )


def distinct_names(histories: Sequence[History]) -> list[str]:
    names = [history.name for history in histories]
    return names if len(set(names)) == len(names) else [str(history.run) for history in histories]


def recipe_differences(histories: Sequence[History]) -> dict[str, list[str]]:
    """Each run's value, for each key on which they differ."""
    rows = _side_by_side([history.recipe() for history in histories], missing="not set")
    return {key: values for key, values in rows.items() if len(set(values)) > 1 and key != "output"}


def _side_by_side(mappings: Sequence[Mapping[str, str]], missing: str) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: [mapping.get(key, missing) for mapping in mappings] for key in keys}


def _machines(history: History) -> dict[str, str]:
    steps, system, found = history.steps, history.system(), {}
    if "data_wait_s" in steps.names and "step_s" in steps.names:
        found["Waiting for data"] = (
            f"{steps.total('data_wait_s') / (steps.total('step_s') or 1):.2%} of step time"
        )
    if "cpu_percent" in system.names:
        found["CPU, mean"] = f"{system.known('cpu_percent').mean():.0f}%"
    if "ram_used_bytes" in system.names:
        found["RAM of the fullest node"] = size(system.known("ram_used_bytes").max())
    return found


def _events(history: History) -> list[tuple[str, str]]:
    told: list[tuple[float, str]] = []
    for entry in history.timeline:
        if isinstance(entry, Start):
            told.append((entry.time, f"Started with {entry.ranks} x {entry.device} on {entry.host}."))
        elif isinstance(entry, End):
            said = f"at step {entry.step:,}." if entry.step is not None else f"with: {entry.message}"
            told.append((entry.time, f"{entry.status.capitalize()} {said}"))
    told += [(lost.time, _describe_loss(history, lost)) for lost in history.lost]
    for event in history.events:
        if event.get("event") in ("fault", "requeue", "give_up"):
            name = event["event"].replace("_", " ").capitalize()
            told.append((event["time"], f"{name}: {event.get('message')}"))
    return [(time.strftime("%F %T", time.localtime(at)), text) for at, text in sorted(told)[-_MOST_EVENTS:]]


def _describe_loss(history: History, lost: Lost) -> str:
    reached = lost.step + lost.steps
    reasons = [
        each.reason for each in history.rollbacks if (each.step, each.from_step) == (lost.step, reached)
    ]
    if reasons:
        return f"{reasons[0]}. Rolled back to step {lost.step:,}."
    return f"Steps {lost.step + 1:,} to {reached:,} were not saved, and had to be trained again."


def _render(**values: object) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # Escaping keeps text from becoming markup. This keeps it from hiding or reordering what stands near it.
    environment.filters["text"] = lambda text, most=_LONGEST_TEXT: _shortened(plain(text, keep="\n\t"), most)
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(values)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"
