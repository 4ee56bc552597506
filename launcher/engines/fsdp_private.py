"""What we need from FSDP2 and it does not make public. tests/cuda fails when an upgrade moves it."""

from collections.abc import Callable
from functools import partial
from typing import Any


def skip_waits_for_offloaded_gradients(unit: Any) -> None:
    """At the end of each backward pass the host would wait for every parameter's copy.

    FSDP2 still has the computing stream wait for them, so the caller must wait for that stream before it
    reads a gradient. Where this finds nothing to change, FSDP2 waits as before.
    """

    def finalize(group: Any, as_before: Callable[[], None]) -> None:
        for parameter in group.fsdp_params:
            parameter.grad_offload_event = None
        as_before()

    for group in getattr(unit._get_fsdp_state(), "_fsdp_param_groups", ()):
        group.finalize_backward = partial(finalize, group, group.finalize_backward)
