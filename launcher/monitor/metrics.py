"""Send one stream of records to every sink, and format their values. docs/monitoring.md lists the names."""

import html
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from launcher.core.position import Position

Record = dict[str, float | None]
Samples = Sequence[Mapping[str, str]]

_LARGEST_LOSS = 700
"""Whose perplexity a float can hold."""


class Sink:
    """Each takes what it has a use for."""

    def begin(self, step: int, last_step: int) -> None:
        """Training goes on after `step`. What a restart or a rollback left of later steps is void."""

    def write(self, record: Record) -> None:
        """A step or an evaluation."""

    def samples(self, step: int, samples: Samples) -> None:
        """Text that the model wrote."""

    def system(self, record: Record) -> None:
        """Readings of all nodes. This alone is called from another thread."""

    def saved(self, step: int, stall_s: float) -> None:
        """A save held training up for that long."""

    def sync(self) -> None:
        """A checkpoint is about to be saved, so what was written must outlast a crash as it will."""

    def close(self, failed: bool) -> None:
        """This start is over."""


@dataclass
class Gauges:
    """What the training thread and the one that takes readings tell each other, without waiting."""

    step: int = 0
    memory: Record = field(default_factory=dict)


@dataclass(frozen=True)
class Metrics:
    sinks: Sequence[Sink]
    """Only rank 0 has any."""
    peak_tokens_per_s: float
    """What all ranks together would reach at their devices' peak rate."""
    gauges: Gauges = field(default_factory=Gauges)

    def begin(self, step: int, last_step: int) -> None:
        self.gauges.step = step
        for sink in self.sinks:
            sink.begin(step, last_step)

    def step(
        self,
        position: Position,
        *,
        batch_tokens: int,
        loss: float,
        grad_norm: float,
        lr: float,
        step_s: float,
        data_wait_s: float,
        epoch: float,
        loss_scale: float | None,
        skipped: bool,
        extra: Mapping[str, float],
    ) -> None:
        """A loss that is not a plain cross-entropy should come with its own `perplexity` in `extra`."""
        self.gauges.step = position.step
        if not self.sinks:
            return
        tokens_per_s = batch_tokens / step_s
        record: Record = {
            "step": position.step,
            "loss": loss,
            "perplexity": math.exp(loss) if loss < _LARGEST_LOSS else None,
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": position.tokens,
            "epoch": epoch,
            "tokens_per_s": tokens_per_s,
            "step_s": step_s,
            "data_wait_s": data_wait_s,
            "mfu": tokens_per_s / self.peak_tokens_per_s,
            **self.gauges.memory,
            **extra,
        }
        if loss_scale:
            record["loss_scale"] = loss_scale
        if skipped:
            record["skipped"] = True
        self._write(record)

    def evaluation(self, step: int, scores: Mapping[str, float], *, eval_s: float) -> None:
        self._write({"step": step, **scores, "eval_s": eval_s})

    def samples(self, step: int, samples: Samples) -> None:
        for sink in self.sinks:
            sink.samples(step, samples)

    def saved(self, step: int, *, stall_s: float) -> None:
        for sink in self.sinks:
            sink.saved(step, stall_s)

    def sync(self) -> None:
        for sink in self.sinks:
            sink.sync()

    def _write(self, record: Record) -> None:
        # JSON has neither NaN nor infinity.
        record = {
            key: value if value is None or math.isfinite(value) else None for key, value in record.items()
        }
        record["time"] = time.time()
        for sink in self.sinks:
            sink.write(record)


def plain(text: object, keep: str = "") -> str:
    """With escape codes, line breaks and other unprintable characters spelled out, except those to keep."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in str(text))


def show(text: str) -> None:
    """Print a result, also where the terminal's encoding lacks some of its letters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~!$]", r"\\\g<0>", plain(text))


def columns(samples: Samples) -> list[str]:
    return list(dict.fromkeys(name for sample in samples for name in sample))


def samples_table(samples: Samples) -> str:
    """HTML on one line, since TensorBoard would read what follows a blank line as Markdown."""

    def escaped(text: str) -> str:
        return html.escape(plain(text, keep="\n\t")).replace("\n", "&#10;")

    names = columns(samples)
    head = "".join(f"<th>{escaped(name)}</th>" for name in names)
    rows = (
        "".join(f"<td><pre>{escaped(sample.get(name, ''))}</pre></td>" for name in names)
        for sample in samples
    )
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def number(value: float | None, form: str = ".4g") -> str:
    return "not finite" if value is None else format(value, form)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def size(bytes_: float) -> str:
    return f"{bytes_ / 2**30:,.1f} GiB" if bytes_ >= 2**30 else f"{bytes_ / 2**20:,.1f} MiB"
