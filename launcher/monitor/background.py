"""A sink in a thread of its own. If it raises or blocks, that costs one warning and no training time."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from launcher.monitor.metrics import Record, Samples, Sink

log = logging.getLogger(__name__)

PATIENCE_S = 45.0
"""How long one call may take, and how long the end of a start waits for all that are left."""
HASTE_S = 3.0
"""How long a failed start waits, since its restart waits too."""
_MOST_WAITING = 10_000


class Background(Sink):
    def __init__(self, name: str, make: Callable[[], Sink], every: int) -> None:
        """Passes on each `every`th step, skipped steps, the last one, and all else."""
        self._name, self._every, self._last_step = name, every, 0
        self._calls: queue.SimpleQueue[Callable[[Sink], None] | None] = queue.SimpleQueue()
        self._busy_since: float | None = time.monotonic()
        self._first_warning = threading.Lock()
        self._thread = threading.Thread(target=self._serve, args=(make,), name=name, daemon=True)
        self._thread.start()

    def begin(self, step: int, last_step: int) -> None:
        self._last_step = last_step
        self._send(lambda sink: sink.begin(step, last_step))

    def write(self, record: Record) -> None:
        step = record["step"] or 0
        if step % self._every == 0 or step == self._last_step or "skipped" in record or "loss" not in record:
            self._send(lambda sink: sink.write(record))

    def samples(self, step: int, samples: Samples) -> None:
        self._send(lambda sink: sink.samples(step, samples))

    def system(self, record: Record) -> None:
        self._send(lambda sink: sink.system(record))

    def sync(self) -> None:
        self._send(lambda sink: sink.sync())

    def close(self, failed: bool) -> None:
        self._calls.put(lambda sink: sink.close(failed))
        self._calls.put(None)
        if not self._is_stuck():
            self._thread.join(HASTE_S if failed else PATIENCE_S)
        if self._thread.is_alive() and not failed:
            self._warn("does not answer, and is left behind")

    def _send(self, call: Callable[[Sink], None]) -> None:
        if not self._thread.is_alive():
            return
        is_full = self._calls.qsize() >= _MOST_WAITING
        if is_full or self._is_stuck():
            self._warn("does not answer, and training does not wait for it")
        if not is_full:
            self._calls.put(call)

    def _is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > PATIENCE_S

    def _serve(self, make: Callable[[], Sink]) -> None:
        try:
            sink = make()
            self._busy_since = None
            while call := self._calls.get():
                self._busy_since = time.monotonic()
                call(sink)
                self._busy_since = None
        except Exception as error:
            log.debug("%s failed.", self._name, exc_info=True)
            said = str(error).strip().partition("\n")[0]
            self._warn(f"failed ({type(error).__name__}: {said}), so training goes on without it")

    def _warn(self, trouble: str) -> None:
        if self._first_warning.acquire(blocking=False):
            log.warning("%s %s. metrics.jsonl has every step.", self._name, trouble)
