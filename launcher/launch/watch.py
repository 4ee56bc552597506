"""Tell a rank when to stop: on signals, `pretrain stop` and the job's time limit."""

import os
import secrets
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from launcher.core import files, heartbeat
from launcher.core.errors import EXIT_FAILED
from launcher.core.files import writing
from launcher.core.slurm import Deadline, job_deadline
from launcher.launch.policy import (
    QUIT_MESSAGE,
    Kind,
    Outcome,
    Reason,
    early_stop_message,
    highest_priority,
    node_folder,
)
from launcher.launch.processes import STOP_SIGNALS, descendants, is_alive, kill_all, launchers
from launcher.launch.watchdog import DONE, EXIT, Watchdog
from launcher.recipe.schema import Recipe

STOP_FILE = "stop"
_POLL_S = 0.5
_ASK_SLURM_EVERY_S = 120
"""Administrators can change a job's time limit, so it is polled, and read again just before it applies."""
_TICK_S = 0.1


class RankMonitor:
    """A rank's stop requests and its watchdog.

    Once training has begun, a stop request waits for the loop to save. Before that, and on a second Ctrl-C,
    `leave` is called at once. It runs in a thread, and must not return.
    """

    def __init__(self, recipe: Recipe, rank: int, leave: Callable[[Outcome], NoReturn]) -> None:
        self.stop_requested = False
        self.reason: Reason | None = None
        self.has_stepped = False
        self._rank, self._leave, self._run = rank, leave, Path(recipe.output)
        self._training = False
        self._status: int | None = None
        self._launchers = launchers()
        self._watchdog = Watchdog(rank, self._run, recipe.recovery.hang_timeout_s)
        self._signals = self._catch_signals()
        threading.Thread(target=self._listen, name="watch", daemon=True).start()
        if rank == 0 and node_folder() is None:
            listen_for_stops(self._run, recipe.slurm.save_margin_s, self._stop)

    def begin(self, phase: str, step: int | None = None) -> None:
        self._training |= phase == "compile"
        self.has_stepped |= phase == "step"  # The first step is `compile`.
        self._watchdog.beat(phase, step or 0)

    def end(self, status: int) -> None:
        """Start the time limit on exiting. A rank that exceeds it is ended with this status."""
        self._status = status
        self._watchdog.beat(EXIT, 0)

    def await_daemon(self) -> None:
        """Lift the limit on exiting, for a rank that ended cleanly and waits for the daemon to kill it."""
        self._watchdog.beat(DONE, 0)

    def exit_now(self, status: int) -> NoReturn:
        """Exit without clean-up, which would wait for collectives that other ranks may never finish."""
        self.end(status)
        kill_all(descendants(os.getpid()))
        os._exit(status)

    def _stop(self, reason: Reason) -> None:
        self.reason = highest_priority([self.reason, reason])
        self.stop_requested = True

    def _catch_signals(self) -> int:
        def handle(number: int, frame: FrameType | None) -> None:
            self._stop(Reason[signal.Signals(number).name])

        def restore_in_child() -> None:
            signal.set_wakeup_fd(-1)
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)

        # A Python handler waits for the main thread, which may sit in a collective. The pipe does not.
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.register_at_fork(after_in_child=restore_in_child)
        return reading

    def _listen(self) -> None:
        folder, interrupts = node_folder(), 0
        while True:
            ready = select.select([self._signals], [], [], _TICK_S)[0]
            for number in os.read(self._signals, 64) if ready else b"":
                if number == signal.SIGINT:
                    interrupts += 1
                if number in STOP_SIGNALS:
                    self._stop(Reason[signal.Signals(number).name])
            if folder:
                with suppress(OSError, ValueError):
                    self._stop(Reason((folder / STOP_FILE).read_text()))
            elif self._launchers is None or not all(map(is_alive, self._launchers)):
                self._stop(Reason.ORPHANED)

            self._watchdog.show_progress(heartbeat.count())
            if self._watchdog.wants_exit:
                self.exit_now(EXIT_FAILED if self._status is None else self._status)
            if self._status is None and interrupts > 1:
                self._interrupt(QUIT_MESSAGE)
            if self._status is None and self.stop_requested and not self._training:
                self._interrupt(early_stop_message(self._run, self.reason))

    def _interrupt(self, message: str) -> NoReturn:
        self._leave(Outcome(kind=Kind.INTERRUPTED, rank=self._rank, reason=self.reason, message=message))


def request_stop(run: Path) -> None:
    files.check_ours(run / STOP_FILE, files.STOP, "Move it away, or send the job SIGTERM.")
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
    """Call `stop` on `pretrain stop` or the time limit. A thread polls, since disks and Slurm can be slow.

    One process of a job listens. It obeys only requests made from now on, and deletes none: an old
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
