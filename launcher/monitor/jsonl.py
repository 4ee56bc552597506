"""The run's own record: metrics.jsonl and samples.jsonl hold each step once, also after a resume."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.monitor.lines import Line, LineFile, lines_after
from launcher.monitor.metrics import Record, Samples, Sink
from launcher.monitor.timeline import Lost, Save, Timeline

METRICS, SAMPLES, SYSTEM = "metrics.jsonl", "samples.jsonl", "system.jsonl"
_LOST_POINTS = 100


class JsonlSink(Sink):
    def __init__(self, run: Path, timeline: Timeline) -> None:
        self._metrics, self._samples, self._system = (
            LineFile(run / name) for name in (METRICS, SAMPLES, SYSTEM)
        )
        self._timeline = timeline

    def begin(self, step: int, last_step: int) -> None:
        dropped, kept_bytes = lines_after(self._metrics.path, step, _is_ours)
        if dropped:
            self._timeline.add(_lost(step, dropped))
        self._metrics.cut(kept_bytes, _is_ours)
        self._samples.cut(lines_after(self._samples.path, step, _is_ours)[1], _is_ours)

    def write(self, record: Record) -> None:
        self._metrics.append(record)

    def samples(self, step: int, samples: Samples) -> None:
        self._samples.append({"step": step, "samples": [dict(each) for each in samples], "time": time.time()})

    def system(self, record: Record) -> None:
        self._system.append({name: value for name, value in record.items() if "/" not in name})

    def saved(self, step: int, stall_s: float) -> None:
        self._timeline.add(Save(step=step, stall_s=stall_s))

    def sync(self) -> None:
        for file in (self._metrics, self._samples, self._timeline):
            file.sync()

    def close(self, failed: bool) -> None:
        for file in (self._metrics, self._samples, self._system):
            file.close()


def _is_ours(line: Line) -> bool:
    """A script may append lines of its own, such as a checkpoint's scores on a benchmark."""
    return "step" in line and "time" in line and not line.keys().isdisjoint(("loss", "eval_s", "samples"))


def _lost(step: int, dropped: Sequence[Line]) -> Lost:
    steps = [line for line in dropped if "loss" in line]
    stride = len(steps) // _LOST_POINTS + 1
    return Lost(
        time=_number(dropped[-1].get("time")) or time.time(),
        step=step,
        steps=len(steps),
        lost_s=sum(_number(line.get(key)) or 0 for line in dropped for key in ("step_s", "eval_s")),
        losses=[(line["step"], _number(line["loss"])) for line in steps[::-stride][::-1]],
    )


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < float("inf") else None
