"""Where a run's time went. It is worked out from records that are written as things happen, so a kill
costs only the time since the last of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from launcher.monitor.history import History
from launcher.monitor.timeline import End, Entry, Lost, Save, Start, Train

Span = tuple[float, float]

_LONGEST_LAUNCH_S = 600
"""A start that follows a supervisor's last line later than this is taken to be someone else's."""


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
    loops: Sequence[Train]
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
        "save_s": sum(each.stall_s for each in history.entries(Save)),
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
        if isinstance(entry, Start):
            # A process may have waited for the one before it to let go of the folder.
            starts.append((max(entry.time, latest), []))
        elif starts and not isinstance(entry, Lost):
            starts[-1][1].append(entry)
        latest = max(latest, entry.time)
    for index, (began, entries) in enumerate(starts):
        following = starts[index + 1][0] if index + 1 < len(starts) else math.inf
        ended = max([began, _last_before(signs, following), *(entry.time for entry in entries)])
        orderly = any(isinstance(entry, End) and entry.status != "failed" for entry in entries)
        yield _Life(began, ended, [entry for entry in entries if isinstance(entry, Train)], orderly)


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
