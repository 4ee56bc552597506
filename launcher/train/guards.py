"""Steps and evaluations, judged against those before them. Imports no torch.

Every input is the same on all ranks and every result is stored in checkpoints, so the ranks agree
without a word, and a resumed run decides as an uninterrupted one would.
"""

import logging
import math

import numpy as np

from launcher.checkpoint.manifest import Best, Health, LossScale, RunState
from launcher.errors import PretrainError
from launcher.recipe.schema import Recipe, Recovery

log = logging.getLogger(__name__)

# torch's GradScaler uses the same two numbers.
FIRST_LOSS_SCALE = LossScale(scale=2.0**16, good_steps=0)
_GOOD_STEPS_TO_DOUBLE = 2000
_LEAST_BLOW_UP_NATS = 0.5
"""Near zero, a loss doubles without anything being wrong."""


class Diverged(PretrainError):
    """Raised on all ranks after the same step."""

    def __init__(self, problem: str, state: RunState) -> None:
        super().__init__(problem)
        self.state = state


def spike_norm(health: Health, recipe: Recipe) -> float:
    """The gradient norm above which the next update is skipped."""
    settings = recipe.recovery
    if settings.spike_factor is None or (usual := _level(health.norms, settings)) is None:
        return math.inf
    # What clipping lets through unchanged is no spike, however small the norms before it were.
    limit = max(settings.spike_factor * usual, recipe.optimizer.clip or 0)
    # In fp32, so that the device and the host compare a norm with the same number.
    return float(np.float32(limit)) or math.inf


def after_step(state: RunState, settings: Recovery, *, loss: float, norm: float, skipped: bool) -> RunState:
    """Count the update, adjust the fp16 loss scale, and judge the loss. The position includes the step."""
    step, overflowed = state.position.step, not math.isfinite(norm)
    scale = state.loss_scale and _next_scale(state.loss_scale, overflowed)
    if overflowed:
        lowered = f" The loss scale is now {scale.scale:g}." if scale else ""
        log.warning("Step %d was skipped: its gradient is not finite.%s", step, lowered)
    elif skipped:
        usual = _level(state.health.norms, settings)
        log.warning("Step %d was skipped: its gradient's norm spiked to %.3g, from %.3g.", step, norm, usual)
    return state.model_copy(
        update={
            "loss_scale": scale,
            "skipped_in_a_row": state.skipped_in_a_row + 1 if skipped else 0,
            "optimizer_steps": state.optimizer_steps + (not skipped),
            "health": _next_health(state.health, settings, loss, norm),
        }
    )


def after_evaluation(state: RunState, loss: float | None) -> RunState:
    """Keep the best validation loss, and count the evaluations that have not beaten it."""
    best = state.best
    if loss is not None and (best is None or loss < best.loss):
        best = Best(step=state.position.step, loss=loss)
    elif best:
        best = best.model_copy(update={"evaluations_since": best.evaluations_since + 1})
    return state.model_copy(update={"eval_loss": loss, "best": best})


def check_health(state: RunState, settings: Recovery) -> None:
    health, step = state.health, state.position.step
    if state.skipped_in_a_row >= settings.max_skipped_steps:
        problem = f"Updates have been skipped for {state.skipped_in_a_row} steps in a row, up to step {step}"
        raise Diverged(problem, state)
    if settings.blow_up_factor and health.blown_up_in_a_row >= settings.blow_up_steps:
        raise Diverged(
            f"The loss has been above {_blow_up_loss(health, settings):.4g} for {health.blown_up_in_a_row} "
            f"steps in a row, up to step {step}",
            state,
        )


def _next_health(health: Health, settings: Recovery, loss: float, norm: float) -> Health:
    window = slice(-settings.window_steps, None)
    # Spikes enter the window too, so that norms which stay higher become the usual ones.
    norms = (*health.norms, norm)[window] if math.isfinite(norm) else health.norms
    if loss > _blow_up_loss(health, settings):
        return health.model_copy(update={"norms": norms, "blown_up_in_a_row": health.blown_up_in_a_row + 1})
    if not math.isfinite(loss):
        return health.model_copy(update={"norms": norms})
    losses = (*health.losses, loss)[window]
    # The lowest ever, so that a loss cannot creep up unnoticed, a little in each window.
    levels = [level for level in (health.lowest_loss, _level(losses, settings)) if level is not None]
    return Health(losses=losses, norms=norms, lowest_loss=min(levels, default=None))


def _blow_up_loss(health: Health, settings: Recovery) -> float:
    if settings.blow_up_factor is None or health.lowest_loss is None:
        return math.inf
    return max(settings.blow_up_factor * health.lowest_loss, health.lowest_loss + _LEAST_BLOW_UP_NATS)


def _level(values: tuple[float, ...], settings: Recovery) -> float | None:
    """What all but a twentieth of a full window's values stay within."""
    if len(values) < settings.window_steps:
        return None
    return sorted(values)[-1 - max(len(values) // 20, 1)]


def _next_scale(now: LossScale, overflowed: bool) -> LossScale:
    if overflowed:
        return LossScale(scale=max(now.scale / 2, 1.0), good_steps=0)
    if now.good_steps + 1 == _GOOD_STEPS_TO_DOUBLE:
        return LossScale(scale=now.scale * 2, good_steps=0)
    return LossScale(scale=now.scale, good_steps=now.good_steps + 1)
