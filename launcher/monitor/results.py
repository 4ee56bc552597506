"""The files that a run leaves for people to read."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.files import replace
from launcher.monitor import signatures
from launcher.monitor.history import History, read_history
from launcher.monitor.readme import write_readme
from launcher.monitor.summary import SUMMARY, Summary, summarize
from launcher.monitor.timeline import End

log = logging.getLogger(__name__)

REPORT, CURVES = "report.html", "curves"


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
    signatures.check_ours(run / SUMMARY, signatures.SUMMARY)
    if report:
        signatures.check_ours(run / REPORT, signatures.REPORT)
    history, earlier = read_history(run), _stored_summary(run)
    summary = summarize(history, running=running)
    replace(run / SUMMARY, summary.model_dump_json(indent=2) + "\n")
    write_readme(history, summary, {}, earlier)
    if report:
        write_readme(history, summary, _write_report(history, summary))


def _stored_summary(run: Path) -> Summary | None:
    with suppress(OSError, ValueError, TypeError):
        # Keys that were added since it was written are unknown.
        unknown = {name: None for name, field in Summary.model_fields.items() if field.is_required()}
        return Summary.model_validate(unknown | json.loads((run / SUMMARY).read_bytes()))
    return None


def _write_report(history: History, summary: Summary) -> dict[str, str]:
    from launcher.monitor.page import draw, run_page  # matplotlib

    pictures, titles = draw([(history, summary)]), {}
    for picture in pictures:
        path = f"{CURVES}/{re.sub('[^A-Za-z0-9_-]', '_', picture.name)[:100]}.png"
        if signatures.is_foreign(history.run / path, signatures.CHART):
            log.warning("%s is not ours, so that chart is only in %s.", history.run / path, REPORT)
            continue
        replace(history.run / path, picture.png)
        titles[path] = picture.title
    replace(history.run / REPORT, run_page(history, summary, pictures))
    return titles
