"""Every use of torch's private API. tests/core/test_torch_private.py keeps it out of other modules.

The tests of each caller fail when an upgrade moves one.
"""

import ctypes
import json
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily

# DTensor would gather everything on a CPU instead, and the public function cannot be compiled.
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "all_to_all_single_autograd",
    "tree_leaves",
    "unset_fake_temporarily",
]

# Each does in one kernel what would take one for each tensor.
chunk_cat = torch._chunk_cat
foreach_copy_ = torch._foreach_copy_

# The operations that selective recomputation and tracing must recognise.
_aten = torch.ops.aten
SCALED_MM = _aten._scaled_mm.default
GROUPED_MM = torch._grouped_mm
UNSAFE_VIEW = _aten._unsafe_view.default
CPU_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default
REDUCE_SCATTER = torch.ops._c10d_functional.reduce_scatter_tensor.default
ATTENTION_DROPOUT_ARGUMENT = {
    _aten._scaled_dot_product_flash_attention.default: 3,
    CPU_ATTENTION.default: 3,
    _aten._scaled_dot_product_efficient_attention.default: 5,
    _aten._scaled_dot_product_cudnn_attention.default: 5,
}
"""Each attention operation, with the index of `dropout_p` among its arguments."""

_RECORDERS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}


def varlen_attention_op() -> Any:
    """The import that registers it takes seconds, too long for a hung rank that is asked where it waits."""
    import torch.nn.attention.varlen

    return torch.ops.torch_attn._varlen_attn.default


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Keep the compiler from specialising on this dimension's size."""
    torch._dynamo.mark_dynamic(tensor, dim)


def inner_hook_ids(module: nn.Module) -> set[int]:
    """Return the ids of the forward and backward hooks on all modules below this one."""
    return {
        hook_id
        for each in module.modules()
        if each is not module
        for hooks in (
            each._forward_pre_hooks,
            each._forward_hooks,
            each._backward_pre_hooks,
            each._backward_hooks,
        )
        for hook_id in hooks
    }


def storage_id(tensor: Tensor) -> int:
    """Identify a tensor's storage. Unlike a data pointer, this also works for fake tensors."""
    return int(tensor.untyped_storage()._cdata)


def tensor_version(tensor: Tensor) -> int:
    """Return the counter that each in-place change of the tensor increments."""
    return int(tensor._version)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Silence the traceback that torch logs for each operation that it cannot fake."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


def init_fake_process_group(ranks: int) -> None:
    """Become rank 0 of a process group whose collectives send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


@contextmanager
def default_timeout(timeout: timedelta) -> Iterator[None]:
    """Set the timeout of the groups that meshes and DeepSpeed create. NCCL's default is ten minutes."""
    defaults = vars(dist.distributed_c10d)
    before = {name: defaults[name] for name in ("default_pg_timeout", "default_pg_nccl_timeout")}
    defaults.update(dict.fromkeys(before, timeout))
    try:
        yield
    finally:
        defaults.update(before)


def name_world_ranks(device: torch.device) -> None:
    """List the ranks in the default NCCL group's options.

    torch does so only for a process's first default group, and crashes when it splits a later one.
    """
    nccl: Any = dist.group.WORLD._get_backend(device)  # type: ignore[union-attr]
    nccl.options.global_ranks_in_group = list(range(dist.get_world_size()))


def flight_entries(backend: str) -> list[dict[str, Any]]:
    """Return the flight recorder's latest collectives for `nccl` or `gloo`, by default 2,000.

    A CPU build has no recorder for NCCL.
    """
    as_json = getattr(torch._C._distributed_c10d, f"{_RECORDERS[backend]}_json", None)
    return json.loads(as_json()).get("entries", []) if as_json else []


def flight_record(backend: str) -> bytes:
    """Return the flight recorder's entries, pickled for `torchfrtrace`."""
    # Stack traces would make this thread import the compiler, perhaps while the training thread does.
    stacks = "torch._inductor.codecache" in sys.modules
    return bytes(getattr(torch._C._distributed_c10d, _RECORDERS[backend])(True, stacks))


def record_gpu_allocations(most: int | None) -> None:
    """Record up to `most` allocations, or stop if it is None. torch documents this API despite its name."""
    if most is None:
        torch.cuda.memory._record_memory_history(None)
    else:
        torch.cuda.memory._record_memory_history(max_entries=most, stacks="python")


def gpu_allocations() -> tuple[Any, str]:
    """Return the snapshot of recorded allocations, and an HTML page that plots it."""
    snapshot = torch.cuda.memory._snapshot()
    return snapshot, torch.cuda._memory_viz.trace_plot(snapshot)


@contextmanager
def counting_all_threads() -> Iterator[None]:
    """Make the CPU allocator's total include the threads that the profiler does not see."""
    library = next((Path(torch.__file__).parent / "lib").glob("libc10.*"))
    flag = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_report_cpu_memory_usage")
    flag.value = True
    try:
        yield
    finally:
        flag.value = False


def reduce_late_gradients(unit: Any) -> None:
    """Reduce the gradient that FSDP2 misses when a block runs twice under a reentrant checkpoint.

    FSDP2 reduces only the later run's gradient. The other would be added to the next step's, and the block
    would stay gathered through the update.
    """

    def reduce(group: Any) -> None:
        gathered = (getattr(each, "_unsharded_param", None) for each in group.fsdp_params)
        if any(each is not None and each.grad is not None for each in gathered):
            state = group._training_state
            group.post_backward()
            group._training_state = state

    _before_finalize_backward(unit, reduce)


def skip_waits_for_offloaded_gradients(unit: Any) -> None:
    """Stop the host from waiting for each offloaded gradient's copy at the end of a backward pass.

    FSDP2 still makes the compute stream wait for the copies, so the caller must wait for that stream before
    it reads a gradient.
    """

    def forget_events(group: Any) -> None:
        for parameter in group.fsdp_params:
            parameter.grad_offload_event = None

    _before_finalize_backward(unit, forget_events)


def _before_finalize_backward(unit: Any, act: Callable[[Any], None]) -> None:
    def act_and_finalize(group: Any, finalize: Callable[[], None]) -> None:
        act(group)
        finalize()

    state = unit._get_fsdp_state()
    # torch 2.11 has one group, or None in a unit without parameters of its own.
    for group in (
        state._fsdp_param_groups if has_mesh_per_parameter() else filter(None, [state._fsdp_param_group])
    ):
        group.finalize_backward = partial(act_and_finalize, group, group.finalize_backward)


def has_mesh_per_parameter() -> bool:
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    return hasattr(_fsdp_common, "ShardPlacementResult")


def placement_on(mesh: Any) -> Any:
    """Return what `fully_shard`'s `shard_placement_fn` must return to shard a parameter over this mesh.

    Its documentation names the type, which no public module exports.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

    info: Any = _get_mesh_info(mesh)
    return ShardPlacementResult(None, info)


def group_named(name: str) -> dist.ProcessGroup:
    """Find a group by its `group_name`. A custom operator cannot take the group itself."""
    group: dist.ProcessGroup = vars(dist.distributed_c10d)["_resolve_process_group"](name)
    return group


def event_tree(profiler: Any) -> Any:
    """Return a finished profiler's events. Only this experimental form has the addresses of allocations."""
    return profiler.profiler.kineto_results.experimental_event_tree()


class LeanStage:
    """A mixin for `PipelineStage`, which holds a message only while it is needed.

    torch keeps a buffer for each micro-batch's input and output gradient, and when interleaving also all that
    it has sent in a step. With the many micro-batches that make the bubble small, those outgrow the rest.
    """

    around_backward: Callable[[int, Callable[[], None]], None]
    """Takes a micro-batch's number, and its backward pass to call."""
    sends_itself = False
    """Not in plain 1F1B, which must batch a send with a receive, and frees it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._sending: dict[str, list[dist.Work]] = {}

    def _prepare_forward_infra(self: Any, *arguments: Any, **options: Any) -> Any:
        return self._on_meta(super()._prepare_forward_infra, arguments, options)  # type: ignore[misc]

    def _prepare_backward_infra(self: Any, *arguments: Any, **options: Any) -> Any:
        return self._on_meta(super()._prepare_backward_infra, arguments, options)  # type: ignore[misc]

    def _on_meta(self: Any, prepare: Callable[..., Any], arguments: Any, options: Any) -> Any:
        device, self.device = self.device, torch.device("meta")
        try:
            return prepare(*arguments, **options)
        finally:
            self.device = device

    def get_fwd_recv_ops(self: Any, number: int) -> Any:
        if not self.is_first:
            _move_buffer(self.args_recv_info[number][0], self.device)
        return super().get_fwd_recv_ops(number)  # type: ignore[misc]

    def get_bwd_recv_ops(self: Any, number: int) -> Any:
        if not self.is_last:
            _move_buffer(self.grad_recv_info[number][0], self.device)
        return super().get_bwd_recv_ops(number)  # type: ignore[misc]

    def get_fwd_send_ops(self: Any, number: int) -> Any:
        return self._send("forward", super().get_fwd_send_ops(number))  # type: ignore[misc]

    def get_bwd_send_ops(self: Any, number: int) -> Any:
        return self._send("backward", super().get_bwd_send_ops(number))  # type: ignore[misc]

    def _send(self, way: str, operations: list[dist.P2POp]) -> list[dist.P2POp]:
        if not (self.sends_itself and operations):
            return operations
        # The schedule has the peer receive the earlier one before anything that depends on this one.
        wait_for_stage(self._sending.pop(way, ()))
        # As the schedule would, since NCCL may give batched and single messages different communicators.
        from torch.distributed.pipelining.schedules import _batch_p2p

        self._sending[way] = _batch_p2p(operations)
        return []

    def finish_sending(self) -> None:
        while self._sending:
            wait_for_stage(self._sending.popitem()[1])

    def forward_one_chunk(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return super().forward_one_chunk(*arguments, **options)  # type: ignore[misc]
        except RuntimeError as error:
            raise _unwrapped(error)  # noqa: B904 - it keeps its own cause

    def backward_one_chunk(self: Any, number: int, *arguments: Any, **options: Any) -> None:
        backward = partial(super().backward_one_chunk, number, *arguments, **options)  # type: ignore[misc]
        try:
            self.around_backward(number, backward)
        except RuntimeError as error:
            raise _unwrapped(error)  # noqa: B904
        if not self.is_first:
            _move_buffer(self.args_recv_info[number][0], "meta")
        if not self.is_last:
            _move_buffer(self.grad_recv_info[number][0], "meta")


def is_waiting_for_stage() -> bool:
    """Whether the main thread waits for a message between stages, which gloo's flight recorder lacks."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_code.co_name in ("_wait_batch_p2p", wait_for_stage.__name__)


def wait_for_stage(messages: Iterable[dist.Work]) -> None:
    for message in messages:
        message.wait()


def _move_buffer(message: Any, device: torch.device | str) -> None:
    old = message.buffer
    message.buffer = torch.empty(old.shape, dtype=old.dtype, device=device, requires_grad=old.requires_grad)


def _unwrapped(error: RuntimeError) -> BaseException:
    """A stage wraps its errors, which would hide a lack of memory, a lost peer or a callback's line."""
    return error.__cause__ if error.__cause__ and "ailed to run" in str(error) else error
