"""Whether a job is at work in a run's folder, from any machine that sees it."""

import time
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.lock import HEARTBEAT_S

SUPERVISOR_LOCK = ".supervisor"

_SILENCE_S = 4 * HEARTBEAT_S
_LAST_WORD_S = 10 * HEARTBEAT_S
_LONG_DEAD_S = 3600
"""More than any two clocks of a cluster differ."""


def is_running(run: Path) -> bool:
    """Rank 0 and the supervisor touch their locks every second. Locks that a killed job left lie still."""
    first = heartbeats(run)
    if time.time() - max(first.values(), default=0) > _LONG_DEAD_S:
        return False
    return bool(_next_heartbeats(run, first, _SILENCE_S))


def wait_for_end(run: Path) -> bool:
    """False if the locks were left by a job that had died before."""
    seen, lived = heartbeats(run), False
    while seen and (now := _next_heartbeats(run, seen, _LAST_WORD_S)) is not None:
        seen, lived = now, True
    return lived or not seen


def heartbeats(run: Path) -> dict[Path, float]:
    beats = {}
    for lock in (*run.glob(".lock-*"), *run.glob(f"{SUPERVISOR_LOCK}/.lock-*")):
        with suppress(OSError), lock.open("rb"):  # Opening makes NFS drop its cached attributes.
            beats[lock] = lock.stat().st_mtime
    return beats


def _next_heartbeats(run: Path, seen: dict[Path, float], patience_s: float) -> dict[Path, float] | None:
    """As soon as a lock is touched or all are gone. None if they lie still."""
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        time.sleep(0.1)
        now = heartbeats(run)
        if not now or now.items() - seen.items():
            return now
    return None
