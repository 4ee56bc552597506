"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import logging
import statistics
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from launcher.monitor.metrics import Record, Samples, Sink
from launcher.monitor.text import number, plain, size

log = logging.getLogger(__name__)

_REFRESH_S = 0.5
_LONGEST_TEXT = 200
# Shown in a form of their own, or left to the files. Any other metric is appended to the line.
_KNOWN = {
    *("step", "time", "loss", "perplexity", "grad_norm", "lr", "tokens", "epoch", "tokens_per_s", "step_s"),
    *("data_wait_s", "mfu", "rss_bytes", "peak_tensor_bytes", "skipped", "eval_loss", "eval_s"),
    *("peak_reserved_bytes", "allocator_retries"),
}


class ConsoleSink(Sink):
    def __init__(self, every: int) -> None:
        self._every, self._first_step, self._last_step, self._refreshed_at = every, 0, 0, 0.0
        self._recent: deque[Record] = deque(maxlen=50)
        self._bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            disable=not sys.stderr.isatty(),
            refresh_per_second=1 / _REFRESH_S,
            redirect_stdout=False,
            expand=True,
        )
        self._task = self._bar.add_task("starting")

    def begin(self, step: int, last_step: int) -> None:
        self._first_step, self._last_step = step + 1, last_step
        self._bar.update(self._task, completed=step, total=last_step)
        with suppress(OSError):
            self._bar.start()
            if not self._bar.disable:
                self._bar.console.show_cursor()  # A killed rank would leave it hidden.

    def write(self, record: Record) -> None:
        step = int(record["step"] or 0)
        if "loss" not in record:
            loss = number(record.get("eval_loss"), ".4f")
            log.info("step %d/%d  validation loss %s%s", step, self._last_step, loss, _others(record))
            return
        self._recent.append(record)
        if step % self._every == 0 or step in (self._first_step, self._last_step):
            # Under a bar, the line still reaches the rank's log file.
            level = logging.INFO if self._bar.disable else logging.DEBUG
            log.log(level, "step %d/%d  %s", step, self._last_step, self._describe(in_full=True))
        if not self._bar.disable and time.monotonic() - self._refreshed_at > _REFRESH_S:
            self._refresh()

    def samples(self, step: int, samples: Samples) -> None:
        for sample in samples:
            parts = (f"{plain(name)} {text[:_LONGEST_TEXT]!r}" for name, text in sample.items())
            log.info("step %d/%d  %s", step, self._last_step, "  ".join(parts))

    def close(self, failed: bool) -> None:
        if not self._bar.disable:
            if self._recent:
                self._refresh()
            with suppress(OSError):  # The terminal may be gone.
                self._bar.stop()

    def _refresh(self) -> None:
        self._refreshed_at = time.monotonic()
        self._bar.update(self._task, completed=self._recent[-1]["step"], description=self._describe())

    def _describe(self, *, in_full: bool = False) -> str:
        record = self._recent[-1]
        # The median leaves out the step that compiled.
        step_s = statistics.median_low(recent["step_s"] or 0 for recent in self._recent)
        rate = statistics.median_high(recent["tokens_per_s"] or 0 for recent in self._recent)
        left = timedelta(seconds=round(step_s * (self._last_step - (record["step"] or 0))))
        learning = f"loss {number(record['loss'], '.4f')}  lr {number(record['lr'], '.2e')}"
        speed = f"{rate:,.0f} tokens/s"
        if in_full:
            learning += f"  grad norm {number(record['grad_norm'], '.3g')}{_others(record)}"
            speed += f"  MFU {statistics.median_high(recent['mfu'] or 0 for recent in self._recent):.0%}"
            if memory := record.get("peak_tensor_bytes") or record.get("rss_bytes"):
                speed += f"  {size(memory)}"
            if reserved := record.get("peak_reserved_bytes"):
                speed += f" ({size(reserved)} reserved)"
        return f"{learning}  {speed}  {left} left"


def _others(record: Record) -> str:
    by_source = [name for name in record if name.startswith("eval_loss/")]
    hidden = _KNOWN.union(by_source if len(by_source) == 1 else [])
    return "".join(
        f"  {plain(name.removeprefix('eval_'))} {number(value)}"
        for name, value in record.items()
        if name not in hidden
    )
