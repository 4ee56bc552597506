"""The requests to stop that are not signals: `pretrain stop`, and the Slurm job's time limit."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.files import writing
from launcher.launch.outcomes import Reason
from launcher.monitor import signatures
from launcher.slurm import Deadline, job_deadline

STOP_FILE = "stop"
_POLL_S = 0.5
_ASK_SLURM_EVERY_S = 120
"""Administrators can move a job's limit, so Slurm is also asked before acting on it."""


def request_stop(run: Path) -> None:
    signatures.check_ours(run / STOP_FILE, signatures.STOP, "Move it away, or send the job SIGTERM.")
    with writing(run / STOP_FILE):
        (run / STOP_FILE).write_text(secrets.token_hex(8))


def withdraw_stop(run: Path) -> None:
    with suppress(OSError):
        (run / STOP_FILE).unlink()


def listen_for_stops(
    run: Path,
    save_margin_s: float,
    stop: Callable[[Reason], None],
    out_of_time: Callable[[], None] = lambda: None,
) -> None:
    """Call `stop`, from a thread, since both the file system and Slurm can be slow to answer.

    One process of a job listens. It heeds only requests made from now on, and deletes none: an old
    one must not stop this start, and may still be meant for another job that holds the folder.
    """
    stale = _read_request(run)

    def listen() -> None:
        deadline: Deadline | None = None
        asked_at = 0.0
        while True:
            now = time.time()
            moments = [deadline.save_at, deadline.end_at] if deadline else []
            if now - asked_at > _ASK_SLURM_EVERY_S or any(asked_at <= each < now for each in moments):
                deadline, asked_at = job_deadline(save_margin_s) or deadline, now
            if _read_request(run) not in ("", stale):
                stop(Reason.REQUEST)
                return
            if deadline and now > deadline.save_at:
                stop(Reason.TIME_LIMIT)
            if deadline and now > deadline.end_at:
                out_of_time()
            time.sleep(_POLL_S)

    threading.Thread(target=listen, name="stop-listener", daemon=True).start()


def _read_request(run: Path) -> str:
    try:
        return (run / STOP_FILE).read_text(errors="replace")
    except OSError:
        return ""
