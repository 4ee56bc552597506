"""Early stopping: the best validation loss, and when a run may stop for not beating it. Imports no torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.checkpoint.manifest import Best, RunState
from launcher.recipe.schema import Recipe
from launcher.train import guards
from launcher.train.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlyStop:
    """A run stops only once its recipe plans nothing more that could lower the loss."""

    patience: int | None
    warmup_tokens: int = 0
    last_stage_tokens: int = 0
    """Where the run stands after the first sample of its last data stage."""
    decay_end_tokens: int = 0
    """The run's end, if its schedule has a final decay. Most of a decay's gain comes late in it."""

    @classmethod
    def of(
        cls, recipe: Recipe, schedule: Schedule, stage_tokens: Sequence[int], *, has_own_schedule: bool
    ) -> "EarlyStop":
        end = schedule.total_tokens
        begun = (start + recipe.data.seq_len for start in stage_tokens)
        last_stage = max((tokens for tokens in begun if tokens <= end), default=0)
        if has_own_schedule:
            return cls(recipe.eval.patience, last_stage_tokens=last_stage)
        decays = schedule.name in ("wsd", "one_cycle") and schedule.decay_start < end
        return cls(recipe.eval.patience, schedule.warmup_tokens, last_stage, end if decays else 0)

    def after_evaluation(self, state: RunState, loss: float | None) -> RunState:
        """Keep the best validation loss, and count the evaluations that have not beaten it."""
        best, position = state.best, state.position
        state = state.model_copy(update={"eval_loss": loss})
        if guards.is_sick(state):
            return state  # It recovers or is rolled back. An early stop could export these weights.
        if loss is not None and (best is None or loss < best.loss or (best.outdated and self.patience)):
            best = Best(step=position.step, loss=loss)
        elif best:
            count = best.evaluations_since + 1 if position.tokens > self.warmup_tokens else 0
            planned = self._still_planned(position.tokens)
            best = best.model_copy(update={"evaluations_since": count, "stop_deferred": bool(planned)})
            if planned and count == self.patience:
                log.info("eval.patience is used up, but the run goes on until %s.", planned)
        return state.model_copy(update={"best": best})

    def resumed(self, best: Best, tokens: int) -> Best:
        """A stored count, under a recipe that may now plan more than the one that it was stored with."""
        if tokens <= self.warmup_tokens:
            best = best.model_copy(update={"evaluations_since": 0})
        if best.evaluations_since and self._still_planned(tokens):
            best = best.model_copy(update={"stop_deferred": True})
        return best

    def _still_planned(self, tokens: int) -> str | None:
        if tokens < self.decay_end_tokens:
            return "the learning rate has decayed"
        return "its last data stage has been tried" if tokens < self.last_stage_tokens else None
