"""The files that a run leaves for people to read."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.files import replace
from launcher.monitor.history import History, read_history
from launcher.monitor.readme import SIGNATURE, readme
from launcher.monitor.summary import SUMMARY, Summary, summarize
from launcher.monitor.timeline import End

log = logging.getLogger(__name__)

README, REPORT, CURVES = "README.md", "report.html", "curves"


def leave_results(run: Path, *, report: bool) -> None:
    """For a job that is ending. Its training is safe, and an error that ended it must not be hidden."""
    try:
        write_results(run, report=report)
    except Exception as error:
        log.debug("The results were not written.", exc_info=True)
        log.warning("No report was written. To try again: pretrain report %s\n%s", run, error)


def finished_step(run: Path) -> int | None:
    """The step at which summary.json says that the run has finished."""
    return ending[0] if (ending := _ending(run)) else None


def says_finished(run: Path, end: End) -> bool:
    """Whether summary.json says that the run has finished in this way."""
    return _ending(run) == (end.step, end.stopped_early)


def _ending(run: Path) -> tuple[int, bool] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((run / SUMMARY).read_bytes())
        if summary["status"] == "finished":
            return int(summary["step"]), bool(summary.get("stopped_early"))
    return None


def write_results(run: Path, *, running: bool = False, report: bool = True) -> None:
    """The quickest files come first, for a job that may be killed at any moment."""
    history = read_history(run)
    summary = summarize(history, running=running)
    replace(run / SUMMARY, summary.model_dump_json(indent=2) + "\n")
    _write_readme(history, summary, {})
    if report:
        _write_readme(history, summary, _write_report(history, summary))


def _write_readme(history: History, summary: Summary, curves: dict[str, str]) -> None:
    """Not over someone's own, as in a project's folder that serves as the output."""
    path = history.run / README
    if not path.exists() or SIGNATURE.encode() in path.read_bytes():
        replace(path, readme(history, summary, curves))


def _write_report(history: History, summary: Summary) -> dict[str, str]:
    from launcher.monitor.page import draw, run_page  # matplotlib

    pictures, titles = draw([(history, summary)]), {}
    for picture in pictures:
        path = f"{CURVES}/{re.sub('[^A-Za-z0-9_-]', '_', picture.name)[:100]}.png"
        replace(history.run / path, picture.png)
        titles[path] = picture.title
    replace(history.run / REPORT, run_page(history, summary, pictures))
    return titles
