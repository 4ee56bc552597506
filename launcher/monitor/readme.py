"""A run's README.md."""

import itertools
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from launcher.checkpoint.files import replace
from launcher.monitor import notes, signatures
from launcher.monitor.facts import facts, time_spent
from launcher.monitor.history import History
from launcher.monitor.summary import Summary
from launcher.monitor.text import markdown, plain
from launcher.recipe.load import RESOLVED_FILE

README = "README.md"
_SIGNATURE = "A pretrain-launcher run. Its status is"
_FILES = {
    "report.html": "Curves, samples and events, for a browser",
    "summary.json": "The figures above",
    RESOLVED_FILE: "Every setting, as resolved",
    "metrics.jsonl": "Each step and each evaluation",
    "final": "The model, as a Hugging Face folder",
    "checkpoints": "The states to resume from",
}
# The lines that summary.json does not determine: they depend on the time zone, the command or other files.
_VARYING = re.compile(
    r"\| Last heard of \| [\d-]+ [\d:]+ \S+ \||## Curves|To resume it, run its command again, or:"
    rf"|    pretrain run --recipe ('?)\S*{RESOLVED_FILE}\1 --set (?:'output=[^']*'|output=\S*)"
)
_PICTURE = re.compile(r"!\[[^\n]*?\]\((curves/[\w-]+\.png)\)")


def is_someones_readme(run: Path) -> bool:
    """Whether the folder has a README with nothing of ours in it, as a project's folder does."""
    if not (path := run / README).is_file():
        return path.exists()
    text = path.read_bytes().decode(errors="replace")
    return notes.listed_checksums(text) is None and not re.search(f"^{_SIGNATURE} ", text, re.MULTILINE)


def write_readme(
    history: History, summary: Summary, curves: Mapping[str, str], earlier: Summary | None = None
) -> None:
    """Keeps the notes in it, and leaves someone's own README alone.

    `earlier` is what summary.json said when the README was last written.
    """
    path = (history.run / README).resolve()
    if is_someones_readme(history.run):
        return
    text = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
    if (generated := notes.listed_checksums(text)) is None:
        generated = _unlisted_checksums(text, history, earlier or summary)
    content = notes.with_notes(_render(history, summary, curves), notes.find_notes(text, generated))
    replace(path, content.encode(errors="surrogateescape"))


def _unlisted_checksums(text: str, history: History, summary: Summary) -> list[str]:
    """For a README that does not list its generated lines: those that we would have written."""
    expected = _render(history, summary, {}).split("\n")
    expected += [f"| [{name}]({name}) | {holds} |" for name, holds in _FILES.items()]
    generated = [""]
    lines = [line.rstrip() for line in text.removeprefix("\ufeff").split("\n")]
    for above, line in itertools.pairwise(["", *lines]):
        if line == "| --- | --- |" and above != generated[-1]:
            continue  # It belongs to someone's own table.
        picture = _PICTURE.fullmatch(line)
        is_chart = picture and not signatures.is_foreign(history.run / picture[1], signatures.CHART)
        if line in expected:
            expected.remove(line)
            generated.append(line)
        elif is_chart or _VARYING.fullmatch(line):
            generated.append(line)
    return notes.checksums("\n".join(generated))


def _render(history: History, summary: Summary, curves: Mapping[str, str]) -> str:
    """`curves` has each picture's title by its path within the run."""
    run = history.run
    sections = [
        f"# {markdown(history.name)}",
        f"{_SIGNATURE} **{summary.status}**.",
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
