"""A rank's side of supervision: it hears requests to stop, and tells its watchdog what it is doing."""

import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from launcher import heartbeat
from launcher.errors import EXIT_FAILED
from launcher.launch.outcomes import (
    QUIT_MESSAGE,
    Kind,
    Outcome,
    Reason,
    early_stop_message,
    node_folder,
    weightiest,
)
from launcher.launch.processes import STOP_SIGNALS, descendants, is_alive, kill_all, launchers
from launcher.launch.stops import STOP_FILE, listen_for_stops
from launcher.launch.watchdog import DONE, EXIT, Watchdog
from launcher.recipe.schema import Recipe

_TICK_S = 0.1


class Watch:
    """From the first step on, a request to stop waits for the loop. Before it there is nothing to save,
    so `leave` is called, as it is for a second Ctrl-C. `leave` runs in a thread, and must not return.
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
        """The outcome is known. A rank that now takes too long to exit is ended with this status."""
        self._status = status
        self._watchdog.beat(EXIT, 0)

    def await_keeper(self) -> None:
        """Lifts that limit, for a rank that ended in order and that its keeper will end with the others."""
        self._watchdog.beat(DONE, 0)

    def exit_now(self, status: int) -> NoReturn:
        """Shutting down in order would wait for collectives that the other ranks may never finish."""
        self.end(status)
        kill_all(descendants(os.getpid()))
        os._exit(status)

    def _stop(self, reason: Reason) -> None:
        self.reason = weightiest([self.reason, reason])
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
                if number in STOP_SIGNALS:
                    interrupts += number == signal.SIGINT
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
