"""`pretrain status`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import RunFolder


def status(
    run: RunFolder,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the keys of summary.json, as of now.")
    ] = False,
) -> None:
    """Say whether a run is queued, running, stopped, failed or finished, and how far it has come.

    Example: pretrain status runs/7b
    """
    from launcher.launch.queue import submitted_job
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
    state = "has failed" if summary.status == "failed" else f"is {summary.status}"
    notes = [summary.message] if summary.message else []
    if not running and (job := submitted_job(run)):
        if job.is_active:
            state = f"is {'queued' if job.waits_for else 'starting'}, as job {job.id}"
            state += f" ({job.waits_for})" if job.waits_for not in (None, "None") else ""
            notes = notes if job.last_event else []  # They would be about an earlier job.
        elif job.last_event == "requeue":
            notes.append(f"Job {job.id} has since left the queue. To resume the run, submit it again.")
        elif job.last_event is None:
            notes.append(_why_never_trained(job.id, run / "logs"))
    show(plain("\n".join([f"{run} {state}.", *notes]), keep="\n"))
    show("\n" + table(list(facts(summary).items())))


def _why_never_trained(job: str, logs: Path) -> str:
    if (own := logs / f"slurm-{job}.out").exists():
        return f"Job {job} ended before it could train. See {own}."
    if any(logs.glob("prepare-*.out")):
        return f"Job {job} was cancelled, as it is if preparing the data fails. See {logs}/prepare-*.out."
    return f"Job {job} was cancelled, or ended before it could open its log in {logs}."
