"""Progress of a preparation, as plain lines: ranks write to log files, not to a terminal."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

_INTERVAL_S = 5.0
_held_locks: list[Path] = []


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def shown_on(lock: Path) -> Iterator[None]:
    """Meanwhile, progress touches the lock, so that those who wait for it can tell slow from stuck."""
    _held_locks.append(lock)
    try:
        touch_locks()
        yield
    finally:
        _held_locks.remove(lock)


def touch_locks() -> None:
    for lock in _held_locks:
        with suppress(OSError):
            os.utime(lock)


class Progress:
    def __init__(self, label: str, unit: str, total: int | None = None, done: int = 0) -> None:
        self._label, self._unit, self._total = label, unit, total
        self._about = ""
        self._done = self._done_before = done
        self._started = self._shown = time.monotonic()

    def expect(self, total: int | None) -> None:
        """Set a total that is only an estimate."""
        self._total, self._about = total, "about "

    def add(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._shown < _INTERVAL_S:
            return
        self._shown = now
        touch_locks()
        rate = (self._done - self._done_before) / (now - self._started)
        total = left = ""
        if self._total and self._total > self._done and rate:
            total = f" of {self._about}{self._total:,}"
            left = f", {timedelta(seconds=round((self._total - self._done) / rate))} left"
        say(f"{self._label}: {self._done:,}{total} {self._unit}, {rate:,.0f} a second{left}")
