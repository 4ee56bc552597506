"""Everything that we need from DeepSpeed and that it does not make public.

Its public accessors copy one parameter at a time, and cover neither stage 0 nor NVMe's swapping in
bulk. pyproject.toml bounds the version, and tests/engines runs every line here at every stage.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import linear
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils import groups
from torch import Tensor, nn


@dataclass(frozen=True)
class Range:
    """`master[at : at + count]` holds the flattened parameter's elements from `start` on."""

    parameter: nn.Parameter
    start: int
    at: int
    count: int


def adapt_to_cpu() -> None:
    # This operation takes over a minute to build, and leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # fp16 is refused on CPUs that have no instructions for it, but torch emulates them.
    get_accelerator().is_fp16_supported = lambda: True


def let_linear_compile() -> None:
    """ZeRO-3 replaces `F.linear`, to keep no gathered weights. torch 2.11 trips over two of its calls."""
    # It cannot trace the question whether a device has autocast. Of ours, only the meta device has none.
    linear._get_autocast_device_type = lambda tensor: "cpu" if tensor.is_meta else tensor.device.type
    # It would compile once for each parameter's id. A compiled block is gathered whole, so need not ask.
    linear.is_zero_param = lambda weight: not torch.compiler.is_compiling() and is_zero_param(weight)


def forget_destroyed_world() -> None:
    """DeepSpeed keeps its copy of the world's group, and a script may since have made another world."""
    try:
        torch.distributed.get_rank(groups._WORLD_GROUP)
    except ValueError:
        groups._WORLD_GROUP = None


@contextmanager
def streams_wait(engine: Any) -> Iterator[None]:
    """In a backward pass at stages 1 and 2, let a GPU's streams wait for each other in place of the host."""
    wrapper, accelerator = engine.optimizer, get_accelerator()
    if getattr(wrapper, "reduction_stream", None) is None:
        yield
        return

    def for_reductions() -> None:
        # Before each reduce, this guards gradients that lie outside the buckets, and ours lie inside.
        # At the end of the pass the computing stream frees the buckets, and reads the sums.
        if (stream := torch.cuda.current_stream()) != wrapper.reduction_stream:
            stream.wait_stream(wrapper.reduction_stream)

    def for_copies() -> None:
        # Before an offloaded sum goes back to the device. Ours are pinned, so only the stream reads them.
        for event in wrapper._pending_offload_events.values():
            torch.cuda.current_stream().wait_event(event)

    accelerator.synchronize, wrapper._wait_for_offload_copies = for_reductions, for_copies
    try:
        yield
    finally:
        del accelerator.synchronize, wrapper._wait_for_offload_copies


def read_offloaded_norms_at_once(engine: Any) -> None:
    """With offloading, stages 1 and 2 wait for each parameter's check for overflow, and for its norm."""
    wrapper = engine.optimizer
    if engine.zero_optimization_stage() not in (1, 2) or not getattr(wrapper, "cpu_offload", False):
        return
    global_norm = wrapper.scaled_global_norm

    def from_host() -> Tensor:
        if norms := wrapper.norm_for_param_grads:
            norms.update(zip(list(norms), torch.stack(list(norms.values())).cpu(), strict=True))
        norm: Tensor = global_norm()
        return norm

    wrapper.scaled_global_norm = from_host
    # It also skips the step if the norm is not finite.
    wrapper.update_offload_overflow_tracker = lambda gradient: None


def gradient_norm(engine: Any) -> Tensor | None:
    """The norm, as scaled, that DeepSpeed has computed for this update; none at stage 0 in fp32."""
    if engine.optimizer is engine.basic_optimizer:
        return None
    return torch.as_tensor(engine.optimizer._global_grad_norm, dtype=torch.float32).reshape(())


def masters(engine: Any, *, write: bool) -> Iterator[tuple[Tensor, list[Range]]]:
    """Each fp32 tensor that this rank's optimizer updates, with the parameters that lie in it.

    With `write`, the working weights are refreshed from what the caller leaves in them.
    """
    stage = engine.zero_optimization_stage()
    by_stage = _replicated if stage == 0 else _per_parameter if stage == 3 else _per_group
    with torch.no_grad():
        yield from by_stage(engine, write)


def _replicated(engine: Any, write: bool) -> Iterator[tuple[Tensor, list[Range]]]:
    own = [master for group in engine.basic_optimizer.param_groups for master in group["params"]]
    working = getattr(engine.optimizer, "fp16_groups", [own])
    for master, parameter in zip(own, (p for group in working for p in group), strict=True):
        yield master, [Range(parameter, 0, 0, parameter.numel())]
        if write and master is not parameter:
            parameter.copy_(master)


def _per_group(engine: Any, write: bool) -> Iterator[tuple[Tensor, list[Range]]]:
    """Stages 1 and 2 flatten a whole parameter group and give each rank one range of it."""
    wrapper = engine.optimizer
    working = wrapper.bf16_groups if hasattr(wrapper, "bf16_groups") else wrapper.bit16_groups
    for parameters, group in zip(working, engine.basic_optimizer.param_groups, strict=True):
        (master,) = group["params"]
        owned = [(p, p._hp_mapping) for p in parameters if p._hp_mapping is not None]
        yield (
            master,
            [
                Range(
                    p,
                    own.lp_fragment_address.start,
                    own.hp_fragment_address.start,
                    own.lp_fragment_address.numel,
                )
                for p, own in owned
            ],
        )
    if write:
        wrapper.update_lp_params()


def _per_parameter(engine: Any, write: bool) -> Iterator[tuple[Tensor, list[Range]]]:
    """Stage 3 gives each rank an equal, padded range of every parameter, in sub-groups."""
    wrapper, rank = engine.optimizer, torch.distributed.get_rank()
    if write:
        wrapper.empty_partition_cache()  # The engine's own would also collect all garbage, which is slow.
    for index, parameters in enumerate(wrapper.fp16_groups):
        ranges, at = [], 0
        for parameter in parameters:
            share = parameter.partition_numel()
            ranges.append(
                Range(parameter, rank * share, at, max(0, min(share, parameter.ds_numel - rank * share)))
            )
            at += share
        swapped = wrapper._swappable_optimizer_subgroup(index)
        if swapped:
            wrapper._optimizer_states_and_gradient_swap_in(index)
        try:
            yield wrapper.fp32_partitioned_groups_flat[index], ranges
            if write:
                wrapper._reassign_or_swap_out_partitioned_parameters(index)
        finally:
            if swapped:
                wrapper._writeback_swap_state(index, write_opt_state=write, write_gradients=False)
