"""Write a run's summary.json, README.md, report.html and charts.

README.md ends with a comment that lists a checksum of each generated line. Any other line is a
user's note, and is kept when the file is written again.
"""

import itertools
import json
import logging
import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

from launcher.core import files
from launcher.core.files import replace
from launcher.monitor.history import History, read_history
from launcher.monitor.metrics import markdown, plain
from launcher.monitor.summary import SUMMARY, Summary, facts, summarize, time_spent
from launcher.monitor.timeline import EndEntry
from launcher.recipe.load import RESOLVED_FILE

log = logging.getLogger(__name__)

README, REPORT, CURVES = "README.md", "report.html", "curves"
_COMMENT = "<!-- Lines that you add or change are kept. pretrain-launcher wrote these: {} -->"
_COMMENT_PATTERN = re.compile(_COMMENT.format("([0-9a-f ]*)"))
_ABOVE_ALL, _FIRST_SECTION = "", "#"

Notes = dict[str, list[str]]
"""A user's lines, by the heading of the generated section that they are in."""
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


def write_results(run: Path, *, running: bool = False, report: bool = True) -> None:
    """Write the result files, the quickest first, since the job may be killed at any moment."""
    files.check_ours(run / SUMMARY, files.SUMMARY)
    if report:
        files.check_ours(run / REPORT, files.REPORT)
    history, earlier = read_history(run), _stored_summary(run)
    summary = summarize(history, running=running)
    replace(run / SUMMARY, summary.model_dump_json(indent=2) + "\n")
    write_readme(history, summary, {}, earlier)
    if report:
        write_readme(history, summary, _write_report(history, summary))


def leave_results(run: Path, *, report: bool) -> None:
    """Write the results as a job ends. Only warn on failure, so as not to hide the job's own error."""
    try:
        write_results(run, report=report)
    except Exception as error:
        log.debug("The results were not written.", exc_info=True)
        log.warning("No report was written. To try again: pretrain report %s\n%s", run, error)


def finished_step(run: Path) -> int | None:
    """Return the step at which the run finished according to summary.json, or None."""
    return ending[0] if (ending := _ending(run)) else None


def says_finished(run: Path, end: EndEntry) -> bool:
    """Whether summary.json says that the run finished at `end`'s step, and agrees on early stopping."""
    return _ending(run) == (end.step, end.stopped_early)


def write_readme(
    history: History, summary: Summary, curves: Mapping[str, str], earlier: Summary | None = None
) -> None:
    """Rewrite README.md and keep the user's notes in it. Leave a README that we did not generate alone.

    `earlier` is what summary.json said when the README was last written.
    """
    path = (history.run / README).resolve()
    if is_someones_readme(history.run):
        return
    text = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
    if (generated := listed_checksums(text)) is None:
        generated = _unlisted_checksums(text, history, earlier or summary)
    content = with_notes(_render(history, summary, curves), find_notes(text, generated))
    replace(path, content.encode(errors="surrogateescape"))


def is_someones_readme(run: Path) -> bool:
    """Whether the folder has a README that we did not generate, as a project's folder does."""
    if not (path := run / README).is_file():
        return path.exists()
    text = path.read_bytes().decode(errors="replace")
    return listed_checksums(text) is None and not re.search(f"^{_SIGNATURE} ", text, re.MULTILINE)


def checksums(text: str) -> list[str]:
    return [_checksum(line) for line in text.split("\n") if line.strip()]


def listed_checksums(text: str) -> list[str] | None:
    """Read the checksums of the generated lines, or return None if the file lists none."""
    lists = _COMMENT_PATTERN.findall(text)
    return lists[-1].split() if lists else None


def find_notes(text: str, generated: Sequence[str]) -> Notes:
    """Find the user's lines. `generated` has the checksums of the generated lines, in order."""
    lines = _COMMENT_PATTERN.sub("", text.removeprefix("\ufeff")).split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    # Matched in order, because a note may repeat a generated line, such as the rule of a table.
    matcher = SequenceMatcher(None, [_checksum(lines[n]) for n in filled], generated, autojunk=False)
    ours = {n for block in matcher.get_matching_blocks() for n in filled[block.a : block.a + block.size]}

    notes: Notes = {}
    section, block = _ABOVE_ALL, list[str]()
    for number, line in enumerate([*lines, ""]):
        if number not in ours and number < len(lines):
            block.append(line.removesuffix("\r"))
            continue
        if note := re.sub(r"\A\s*\n|\n\s*\Z", "", "\n".join(block)).strip("\n"):
            notes.setdefault(section, []).extend([note] if note.strip() else [])
        section, block = line.strip() if line.startswith("## ") else section or _FIRST_SECTION, []
    return notes


def with_notes(generated: str, notes: Notes) -> str:
    """Put each note at the end of its section, where it cannot split a table."""
    first, *others = re.split(r"\n\n(?=## )", generated.rstrip("\n"))
    sections = [(_FIRST_SECTION, first), *((each.partition("\n")[0], each) for each in others)]
    # A section that has no content this time keeps its heading, so that its notes stay under it.
    present = {_ABOVE_ALL, *dict(sections)}
    sections += [(heading, heading) for heading in notes if heading not in present]
    parts = list(notes.get(_ABOVE_ALL, []))
    for heading, content in sections:
        parts += [content, *notes.get(heading, [])]
    listed = " ".join(checksums("\n".join(content for _, content in sections)))
    return "\n\n".join([*parts, _COMMENT.format(listed)]) + "\n"


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.rstrip().encode(errors='backslashreplace')):08x}"


def _unlisted_checksums(text: str, history: History, summary: Summary) -> list[str]:
    """Infer the generated lines of a README that does not list them, from what we would have written."""
    expected = _render(history, summary, {}).split("\n")
    expected += [f"| [{name}]({name}) | {holds} |" for name, holds in _FILES.items()]
    generated = [""]
    lines = [line.rstrip() for line in text.removeprefix("\ufeff").split("\n")]
    for above, line in itertools.pairwise(["", *lines]):
        if line == "| --- | --- |" and above != generated[-1]:
            continue  # This rule belongs to a user's table.
        picture = _PICTURE.fullmatch(line)
        is_chart = picture and not files.is_external(history.run / picture[1], files.CHART)
        if line in expected:
            expected.remove(line)
            generated.append(line)
        elif is_chart or _VARYING.fullmatch(line):
            generated.append(line)
    return checksums("\n".join(generated))


def _render(history: History, summary: Summary, curves: Mapping[str, str]) -> str:
    """Render the README's generated text. `curves` has each chart's title by its path within the run."""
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
        pictures = (f"![{markdown(title)}]({path})" for path, title in curves.items())
        sections += ["## Curves", "\n".join(pictures)]
    if summary.goodput:
        parts = {label: f"{length} ({share:.1%})" for label, length, share in time_spent(summary.goodput)}
        sections += ["## Where the time went", _table(("Part", "Time"), parts)]
    links = {f"[{name}]({name})": holds for name, holds in _FILES.items() if (run / name).exists()}
    return "\n\n".join([*sections, "## Files", _table(("Path", "Holds"), links)]) + "\n"


def _table(head: tuple[str, str], rows: Mapping[str, str]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [head, ("---", "---"), *rows.items()])


def _code(text: str) -> str:
    """Format a Markdown code block by indenting, because the text could close a fence."""
    return "\n".join(f"    {plain(line)}" for line in text.splitlines())


def _ending(run: Path) -> tuple[int, bool] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((run / SUMMARY).read_bytes())
        if summary["status"] == "finished":
            return int(summary["step"]), bool(summary.get("stopped_early"))
    return None


def _stored_summary(run: Path) -> Summary | None:
    with suppress(OSError, ValueError, TypeError):
        # Keys that were added since it was written are unknown.
        unknown = {name: None for name, field in Summary.model_fields.items() if field.is_required()}
        return Summary.model_validate(unknown | json.loads((run / SUMMARY).read_bytes()))
    return None


def _write_report(history: History, summary: Summary) -> dict[str, str]:
    from launcher.monitor.report import draw, run_page

    pictures, titles = draw([(history, summary)]), {}
    for picture in pictures:
        path = f"{CURVES}/{re.sub('[^A-Za-z0-9_-]', '_', picture.name)[:100]}.png"
        if files.is_external(history.run / path, files.CHART):
            log.warning(
                "pretrain-launcher did not write %s and leaves it alone, so that chart is only in %s.",
                history.run / path,
                REPORT,
            )
            continue
        replace(history.run / path, picture.png)
        titles[path] = picture.title
    replace(history.run / REPORT, run_page(history, summary, pictures))
    return titles
