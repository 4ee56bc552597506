"""A run's README.md."""

import shlex
from collections.abc import Mapping

from launcher.monitor.facts import facts, time_spent
from launcher.monitor.history import History
from launcher.monitor.summary import Summary
from launcher.monitor.text import markdown, plain
from launcher.recipe.load import RESOLVED_FILE

SIGNATURE = "A pretrain-launcher run."
_FILES = {
    "report.html": "Curves, samples and events, for a browser",
    "summary.json": "The figures above",
    RESOLVED_FILE: "Every setting, as resolved",
    "metrics.jsonl": "Each step and each evaluation",
    "final": "The model, as a Hugging Face folder",
    "checkpoints": "The states to resume from",
}


def readme(history: History, summary: Summary, curves: Mapping[str, str]) -> str:
    """`curves` has each picture's title by its path within the run."""
    run = history.run
    sections = [
        f"# {markdown(history.name)}",
        f"{SIGNATURE} Its status is **{summary.status}**.",
    ]
    if summary.message:
        sections.append(_code(summary.message))
    sections.append(
        _table(("Figure", "Value"), {label: markdown(text) for label, text in facts(summary).items()})
    )
    if summary.status in ("stopped", "failed") and (run / RESOLVED_FILE).exists():
        words = ["pretrain", "run", "--recipe", str(run / RESOLVED_FILE), "--set", f"output={run}"]
        sections += ["To resume it, run its command again, or:", _code(shlex.join(words))]
    if curves:
        sections += [
            "## Curves",
            "\n".join(f"![{markdown(title)}]({path})" for path, title in curves.items()),
        ]
    if summary.goodput:
        parts = {label: f"{length} ({share:.1%})" for label, length, share in time_spent(summary.goodput)}
        sections += ["## Where the time went", _table(("Part", "Time"), parts)]
    files = {f"[{name}]({name})": holds for name, holds in _FILES.items() if (run / name).exists()}
    return "\n\n".join([*sections, "## Files", _table(("Path", "Holds"), files)]) + "\n"


def _table(head: tuple[str, str], rows: Mapping[str, str]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [head, ("---", "---"), *rows.items()])


def _code(text: str) -> str:
    """Indented, because text could close a fence."""
    return "\n".join(f"    {plain(line)}" for line in text.splitlines())
