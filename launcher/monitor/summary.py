"""Summarise a run, as summary.json and in words. docs/monitoring.md lists the public keys."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from launcher.monitor.history import History, validation_ids
from launcher.monitor.metrics import duration, number, size
from launcher.monitor.timeline import (
    EndEntry,
    Entry,
    LostEntry,
    Rollback,
    SaveEntry,
    SlowEntry,
    StartEntry,
    TrainEntry,
)

Span = tuple[float, float]

_LONGEST_LAUNCH_S = 600
"""A start that follows a supervisor's last line later than this is taken to be someone else's."""
SUMMARY = "summary.json"
Status = Literal["running", "stopped", "failed", "finished"]

_RECENT_STEPS = 100
TIME_PARTS = {
    "useful_s": "useful steps",
    "startup_s": "start-up",
    "evaluation_s": "evaluation",
    "save_s": "saves",
    "lost_s": "lost work",
    "recovery_s": "recovery",
    "other_s": "other",
}


class Goodput(BaseModel):
    """The parts add up to `total_s`, the time in which the run held its machines."""

    share: float
    total_s: float
    useful_s: float
    startup_s: float
    evaluation_s: float
    save_s: float
    lost_s: float
    recovery_s: float
    other_s: float
    lost_steps: int
    idle_s: float
    """Between jobs: in the queue, or waiting for someone to resume. It is no part of the total."""


@dataclass(frozen=True)
class _Life:
    """One start, from its process's creation to its last sign of life."""

    began: float
    ended: float
    loops: Sequence[TrainEntry]
    orderly: bool

    @property
    def startup_s(self) -> float:
        """Never below zero, though this node's clock be behind that of the one before."""
        return max(0, (self.loops[0].time if self.loops else self.ended) - self.began)


def account(history: History, *, running: bool) -> Goodput | None:
    """None for a run that has never started."""
    steps, evaluations = history.steps, history.evaluations
    signs = np.sort(np.concatenate([steps["time"], evaluations["time"], [e.time for e in history.timeline]]))
    lives = list(_lives(history.timeline, signs))
    if not lives:
        return None
    jobs = list(_jobs(history, lives))
    held = _union([*jobs, *((life.began, life.ended) for life in lives)])
    total_s = sum(end - start for start, end in held)

    # The next start will drop what a dead one did after its last checkpoint.
    kept = math.inf if running or lives[-1].orderly else history.checkpoint_step or 0
    step_s, eval_s = np.nan_to_num(steps["step_s"]), np.nan_to_num(evaluations["eval_s"])
    useful = (steps["step"] <= kept) & (steps["skipped"] != 1)
    evaluation_s = eval_s[evaluations["step"] <= kept].sum()
    lost_s = sum(each.lost_s for each in history.lost) + step_s[~useful].sum() + eval_s.sum() - evaluation_s

    # A start's first step also compiles. What it takes beyond a usual step is start-up.
    firsts = [row for life in lives for row in _first_row(history, life) if useful[row]]
    compile_s = (step_s[firsts] - np.median(step_s)).clip(min=0).sum() if firsts else 0.0
    startup_s = compile_s + sum(life.startup_s for life in lives)
    # A supervisor's own start-up, and launches that no start came of.
    for began, ended in jobs:
        startup_s += min([ended, *(max(life.began, began) for life in lives if life.ended > began)]) - began

    recovery_s = sum(loop.time - _last_before(signs, loop.time) for life in lives for loop in life.loops[1:])
    for life, following in zip(lives, [*(each.began for each in lives[1:]), math.inf], strict=True):
        if not life.orderly:
            recovery_s += sum(
                min(end, following) - life.ended for start, end in jobs if start <= life.ended < end
            )

    parts = {
        "useful_s": step_s[useful].sum() - compile_s,
        "startup_s": startup_s,
        "evaluation_s": evaluation_s,
        "save_s": sum(each.stall_s for each in history.entries(SaveEntry)),
        "lost_s": lost_s,
        "recovery_s": recovery_s,
    }
    # The clocks of two nodes may differ by more than is left over.
    total_s = max(total_s, sum(parts.values()))
    parts |= {
        "other_s": total_s - sum(parts.values()),
        "total_s": total_s,
        "idle_s": max(0, held[-1][1] - held[0][0] - total_s),
    }
    return Goodput(
        share=round(parts["useful_s"] / total_s, 4) if total_s else 0,
        lost_steps=sum(each.steps for each in history.lost) + int((~useful).sum()),
        **{name: round(float(seconds), 3) for name, seconds in parts.items()},
    )


def _lives(timeline: Sequence[Entry], signs: np.ndarray) -> Iterator[_Life]:
    starts: list[tuple[float, list[Entry]]] = []
    latest = -math.inf
    for entry in timeline:
        if isinstance(entry, StartEntry):
            # A process may have waited for the one before it to let go of the folder.
            starts.append((max(entry.time, latest), []))
        elif starts and not isinstance(entry, LostEntry):
            starts[-1][1].append(entry)
        latest = max(latest, entry.time)
    for index, (began, entries) in enumerate(starts):
        following = starts[index + 1][0] if index + 1 < len(starts) else math.inf
        ended = max([began, _last_before(signs, following), *(entry.time for entry in entries)])
        orderly = any(isinstance(entry, EndEntry) and entry.status != "failed" for entry in entries)
        yield _Life(began, ended, [entry for entry in entries if isinstance(entry, TrainEntry)], orderly)


def _last_before(signs: np.ndarray, moment: float) -> float:
    index = np.searchsorted(signs, moment)
    return float(signs[index - 1]) if index else -math.inf


def _first_row(history: History, life: _Life) -> list[int]:
    """Of the step that this start trained first, unless it has been dropped since."""
    if not life.loops:
        return []
    steps, first = history.steps, life.loops[0].step + 1
    row = int(np.searchsorted(steps["step"], first))
    until = life.loops[1].time if len(life.loops) > 1 else life.ended
    is_own = row < len(steps) and steps["step"][row] == first and life.began <= steps["time"][row] <= until
    return [row] * bool(is_own)


def _jobs(history: History, lives: Sequence[_Life]) -> Iterator[Span]:
    """When a supervisor was at work, which includes noticing faults and restarting."""
    events = history.events
    launches = [index for index, event in enumerate(events) if event.get("event") == "launch"]
    for index, following in zip(launches, [*launches[1:], len(events)], strict=False):
        began, last = events[index]["time"], events[following - 1]
        ended, limit = last["time"], events[following]["time"] if following < len(events) else math.inf
        if last.get("event") in ("launch", "restart"):  # It is still at work, or was killed.
            limit = min(limit, ended + _LONGEST_LAUNCH_S)
            ended = next((life.ended for life in lives if ended <= life.began < limit), ended)
        # A launch that found the run finished spent nothing on it.
        if last.get("event") != "finish" or any(began <= life.ended <= ended for life in lives):
            yield began, max(began, ended)


def _union(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


class Summary(BaseModel):
    format_version: int = 1
    status: Status
    message: str | None
    step: int
    last_step: int | None
    tokens: int
    skipped_steps: int
    parameters: int | None
    ranks: int | None
    device: str | None
    loss: float | None
    eval_loss: float | None
    best_step: int | None
    best_eval_loss: float | None
    stopped_early: bool
    tokens_per_s: float | None
    planned_tokens_per_s: float | None = None
    slow: str | None = None
    """Where the time goes, if the latest start is far slower than its plan."""
    mfu: float | None
    left_s: float | None
    checkpoint_step: int | None
    restarts: int
    rollbacks: list[Rollback]
    peak_tensor_bytes: int | None
    planned_peak_tensor_bytes: int | None
    peak_reserved_bytes: int | None = None
    planned_peak_reserved_bytes: int | None = None
    allocator_retries: int | None = None
    goodput: Goodput | None
    time: float | None
    """Of the last sign of life."""


def summarize(history: History, *, running: bool) -> Summary:
    steps, starts, loops = history.steps, history.entries(StartEntry), history.entries(TrainEntry)
    last = history.timeline[-1] if history.timeline else None
    end = last if isinstance(last, EndEntry) and last.step is not None else None
    status, message = ("running", None) if running else _outcome(history)
    step = int(steps.last("step") or (loops[-1].step if loops else history.checkpoint_step or 0))
    step = end.step if end and end.step is not None else step
    last_step, step_s = loops[-1].last_step if loops else None, _recent(history, "step_s")
    best_step, best_loss = (end.best_step, end.best_eval_loss) if end else _best(history)
    times = [
        steps.last("time"),
        last.time if last else None,
        *(event["time"] for event in history.events[-1:]),
    ]
    return Summary(
        status=status,
        message=message,
        step=step,
        last_step=last_step,
        tokens=(end and end.tokens) or int(steps.last("tokens") or 0),
        skipped_steps=(end and end.skipped_steps) or int((steps["skipped"] == 1).sum()),
        parameters=starts[-1].parameters if starts else None,
        ranks=starts[-1].ranks if starts else None,
        device=starts[-1].device if starts else None,
        loss=steps.last("loss"),
        eval_loss=history.evaluations.last("eval_loss"),
        best_step=best_step,
        best_eval_loss=best_loss,
        stopped_early=bool(end and end.stopped_early),
        tokens_per_s=_recent(history, "tokens_per_s"),
        planned_tokens_per_s=starts[-1].planned_tokens_per_s if starts else None,
        slow=_slow(history),
        mfu=_recent(history, "mfu"),
        left_s=(last_step - step) * step_s if last_step and step_s and status != "finished" else None,
        checkpoint_step=history.checkpoint_step,
        # The supervisor also knows of starts that died before they could write a line.
        restarts=max(len(starts) - 1, sum(event.get("event") == "restart" for event in history.events)),
        rollbacks=history.rollbacks,
        peak_tensor_bytes=_memory(history, "peak_tensor_bytes"),
        planned_peak_tensor_bytes=starts[-1].planned_peak_tensor_bytes if starts else None,
        peak_reserved_bytes=_memory(history, "peak_reserved_bytes"),
        planned_peak_reserved_bytes=starts[-1].planned_peak_reserved_bytes if starts else None,
        allocator_retries=_memory(history, "allocator_retries"),
        goodput=account(history, running=running),
        time=max(filter(None, times), default=None),
    )


def _memory(history: History, name: str) -> int | None:
    """The worst rank's, from the latest start that ended with one. Until then, rank 0's."""
    found = [history.steps.last(name), *(getattr(each, name) for each in history.entries(EndEntry))]
    return next((int(each) for each in reversed(found) if each is not None), None)


def _outcome(history: History) -> tuple[Status, str | None]:
    """Of a run that nobody is working on. The supervisor has the last word, since it hears every rank."""
    last = history.timeline[-1] if history.timeline else None
    if isinstance(last, EndEntry) and last.status == "finished":
        return "finished", None
    event = history.events[-1] if history.events else None
    if event and (last is None or event["time"] >= last.time):
        said = str(event.get("message") or "an unknown cause")
        match event.get("event"):
            case "finish":
                return "finished", None
            case "stop":
                return "stopped", f"Stopped by {said}."
            case "requeue":
                return "stopped", f"Job {event.get('job')} was requeued because of {said}."
            case "give_up" | "fault":
                return "failed", said
        return "failed", "Its supervisor was killed, or its node was lost."
    if isinstance(last, EndEntry):
        return last.status, last.message
    if last:
        return "failed", "It was killed, or its node was lost."
    return "stopped", None if len(history.steps) or history.checkpoint_step else "It has not started yet."


def _slow(history: History) -> str | None:
    latest = next(
        (each for each in reversed(history.timeline) if isinstance(each, StartEntry | SlowEntry)), None
    )
    return latest.message if isinstance(latest, SlowEntry) else None


def _recent(history: History, name: str) -> float | None:
    values = history.steps[name][-_RECENT_STEPS:]
    return None if np.isnan(values).all() else float(np.nanmedian(values))


def _best(history: History) -> tuple[int | None, float | None]:
    """Among the evaluations that scored the same tokens as the latest."""
    ids = validation_ids(history)
    losses = np.where([each == ids[-1] for each in ids], history.evaluations["eval_loss"], np.nan)
    if np.isnan(losses).all():
        return None, None
    row = np.nanargmin(losses)
    return int(history.evaluations["step"][row]), float(losses[row])


def facts(summary: Summary) -> dict[str, str]:
    """By label, without those that the run has nothing to say on."""
    s, found = summary, {}
    found["Step"] = f"{s.step:,}"
    if s.last_step:
        found["Step"] += f" of {s.last_step:,} ({100 * s.step // s.last_step}%)"
    if s.tokens:
        found["Tokens"] = f"{s.tokens:,}"
        found["Loss"] = number(s.loss, ".4f")
    if s.eval_loss is not None:
        found["Validation loss"] = f"{s.eval_loss:.4f}"
    if s.best_eval_loss is not None:
        early = "; stopped early" if s.stopped_early else ""
        found["Best validation loss"] = f"{s.best_eval_loss:.4f} at step {s.best_step:,}{early}"
    if s.tokens_per_s:
        found["Speed"] = f"{s.tokens_per_s:,.0f} tokens/s"
        found["Speed"] += f" ({s.planned_tokens_per_s:,.0f} planned)" if s.planned_tokens_per_s else ""
        found["Speed"] += f", MFU {s.mfu:.1%}" if s.mfu else ""
    if s.slow:
        found["Slower than planned"] = s.slow
    if s.left_s:
        found["Time left"] = duration(s.left_s) + ("" if s.status == "running" else ", once resumed")
    found["Last checkpoint"] = "none" if s.checkpoint_step is None else f"step {s.checkpoint_step:,}"
    found["Restarts"] = str(s.restarts)
    if s.rollbacks:
        found["Rollbacks"] = ", ".join(f"step {each.from_step:,} to {each.step:,}" for each in s.rollbacks)
    if s.skipped_steps:
        found["Skipped steps"] = f"{s.skipped_steps:,}"
    if s.goodput:
        found["Goodput"] = f"{s.goodput.share:.1%} of {duration(s.goodput.total_s)}"
    if s.parameters:
        found["Model"] = f"{s.parameters:,} parameters on {s.ranks} x {s.device}"
    if s.peak_tensor_bytes:
        planned = s.planned_peak_tensor_bytes
        found["Peak tensor memory"] = size(s.peak_tensor_bytes) + (
            f" ({size(planned)} planned)" if planned else ""
        )
    if s.peak_reserved_bytes:
        found["Peak reserved memory"] = f"{size(s.peak_reserved_bytes)}, {s.allocator_retries or 0} retries"
    if s.time:
        found["Last heard of"] = time.strftime("%F %T %Z", time.localtime(s.time))
    return found


def time_spent(goodput: Goodput) -> list[tuple[str, str, float]]:
    """Each part's name, length and share."""
    seconds = {label: getattr(goodput, key) for key, label in TIME_PARTS.items()}
    return [(label, duration(part), part / (goodput.total_s or 1)) for label, part in seconds.items()]
