"""`pretrain status`."""

from pathlib import Path
from typing import Annotated

import typer


def status(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the keys of summary.json, as of now.")
    ] = False,
) -> None:
    """Say whether a run is running, stopped, failed or finished, and how far it has come.

    Example: pretrain status runs/7b
    """
    from launcher.monitor.facts import facts
    from launcher.monitor.history import check_is_run, read_history
    from launcher.monitor.liveness import is_running
    from launcher.monitor.summary import summarize
    from launcher.monitor.text import plain, show, table

    check_is_run(run)
    running = is_running(run)
    summary = summarize(read_history(run), running=running)
    if as_json:
        show(summary.model_dump_json(indent=2))
        return
    show(f"{plain(run)} is {summary.status}." if summary.status != "failed" else f"{plain(run)} has failed.")
    if summary.message:
        show(plain(summary.message, keep="\n"))
    show("\n" + table(list(facts(summary).items())))
