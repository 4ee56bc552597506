"""A run's summary in words, for the terminal, README.md and report.html alike."""

import time

from launcher.monitor.goodput import Goodput
from launcher.monitor.summary import Summary
from launcher.monitor.text import duration, number, size

TIME_PARTS = {
    "useful_s": "useful steps",
    "startup_s": "start-up",
    "evaluation_s": "evaluation",
    "save_s": "saves",
    "lost_s": "lost work",
    "recovery_s": "recovery",
    "other_s": "other",
}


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
