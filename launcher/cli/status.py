"""`pretrain status`."""

from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import RunFolder
from launcher.errors import InputError

if TYPE_CHECKING:
    from launcher.launch.queue import QueuedJob, RunJobs


def status(
    run: RunFolder,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the keys of summary.json, as of now.")
    ] = False,
) -> None:
    """Say whether a run is queued, running, stopped, failed or finished, and how far it has come.

    Example: pretrain status runs/7b
    """
    from launcher.launch.queue import jobs_of
    from launcher.monitor.facts import facts
    from launcher.monitor.history import read_history
    from launcher.monitor.liveness import is_running
    from launcher.monitor.summary import summarize
    from launcher.monitor.text import plain, show, table

    running = is_running(run)
    jobs = None if running else jobs_of(run)
    check_is_known(run, jobs)
    summary = summarize(read_history(run), running=running)
    if as_json:
        show(summary.model_dump_json(indent=2))
        return
    state = "has failed" if summary.status == "failed" else f"is {summary.status}"
    notes = [summary.message] if summary.message else []
    if running:
        notes += _launch_notice(run)
    elif jobs and jobs.active:
        job = jobs.active[0]
        state = f"is {'queued' if job.waits_for else 'starting'}, as job {job.id}"
        state += f" ({job.waits_for})" if job.waits_for not in (None, "None") else ""
        # The notes of a job that has yet to launch would be about an earlier one.
        notes = notes + _launch_notice(run) if job.last_event else _mismatch(job)
    elif jobs:
        notes += _why_not_queued(run) + unidentified(jobs)
    show(plain("\n".join([f"{run} {state}.", *notes]), keep="\n"))
    show("\n" + table(list(facts(summary).items())))


def check_is_known(run: Path, jobs: "RunJobs | None") -> None:
    """A job that plain sbatch has queued makes the run's folder only when it starts."""
    from launcher.monitor.history import check_is_run

    try:
        if not (jobs and jobs.active):
            check_is_run(run)
    except InputError as error:
        raise InputError("\n".join([str(error), *unidentified(jobs)])) from None


def unidentified(jobs: "RunJobs | None") -> list[str]:
    if not (jobs and jobs.unidentified):
        return []
    return [
        f"These jobs from plain sbatch may be for this run, but Slurm does not show their recipes: "
        f"{', '.join(jobs.unidentified)}. `scancel JOB` cancels one."
    ]


def _launch_notice(run: Path) -> list[str]:
    """What the job that is at work said of its resources."""
    from launcher.launch.events import read_events

    bounds = [each for each in read_events(run) if each.event in ("launch", "stop", "finish", "give_up")]
    return [last.message for last in bounds[-1:] if last.event == "launch" and last.message]


def _mismatch(job: "QueuedJob") -> list[str]:
    from launcher.cli.mismatch import describe_mismatch
    from launcher.launch.job_details import job_details

    if job.is_submitted or not job.arguments or (details := job_details(job.id)) is None:
        return []
    loaded = job.load()
    with chdir(job.folder), loaded.locating():
        notice = describe_mismatch(loaded.recipe, job.id, details, job.arguments, is_here=False)
    return [notice] if notice else []


def _why_not_queued(run: Path) -> list[str]:
    from launcher.launch.events import read_events
    from launcher.launch.frozen import latest_job

    events = read_events(run)
    latest = latest_job(run)
    if latest and not any(each.job == latest[0] or each.time > latest[1].stat().st_mtime for each in events):
        return [_why_never_trained(latest[0], run / "logs")]
    if events and events[-1].event == "requeue":
        return [f"Job {events[-1].job} has since left the queue. To resume the run, submit it again."]
    return []


def _why_never_trained(job: str, logs: Path) -> str:
    if (own := logs / f"slurm-{job}.out").exists():
        return f"Job {job} ended before it could train. See {own}."
    if any(logs.glob("prepare-*.out")):
        return f"Job {job} was cancelled, as it is if preparing the data fails. See {logs}/prepare-*.out."
    return f"Job {job} was cancelled, or ended before it could open its log in {logs}."
