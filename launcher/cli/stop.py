"""`pretrain stop`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import RunFolder
from launcher.cli.status import check_is_known, unidentified
from launcher.errors import InputError, PretrainError

if TYPE_CHECKING:
    from launcher.launch.queue import RunJobs

log = logging.getLogger(__name__)


def stop(
    run: RunFolder,
    wait: Annotated[bool, typer.Option(help="Return only when the run has saved and ended.")] = True,
) -> None:
    """Have a run save and stop, from any machine that sees its folder. A queued job is cancelled.

    Example: pretrain stop runs/7b
    """
    from launcher.checkpoint.store import committed, step_of
    from launcher.launch.queue import jobs_of
    from launcher.launch.stops import request_stop, withdraw_stop
    from launcher.monitor.liveness import heartbeats, wait_for_end
    from launcher.sweep.ledger import LEDGER

    if (run / LEDGER).exists():
        raise InputError(
            f"{run} holds a sweep. Stop that with Ctrl-C or TERM, or one of its trials with "
            f"`pretrain stop {run}/trial-NNN`."
        )
    jobs = jobs_of(run)
    check_is_known(run, jobs)
    if not heartbeats(run):
        print(f"Nothing is running in {run}.{_cancel(run, jobs)}{_advice(run, jobs)}")
        return
    # First, since a job that waits for the running one would start as soon as that has saved.
    cancelled = _cancel(run, jobs, only_pending=True)
    request_stop(run)
    if not wait:
        print(f"Asked {run} to save and stop.{cancelled}")
        return
    log.info("Asked %s to save and stop. Waiting for it.", run)
    ended = wait_for_end(run)
    withdraw_stop(run)
    saved = committed(run)
    where = f"Its newest checkpoint is of step {step_of(saved[-1])}." if saved else "It has no checkpoint."
    state = f"{run} is stopped." if ended else f"Nothing is running in {run}: its job died."
    jobs = jobs_of(run)
    print(f"{state} {where}{cancelled}{_cancel(run, jobs)}{_advice(run, jobs)}")


def _cancel(run: Path, jobs: "RunJobs | None", *, only_pending: bool = False) -> str:
    """Cancel the jobs that would start the run. Returns a sentence for each."""
    from launcher.slurm import ask

    said = ""
    for job in reversed(jobs.active) if jobs else []:
        if job.waits_for or not only_pending:
            if ask("scancel", job.id) is None:
                raise PretrainError(
                    f"Job {job.id} will still train {run}: `scancel {job.id}` failed. Try it."
                )
            said += f" Job {job.id}, which would have started it, is cancelled."
            if job.waits_for and job.preparing and ask("squeue", "--noheader", f"--jobs={job.preparing}"):
                outcome = "could not be" if ask("scancel", job.preparing) is None else "is"
                said += f" Its prepare job, {job.preparing}, {outcome} cancelled. Finished work is kept."
    return said


def _advice(run: Path, jobs: "RunJobs | None") -> str:
    """About the jobs that may start the run, but cannot be shown to."""
    from launcher.launch.events import read_events

    notes = unidentified(jobs)
    for last in read_events(run)[-1:]:
        if last.event == "requeue" and jobs is None:  # This machine does not reach Slurm.
            notes.append(f"Its job was requeued: `scancel {last.job}` keeps it from starting.")
    return "".join(f" {note}" for note in notes)
