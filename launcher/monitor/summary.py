"""summary.json: how a run stands. Its keys are public, and docs/monitoring.md lists them."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from launcher.monitor.comparable import validation_ids
from launcher.monitor.goodput import Goodput, account
from launcher.monitor.history import History
from launcher.monitor.timeline import End, Rollback, Slow, Start, Train

SUMMARY = "summary.json"
Status = Literal["running", "stopped", "failed", "finished"]

_RECENT_STEPS = 100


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
    steps, starts, loops = history.steps, history.entries(Start), history.entries(Train)
    last = history.timeline[-1] if history.timeline else None
    end = last if isinstance(last, End) and last.step is not None else None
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
    found = [history.steps.last(name), *(getattr(each, name) for each in history.entries(End))]
    return next((int(each) for each in reversed(found) if each is not None), None)


def _outcome(history: History) -> tuple[Status, str | None]:
    """Of a run that nobody is working on. The supervisor has the last word, since it hears every rank."""
    last = history.timeline[-1] if history.timeline else None
    if isinstance(last, End) and last.status == "finished":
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
    if isinstance(last, End):
        return last.status, last.message
    if last:
        return "failed", "It was killed, or its node was lost."
    return "stopped", None if len(history.steps) or history.checkpoint_step else "It has not started yet."


def _slow(history: History) -> str | None:
    latest = next((each for each in reversed(history.timeline) if isinstance(each, Start | Slow)), None)
    return latest.message if isinstance(latest, Slow) else None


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
