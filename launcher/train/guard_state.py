"""Carrying the guards' state into a new mixture, a changed recipe or a branch. Imports no torch."""

import logging
from collections.abc import Sequence

from launcher.checkpoint.export_config import setting
from launcher.checkpoint.manifest import RunState
from launcher.data.run_order import RunOrder
from launcher.recipe.changes import Difference, Effect
from launcher.train import guards
from launcher.train.early_stop import EarlyStop

log = logging.getLogger(__name__)


def before_step(state: RunState, order: RunOrder, chance_loss: float) -> RunState:
    """If the next step has another mixture, neither the usual loss nor the best one applies to it."""
    tokens, best = state.position.tokens, state.best
    mixture = order.shares(tokens, order.pace.batch(tokens))
    if best and mixture != state.health.mixture:
        best = best.model_copy(update={"outdated": True})
    return state.model_copy(
        update={"health": guards.with_mixture(state.health, mixture, chance_loss), "best": best}
    )


def resumed(
    state: RunState, changes: Sequence[Difference], order: RunOrder, early_stop: EarlyStop, chance_loss: float
) -> RunState:
    """`state` has the checkpoint's `health` and `best`, and the other arguments are of today's recipe."""
    keys = [change.key for change in changes if change.effect > Effect.HARMLESS]
    if has_no_mixture(state):
        state = _with_inferred_mixture(state, keys, order)
        if setting(state, "model", "hf"):
            # The padding row, which was frozen at zero, has a large gradient until it has been trained.
            state = state.model_copy(update={"health": state.health.model_copy(update={"norms": ()})})
    best = state.best and early_stop.resumed(state.best, state.position.tokens)
    state = state.model_copy(update={"health": guards.after_changes(state.health, keys), "best": best})
    # Now, so that a run which had stopped early is not taken for finished.
    return before_step(state, order, chance_loss) if keys else state


def has_no_mixture(state: RunState) -> bool:
    """Whether the state was saved by the first release, whose guards did not record the mixture."""
    return state.position.step > 0 and state.health.mixture is None


def log_new_rules(saved: RunState) -> None:
    if has_no_mixture(saved):
        log.info(
            "This checkpoint is from an earlier release. The corrected guards apply from here on: a rare "
            "source is no spike, a run that ends blown up is rolled back, and early stopping waits for "
            "planned stages and decays."
        )
        if setting(saved, "model", "hf"):
            log.info(
                "From here on, a model.hf also trains the embedding of pad_token_id, and adds a balance loss "
                "if it has experts. Either changes the loss curve."
            )


def _with_inferred_mixture(state: RunState, keys: Sequence[str], order: RunOrder) -> RunState:
    position, best = state.position, state.best

    def mixture_up_to(tokens: int) -> dict[str, float]:
        return order.shares(max(tokens - order.pace.seq_len, 0), 1)

    def may_change_mixture(key: str) -> bool:
        # A stage may begin at a share of the run's length.
        is_length = key in ("train.steps", "train.tokens", "train.epochs")
        return key.startswith(("data.sources", "data.stages")) or (is_length and bool(order.stage_tokens))

    # `order` is of the new recipe, so after such a change the old mixture is unknown.
    mixture = {} if any(map(may_change_mixture, keys)) else mixture_up_to(position.tokens)
    if best:
        anchor = position.anchor(best.step)
        then = mixture_up_to(order.pace.tokens_after(anchor.tokens, best.step - anchor.step))
        since = (key for change in position.changes if change.step >= best.step for key in change.after)
        best = best.model_copy(update={"outdated": then != mixture or any(map(may_change_mixture, since))})
    return state.model_copy(
        update={"health": state.health.model_copy(update={"mixture": mixture}), "best": best}
    )
