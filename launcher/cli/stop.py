"""`pretrain stop`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def stop(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    wait: Annotated[bool, typer.Option(help="Return only when the run has saved and ended.")] = True,
) -> None:
    """Have a run save and stop, from any machine that sees its folder. A Slurm job is not requeued.

    Example: pretrain stop runs/7b
    """
    from launcher.checkpoint.store import committed, step_of
    from launcher.errors import InputError
    from launcher.launch.events import read_events
    from launcher.launch.stops import request_stop, withdraw_stop
    from launcher.monitor.liveness import heartbeats, wait_for_end

    if not run.is_dir():
        raise InputError(f"{run} is not a folder. Give the folder of a run: its recipe's `output`.")
    if not heartbeats(run):
        last = read_events(run)[-1:]
        queued = f" Its job was requeued: `scancel {last[0].job}` keeps it from starting." if last else ""
        print(f"Nothing is running in {run}.{queued if last and last[0].event == 'requeue' else ''}")
        return
    request_stop(run)
    if not wait:
        print(f"Asked {run} to save and stop.")
        return
    log.info("Asked %s to save and stop. Waiting for it.", run)
    ended = wait_for_end(run)
    withdraw_stop(run)
    saved = committed(run)
    where = f"Its newest checkpoint is of step {step_of(saved[-1])}." if saved else "It has no checkpoint."
    print(f"{run} is stopped. {where}" if ended else f"Nothing is running in {run}: its job died. {where}")
