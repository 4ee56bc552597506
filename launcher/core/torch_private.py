"""What we need from FSDP2 and it does not make public. The tests fail when an upgrade moves it."""

from collections.abc import Callable
from typing import Any


def reduce_late_gradients(unit: Any) -> None:
    """Of a block that runs twice under a reentrant checkpoint, FSDP2 reduces only the later run's gradient.

    The other would be added to the next step's, and the block would stay gathered through the update.
    """

    def reduce(group: Any) -> None:
        gathered = (getattr(each, "_unsharded_param", None) for each in group.fsdp_params)
        if any(each is not None and each.grad is not None for each in gathered):
            state = group._training_state
            group.post_backward()
            group._training_state = state

    _before_the_pass_ends(unit, reduce)


def skip_waits_for_offloaded_gradients(unit: Any) -> None:
    """At the end of each backward pass the host would wait for every parameter's copy.

    FSDP2 still has the computing stream wait for them, so the caller must wait for that stream before it
    reads a gradient.
    """

    def forget_events(group: Any) -> None:
        for parameter in group.fsdp_params:
            parameter.grad_offload_event = None

    _before_the_pass_ends(unit, forget_events)


def _before_the_pass_ends(unit: Any, act: Callable[[Any], None]) -> None:
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:  # It has no parameters of its own.
        return
    finalize = group.finalize_backward

    def act_and_finalize() -> None:
        act(group)
        finalize()

    group.finalize_backward = act_and_finalize
