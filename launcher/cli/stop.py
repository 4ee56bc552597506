"""`pretrain stop`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import RunFolder
from launcher.errors import InputError, PretrainError

log = logging.getLogger(__name__)


def stop(
    run: RunFolder,
    wait: Annotated[bool, typer.Option(help="Return only when the run has saved and ended.")] = True,
) -> None:
    """Have a run save and stop, from any machine that sees its folder. A queued job is cancelled.

    Example: pretrain stop runs/7b
    """
    from launcher.checkpoint.store import committed, step_of
    from launcher.launch.stops import request_stop, withdraw_stop
    from launcher.monitor.history import check_is_run
    from launcher.monitor.liveness import heartbeats, wait_for_end
    from launcher.sweep.ledger import LEDGER

    if (run / LEDGER).exists():
        raise InputError(
            f"{run} holds a sweep. Stop that with Ctrl-C or TERM, or one of its trials with "
            f"`pretrain stop {run}/trial-NNN`."
        )
    check_is_run(run)
    if not heartbeats(run):
        print(f"Nothing is running in {run}.{_keep_from_starting(run)}")
        return
    request_stop(run)
    if not wait:
        # A killed job has left its locks, and Slurm may have requeued it.
        print(f"Asked {run} to save and stop.{_keep_from_starting(run, only_pending=True)}")
        return
    log.info("Asked %s to save and stop. Waiting for it.", run)
    ended = wait_for_end(run)
    withdraw_stop(run)
    saved = committed(run)
    where = f"Its newest checkpoint is of step {step_of(saved[-1])}." if saved else "It has no checkpoint."
    state = f"{run} is stopped." if ended else f"Nothing is running in {run}: its job died."
    print(f"{state} {where}{_keep_from_starting(run)}")


def _keep_from_starting(run: Path, *, only_pending: bool = False) -> str:
    """Cancels the job that `pretrain submit` queued. Returns a sentence to add, or nothing."""
    from launcher.launch.events import read_events
    from launcher.launch.queue import submitted_job
    from launcher.slurm import ask

    job = submitted_job(run)
    if job and job.is_active and (job.waits_for or not only_pending):
        if ask("scancel", job.id) is None:
            raise PretrainError(f"Job {job.id} will still train {run}: `scancel {job.id}` failed. Try it.")
        return f" Job {job.id}, which would have started it, is cancelled."
    # Nothing shows that a job of sbatch's is still this run's, so that is for the user to judge.
    for last in read_events(run)[-1:]:
        if last.event == "requeue" and not (job and job.id == last.job):
            return f" Its job was requeued: `scancel {last.job}` keeps it from starting."
    return ""
