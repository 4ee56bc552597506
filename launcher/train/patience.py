"""Early stopping. Imports no torch."""

import logging
from pathlib import Path

from launcher.checkpoint import store
from launcher.checkpoint.manifest import Best, RunState
from launcher.recipe.schema import Eval

log = logging.getLogger(__name__)


def after_evaluation(state: RunState, loss: float | None) -> RunState:
    best = state.best
    if loss is not None and (best is None or loss < best.loss):
        best = Best(step=state.position.step, loss=loss)
    elif best:
        best = best.model_copy(update={"evaluations_since": best.evaluations_since + 1})
    return state.model_copy(update={"eval_loss": loss, "best": best})


def is_exhausted(state: RunState, settings: Eval) -> bool:
    return bool(state.best and state.best.has_outlasted(settings.patience))


def final_checkpoint(run: Path, state: RunState, settings: Eval) -> Path:
    """What `final/` is made from: the last checkpoint, or the best after an early stop."""
    last = store.step_folder(run, state.position.step)
    if state.best is None or not is_exhausted(state, settings):
        return last
    best = store.step_folder(run, state.best.step)
    log.info(
        "Stopped early: %d evaluations in a row have not beaten the validation loss of %.4f, at %s.",
        state.best.evaluations_since,
        state.best.loss,
        best,
    )
    if best in store.committed(run):
        return best
    log.warning("%s is gone, so the last weights take its place.", best)
    return last
