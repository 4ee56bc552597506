"""Every use of DeepSpeed's private API.

Its public accessors copy one parameter at a time, and cover neither stage 0 nor bulk swapping to NVMe.
pyproject.toml bounds the version, and tests/engines runs every line here at every stage.

Every communication buffer is allocated on the compute stream, and is held until that stream has been told to
wait for the collective. The very next kernel can then reuse its memory, however far the host has run ahead.
Memory that two streams share would stay reserved until the device has caught up.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import linear
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils import groups, z3_leaf_module, z3_leaf_parameter
from torch import Tensor, nn

from launcher.core.torch_private import chunk_cat, foreach_copy_

_ALIGNED_ELEMENTS = 128
"""cuBLAS's fastest kernels need a matrix to start at a multiple of 256 bytes."""


@dataclass(frozen=True)
class Range:
    """The part of a parameter that lies in a flat master tensor.

    `master[at : at + count]` holds the flattened parameter's elements from `start` on.
    """

    parameter: nn.Parameter
    start: int
    at: int
    count: int


def masters(engine: Any, *, write: bool, swap_in: bool = True) -> Iterator[tuple[Tensor, list[Range]]]:
    """Yield each fp32 tensor that this rank's optimizer updates, with the parameter ranges in it.

    With `write`, the working weights are refreshed from what the caller leaves in them. Without `swap_in`,
    a tensor that is on NVMe comes without its data.
    """
    stage = engine.zero_optimization_stage()
    with torch.no_grad():
        if stage == 3:
            yield from _per_parameter(engine, write, swap_in)
        else:
            yield from _per_group(engine, write) if stage else _replicated(engine, write)


def parameters_by_master(engine: Any) -> Iterator[tuple[Tensor, list[Any]]]:
    """Yield each tensor of `masters`, with the parameters that it holds a part of on any rank, in order."""
    stage, wrapper = engine.zero_optimization_stage(), engine.optimizer
    if stage == 3:
        yield from zip(wrapper.fp32_partitioned_groups_flat, wrapper.fp16_groups, strict=True)
    elif stage:
        working = wrapper.bf16_groups if hasattr(wrapper, "bf16_groups") else wrapper.bit16_groups
        yield from zip(
            (group["params"][0] for group in engine.basic_optimizer.param_groups), working, strict=True
        )
    else:
        yield from ((master, [part.parameter]) for master, (part,) in _replicated(engine, write=False))


def gradient_norm(engine: Any) -> Tensor | None:
    """Return the loss-scaled norm that DeepSpeed computed for this step. None at stage 0 in fp32."""
    if engine.optimizer is engine.basic_optimizer:
        return None
    return torch.as_tensor(engine.optimizer._global_grad_norm, dtype=torch.float32).reshape(())


def adapt_to_cpu() -> None:
    # This operation takes over a minute to build, and leaves files in /dev/shm. Nothing else is looked up
    # in this table, which DeepSpeed would take a second to fill.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # fp16 is refused on CPUs that have no instructions for it, but torch emulates them.
    get_accelerator().is_fp16_supported = lambda: True


def adapt_linear() -> None:
    """Make ZeRO-3's replacement for `F.linear` work with selective checkpointing and with the compiler.

    ZeRO-3 replaces that function so that autograd saves no gathered weights.
    """

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = x.matmul(weight.t())
        return product if bias is None else (product + bias).to(product.dtype)

    # Its own adds the bias in place, to the product that selective checkpointing has saved.
    linear.LinearFunctionForZeroStage3.forward = staticmethod(forward)
    # torch 2.11's Dynamo cannot trace the check for autocast support. Of ours, only meta has none.
    linear._get_autocast_device_type = lambda tensor: "cpu" if tensor.is_meta else tensor.device.type
    # It would compile once for each parameter's id. A compiled block is gathered whole, so need not ask.
    linear.is_zero_param = lambda weight: not torch.compiler.is_compiling() and is_zero_param(weight)


def forget_destroyed_world() -> None:
    """Drop DeepSpeed's cached copy of the default group if a script has since destroyed that group."""
    try:
        torch.distributed.get_rank(groups._WORLD_GROUP)
    except ValueError:
        groups._WORLD_GROUP = None


@contextmanager
def streams_wait(engine: Any) -> Iterator[None]:
    """In a backward pass at stages 1 and 2, replace DeepSpeed's host syncs with waits between streams."""
    wrapper, accelerator = engine.optimizer, get_accelerator()
    if getattr(wrapper, "reduction_stream", None) is None:
        yield
        return

    def for_reductions() -> None:
        # Before each reduce, this guards gradients outside the buckets, as `record_stream` also does.
        # At the end of the pass the compute stream frees the buckets, and reads the sums.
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


def leave_overflow_to_the_norm(engine: Any) -> None:
    """Turn off stage 0's overflow check in 16 bits, which syncs with the host for each parameter.

    DeepSpeed skips a step whose norm is not finite anyway.
    """
    if engine.zero_optimization_stage() == 0 and engine.optimizer is not engine.basic_optimizer:
        engine.optimizer.overflow_checker.check = lambda: False


def read_offloaded_norms_at_once(engine: Any) -> None:
    """Read all gradient norms in one host sync, at stages 1 and 2 with offloading.

    DeepSpeed would sync for each parameter's overflow check, and for its norm.
    """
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
    # DeepSpeed skips the step anyway if the norm is not finite.
    wrapper.update_offload_overflow_tracker = lambda gradient: None


def sum_norms_at_once(engine: Any, device: torch.device) -> None:
    """Compute stage 3's gradient norm with one all-reduce.

    DeepSpeed would reduce each sub-group's norm and wait for it, five times with offloading.
    """
    wrapper = engine.optimizer

    def as_one_group() -> list[Tensor]:
        if wrapper.offload_optimizer:
            norms = list(wrapper.norm_for_param_grads.values())
        else:
            shards = (shard for group in wrapper.averaged_gradients.values() for shard in group)
            norms = [torch.linalg.vector_norm(shard, dtype=torch.float64) for shard in shards]
        total = torch.stack([torch.zeros((), dtype=torch.float64, device=device), *norms]).square().sum()
        torch.distributed.all_reduce(total, group=wrapper.dp_process_group)
        return [total.sqrt().to(wrapper.device)]

    wrapper._get_norm_groups = as_one_group


class Zero3Gathers:
    """Prefetches stage 3's weights, so that DeepSpeed finds them gathered and only frees them.

    DeepSpeed's own gathers are allocated on another stream, where they pile up while the host runs ahead, and
    its prefetching straddles blocks. Here each module is one all-gather, which overlaps with the module
    before it.
    """

    _HELD = -1
    """A fake module id that keeps a parameter gathered: DeepSpeed frees none in use before the update."""

    def __init__(
        self, engine: Any, blocks: Sequence[nn.Module], kept: int, keeps_all: bool, device: torch.device
    ) -> None:
        self._blocks, self._kept, self._keeps_all = list(blocks), kept, keeps_all
        self._group, self._device = engine.optimizer.dp_process_group, device
        self._in_flight: list[tuple[list[Any], Gather]] = []
        self._orders: dict[bool, list[nn.Module]] = {True: [], False: []}
        """The order in which the latest micro-batch needed the modules, keyed by whether it was training."""
        self._seen: list[nn.Module] | None = None
        self._training = self._last = False
        # After each update DeepSpeed would wait for the device, and with offloading for each of these.
        self._persistent, engine.optimizer.persistent_parameters = engine.optimizer.persistent_parameters, []
        coordinator = engine.optimizer._get_param_coordinator()
        fetch = coordinator.fetch_sub_module

        self._needed_by = functools.cache(_needed_by)

        def gather_and_fetch(module: nn.Module, forward: bool) -> None:
            self._enter(module, forward)
            fetch(module, forward)

        coordinator.fetch_sub_module = torch.compiler.disable(gather_and_fetch)

    @contextmanager
    def micro_batch(self, *, training: bool, last: bool) -> Iterator[None]:
        """Wrap a micro-batch. No gather is in flight outside one, so none can deliver stale weights."""
        self._seen, self._training, self._last = [], training, last
        try:
            self._send(self._persistent)
            self._receive(self._persistent)
            # Otherwise DeepSpeed frees them while it traces the order, and they join a block's allocation.
            for each in self._persistent:
                each.ds_active_sub_modules.add(self._HELD)
            yield
            self._orders[training] = self._seen
        finally:
            self._seen = None
            self._receive([])

    @torch.no_grad()
    def _enter(self, module: nn.Module, forward: bool) -> None:
        if not (parameters := self._needed_by(module)):
            return
        self._receive(parameters)
        self._send(parameters)
        self._receive(parameters)
        for each in parameters:
            each.ds_active_sub_modules.discard(self._HELD)
        if self._seen is None:
            return
        self._seen.append(module)
        if self._stays_gathered(module, forward, self._seen):
            for each in parameters:
                each.ds_active_sub_modules.add(self._HELD)
        for following in self._orders[self._training][len(self._seen) :][:1]:
            self._send(self._needed_by(following))

    def _stays_gathered(self, module: nn.Module, forward: bool, seen: list[nn.Module]) -> bool:
        if self._training and self._keeps_all:
            return True
        if not self._training or not self._blocks:
            return False
        is_other = module not in self._blocks
        if forward:  # The backward pass begins with the head and the last block.
            return module is self._blocks[-1] or (is_other and self._blocks[-1] in seen)
        # The next micro-batch begins with the embedding and the first blocks.
        is_embedding = is_other and seen.count(self._blocks[0]) > 1
        return not self._last and (is_embedding or module in self._blocks[: self._kept])

    def _send(self, parameters: list[Any]) -> None:
        missing = [each for each in parameters if each.ds_status == ZeroParamStatus.NOT_AVAILABLE]
        # DeepSpeed keeps in fp32 the weights that a model of transformers names for it.
        for dtype in dict.fromkeys(each.ds_tensor.dtype for each in missing):
            same_dtype = [each for each in missing if each.ds_tensor.dtype == dtype]
            shards = [each.ds_tensor.data for each in same_dtype]
            if self._group.size() == 1 and all(shard.device == self._device for shard in shards):
                _make_available(same_dtype, shards)
            else:
                self._in_flight.append((same_dtype, Gather(shards, self._group, self._device)))

    def _receive(self, wanted: list[Any]) -> None:
        """Wait for all gathers in flight. Drop those not wanted, as when the module order has changed."""
        while self._in_flight:
            parameters, gather = self._in_flight.pop()
            gather.wait()
            if not set(parameters).isdisjoint(wanted):
                _make_available(parameters, gather.unpacked())


class Zero3Reductions:
    """Reduce-scatters stage 3's gradients a module at a time, and gives DeepSpeed the shards to accumulate.

    DeepSpeed would pass over them three times: to fill a bucket, to order it by rank and to divide it. The
    host would also wait for its stream after every few buckets, and at the end of each micro-batch.
    """

    def __init__(self, engine: Any) -> None:
        self._wrapper = wrapper = engine.optimizer
        self._group = wrapper.dp_process_group
        self._pending: list[tuple[Any, Tensor]] = []
        self._in_flight: ReduceScatter | None = None
        epilogue = wrapper.independent_gradient_partition_epilogue

        def end_pass() -> None:
            # A block with no positional input that needs a gradient has its hook run too early.
            for parameters in wrapper.leaf_parameters.values():
                for parameter in parameters:
                    self._take(parameter)
            self._send()
            self._receive()
            if wrapper.is_gradient_accumulation_boundary():
                # It now has no buckets to reduce, but zeroes the gradients that never came.
                epilogue()

        wrapper.reduce_ready_partitions_and_remove_grads = self._take
        wrapper.independent_gradient_partition_epilogue = end_pass

    def _take(self, parameter: Any) -> None:
        if parameter.grad is not None and parameter.grad.numel():
            self._pending.append((parameter, parameter.grad))
        parameter.grad = None
        if z3_leaf_parameter(parameter):
            if parameter is self._wrapper.leaf_parameters[parameter.ds_z3_leaf_module][-1]:
                self._send()
        elif not parameter.ds_persist:
            self._send()

    @torch.no_grad()
    def _send(self) -> None:
        if not self._pending:
            return
        self._receive()
        pending, self._pending = sorted(self._pending, key=lambda pair: pair[0].ds_id), []
        parameters, gradients = [pair[0] for pair in pending], [pair[1] for pair in pending]
        self._in_flight = ReduceScatter(gradients, self._group, partial(self._add, parameters))
        if self._group.size() == 1 and not (self._wrapper.offload_optimizer and gradients[0].is_cuda):
            self._receive()  # Nothing is sent, so the gradients need not be held.

    @torch.no_grad()
    def _receive(self) -> None:
        if self._in_flight:
            reduction, self._in_flight = self._in_flight, None
            reduction.wait()

    def _add(self, parameters: list[Any], shards: Sequence[Tensor]) -> None:
        # `partition_grads` clears their gradients, and a module that runs twice may have new ones by now.
        newer = [(each, each.grad) for each in parameters if each.grad is not None]
        self._wrapper.partition_grads(parameters, shards)
        for parameter, gradient in newer:
            parameter.grad = gradient


class Gather:
    """An asynchronous all-gather of several flat tensors, in one message.

    Every rank has an equal shard of each. The shards have one dtype, and may be in pinned memory.
    """

    def __init__(self, shards: Sequence[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
        self._shard_sizes = [len(shard) for shard in shards]
        self._rows = torch.empty(group.size(), sum(self._shard_sizes), dtype=shards[0].dtype, device=device)
        self._backend, self._stream = torch.get_device_module(device), _side_stream(device, "gather")
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            own = self._rows[group.rank()]
            foreach_copy_(own.split(self._shard_sizes), list(shards), non_blocking=True)
            self._work = None
            if group.size() > 1:
                self._work = dist.all_gather_into_tensor(self._rows.view(-1), own, group, async_op=True)

    def wait(self) -> None:
        """Wait for the collective. On a GPU the compute stream waits, not the host."""
        if self._work:
            self._work.wait()
        self._backend.current_stream().wait_stream(self._stream)

    def unpacked(self) -> list[Tensor]:
        """Return the gathered tensors, each with its last shard's padding. Call `wait` first."""
        if len(self._shard_sizes) == 1:
            return [self._rows.view(-1)]
        # In one allocation: many small ones would fragment the memory that activations have freed.
        ranks = len(self._rows)
        padded_sizes = [
            -(-ranks * share // _ALIGNED_ELEMENTS) * _ALIGNED_ELEMENTS for share in self._shard_sizes
        ]
        parts = self._rows.new_empty(sum(padded_sizes)).split(padded_sizes)
        wholes = [part[: ranks * share] for part, share in zip(parts, self._shard_sizes, strict=True)]
        torch.split_with_sizes_copy(
            self._rows, self._shard_sizes, 1, out=[each.view(ranks, -1) for each in wholes]
        )
        return wholes


class ReduceScatter:
    """An asynchronous reduce-scatter that averages several gradients in fp32, in one message.

    `take` gets this rank's shards, padded with zeros. On a GPU, the work that it queues also overlaps with
    the compute stream.
    """

    def __init__(
        self, gradients: Sequence[Tensor], group: dist.ProcessGroup, take: Callable[[Sequence[Tensor]], None]
    ) -> None:
        self._ranks, self._take, device = group.size(), take, gradients[0].device
        self._backend, self._stream = torch.get_device_module(device), _side_stream(device, "reduce")
        flats = [each.reshape(-1) for each in gradients]
        if self._ranks == 1:
            self._work, self._shards = None, flats
        else:
            rows = _rows_by_rank(flats, self._ranks)
            self._own = rows[group.rank()]
            self._shards = self._own.split([-(-len(each) // self._ranks) for each in flats])
            self._work = dist.reduce_scatter_tensor(self._own, rows.view(-1), group=group, async_op=True)
        self._is_queued = device.type == "cuda"
        if self._is_queued:
            self._stream.wait_stream(self._backend.current_stream())
            with self._backend.stream(self._stream):
                self._finish()

    def wait(self) -> None:
        """Wait for the collective. On a GPU the compute stream waits, not the host."""
        if self._is_queued:
            self._backend.current_stream().wait_stream(self._stream)
        else:
            self._finish()

    def _finish(self) -> None:
        if self._work:
            self._work.wait()
            self._own.div_(self._ranks)
        self._take(self._shards)


def _rows_by_rank(flats: list[Tensor], ranks: int) -> Tensor:
    """Pad the tensors, order them by rank and cast them to fp32, in one pass."""
    rows = flats[0].new_empty(ranks, sum(-(-len(each) // ranks) for each in flats), dtype=torch.float32)
    if len({each.dtype for each in flats}) > 1:  # Some of transformers' models keep a few weights in fp32.
        flats = [each.float() for each in flats]
    chunk_cat(flats, 0, ranks, out=rows)
    return rows


@cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    """Return a stream on which copies to and from the host overlap with compute."""
    return torch.get_device_module(device).Stream()


def _replicated(engine: Any, write: bool) -> Iterator[tuple[Tensor, list[Range]]]:
    own = [master for group in engine.basic_optimizer.param_groups for master in group["params"]]
    working = getattr(engine.optimizer, "fp16_groups", [own])
    for master, parameter in zip(own, (p for group in working for p in group), strict=True):
        yield master, [Range(parameter, 0, 0, parameter.numel())]
        if write and master is not parameter:
            parameter.copy_(master)


def _per_group(engine: Any, write: bool) -> Iterator[tuple[Tensor, list[Range]]]:
    """Stages 1 and 2 flatten a whole parameter group and give each rank one range of it."""
    for master, parameters in parameters_by_master(engine):
        ranges = []
        for parameter in parameters:
            if (mapping := parameter._hp_mapping) is not None:
                in_parameter, in_master = mapping.lp_fragment_address, mapping.hp_fragment_address
                ranges.append(Range(parameter, in_parameter.start, in_master.start, in_parameter.numel))
        yield master, ranges
    if write:
        engine.optimizer.update_lp_params()


def _per_parameter(engine: Any, write: bool, swap_in: bool) -> Iterator[tuple[Tensor, list[Range]]]:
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
        swapped = swap_in and wrapper._swappable_optimizer_subgroup(index)
        if swapped:
            wrapper._optimizer_states_and_gradient_swap_in(index)
        try:
            yield wrapper.fp32_partitioned_groups_flat[index], ranges
            if write:
                wrapper._reassign_or_swap_out_partitioned_parameters(index)
        finally:
            if swapped:
                wrapper._writeback_swap_state(index, write_opt_state=write, write_gradients=False)


def _needed_by(module: nn.Module) -> list[Any]:
    """List a module's parameters in the same order on every rank, without the small persistent ones.

    Those are gathered once after each update.
    """
    parameters = {each for each in iter_params(module, recurse=z3_leaf_module(module)) if not each.ds_persist}
    return sorted(parameters, key=lambda each: each.ds_id)


def _make_available(parameters: list[Any], padded: list[Tensor]) -> None:
    for parameter, flat in zip(parameters, padded, strict=True):
        if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
            parameter.data = flat[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.ds_status = ZeroParamStatus.AVAILABLE
