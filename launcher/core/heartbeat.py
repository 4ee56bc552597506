"""Count the work that this process has done, so that the watchdog can tell slow from hung.

Report only finite work, such as a micro-batch or a piece of a checkpoint. A loop that polls or retries
must not report, or it could hang unnoticed.
"""

from collections import deque
from collections.abc import Callable

_count = 0
# Bounded, because nobody reads the count in a run that has no watchdog.
_queued: deque[Callable[[], bool]] = deque(maxlen=1024)


def advance() -> None:
    """Report a piece of work that is done. Any thread may call this."""
    global _count
    _count += 1


def advance_when(is_done: Callable[[], bool]) -> None:
    """Report work that is queued on a device. `count` calls `is_done`, which must not block."""
    _queued.append(is_done)


def count() -> int:
    """Return a number that changes whenever work has been done. Only one thread may call this."""
    while _queued and _queued[0]():
        _queued.popleft()
        advance()
    return _count
