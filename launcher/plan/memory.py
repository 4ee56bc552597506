"""Count the fullest rank's memory: FSDP2's live tensors, the allocator's slack and the runtime's share.

There is one group for each block, one for an untied embedding, and the root, which has the head.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from launcher.plan import activations as teacher
from launcher.plan.activations import (
    FP32,
    Activations,
    Moment,
    activations,
    backward_phase,
    offloads,
    state_bytes,
    tied_sum_bytes,
)
from launcher.plan.calibration import CALIBRATED, Calibration
from launcher.plan.deepspeed_memory import deepspeed_moments, deepspeed_state
from launcher.plan.workload import Workload, block_of
from launcher.recipe.shape import ModelShape, ParameterSpec
from pretrain_kernels.chunks import chunk_tokens

Earlier = Literal["none", "shards", "whole"]
"""The gradients that earlier micro-batches have left."""
PARTS = ("weights", "masters", "gradients", "optimizer", "activations", "loss", "buffers")
GIB = 2**30
CUDA_CONTEXT_BYTES = 0.9 * GIB
"""The driver's reserve, the context and loaded kernels. An estimate."""
COMMUNICATOR_BYTES = 0.6 * GIB
"""NCCL's buffers, for each process group that is used. An estimate."""
GPU_PROCESS_HOST_BYTES = 3 * GIB
CPU_PROCESS_BYTES = 0.6 * GIB
MALLOC_SLACK = 0.1


class _Group(NamedTuple):
    """In parameters."""

    size: float
    """With every tensor's rows padded to a multiple of the shards."""
    uneven: float
    """Of the tensors that needed padding."""
    largest: float
    last: float


def fsdp_state(work: Workload) -> tuple[float, float]:
    """The masters and the optimizer's moments on the device."""
    if offloads(work):
        return 0, 0
    share = _total(work) / work.shards * (FP32 if work.traits.master_weights else work.width)
    return share, share * work.moments


def fsdp_moments(work: Workload, held: Activations) -> Iterator[Moment]:
    if work.accumulation == 1:
        yield from _micro_batch(work, held, "none", reduces=True)
    elif work.stage >= 2 and work.traits.stock_engine:
        yield from _micro_batch(work, held, "shards", reduces=True)
    elif work.stage >= 2:
        yield from _micro_batch(work, held, "none", reduces=True, keeps=True)
        yield from _micro_batch(work, held, "shards", reduces=True, keeps=work.accumulation > 2)
    else:
        # Stages 0 and 1 accumulate whole gradients, and keep whole weights, until the last micro-batch.
        yield from _micro_batch(work, held, "whole" if work.accumulation > 2 else "none", reduces=False)
        yield from _micro_batch(work, held, "whole", reduces=True)
    yield Moment("update", gradients=_total(work) * _shard_bytes(work))


def _micro_batch(
    work: Workload, held: Activations, earlier: Earlier, reduces: bool, keeps: bool = False
) -> Iterator[Moment]:
    """With `keeps`, the root, the embedding and the kept blocks stay gathered for the next micro-batch."""
    width, reduced, layers = work.width, work.traits.gradient_bytes, work.shape.layers
    block, head = _groups(work.shape, work.traits.gated_mlp, work.shards, work.tensor)
    total, tied, frees = _total(work), work.shape.tie_embeddings, work.frees_blocks
    embedding = 0 if tied else head.size
    # Bytes for a parameter's gradient, before its group's backward pass and after it.
    before = {"none": 0, "shards": _shard_bytes(work), "whole": reduced}[earlier]
    after = _shard_bytes(work) if reduces else reduced
    # Autograd adds to a whole gradient of its own type at once. Others wait for the group's end.
    adds = earlier == "whole" and width == reduced
    head_gradient = 0 if adds and not tied else head.size * width
    # A group is gathered into one flat buffer, then copied out. One rank alone gathers nothing.
    flat = width * (work.shards > 1)
    prefetch = block.size * flat * frees

    # At stage 3 the last block stays gathered for its backward pass.
    last = block.size * (frees and not work.traits.stock_engine)
    weights = (head.size + last if frees else total) * width
    gathers = earlier == "none" or work.kept_blocks < layers
    if gathers and earlier != "whole":
        # The last block is copied out of its flat buffer while the one before it still has its own.
        buffers = (block.size + (block.size if layers > 1 else head.size)) * flat
        entering = held.below(layers - 1) + held.stream_bytes
        yield Moment(
            "forward", weights + (block.size - last) * width * frees, total * before, buffers, entering
        )
    # The last block's flat buffer lives to the end of the forward pass, where the fused loss peaks.
    # If the block has been freed, the backward pass begins by gathering it.
    lingers = work.fused_loss and gathers and earlier != "whole"
    gathered = block.size * flat * (lingers or (frees and not last))
    yield Moment("loss", weights, total * before, gathered, held.at_loss, held.loss_bytes)
    gradients = total * before + head_gradient
    yield Moment("early backward", weights, gradients, prefetch * (not last), held.at_last_norm)

    finishing = _finishing(work, block, earlier, reduces)
    kept = work.kept_blocks * keeps if reduces else layers
    for index in held.turning_blocks:
        done, below, phase = layers - 1 - index, held.below(index), backward_phase(index, layers)
        above = max(0, kept - 1 - index)
        weights = (
            head.size + (1 + above) * block.size if frees else total - (done - above) * block.size
        ) * width
        gradients = total * before + done * block.size * (after - before) + head_gradient
        coming = prefetch if index else embedding * flat * frees
        # A reduce-scatter's input lives until the next one's is made.
        buffers = coming + block.size * reduced * (reduces and done > 0)
        most = block.largest if adds and not work.compile else block.size
        live, fresh = max((each + min(n, most) * width, min(n, most)) for each, n in held.crests_of(index))
        yield Moment(phase, weights, gradients + fresh * width, buffers, below + live - fresh * width)
        weights -= block.size * width * (index >= kept)
        yield Moment(phase, weights, gradients, coming + finishing, below + held.stream_bytes)

    # The embedding's backward pass; then the root's reduction, and the embedding's.
    weights, frees_root = (head.size + embedding + kept * block.size) * width, reduces and not keeps
    gradients = total * before + layers * block.size * (after - before)
    fresh = head_gradient + head.size * width + tied_sum_bytes(work)
    lingering = block.size * reduced * reduces
    yield Moment("last reduction", weights, gradients + fresh, lingering, held.stream_bytes)
    if earlier == "whole" and not adds:
        yield Moment(
            "last reduction", weights, gradients + embedding * width, lingering + _adding(work, head)
        )
    weights -= head.size * width * frees_root
    # A tied root ends with the norm's small weight.
    finishing = _finishing(work, head._replace(last=0) if tied and reduces else head, earlier, reduces)
    yield Moment("last reduction", weights, gradients + embedding * width * (earlier != "whole"), finishing)
    if not tied:
        weights -= embedding * width * frees_root
        yield Moment("last reduction", weights, gradients + head.size * (after - before), finishing)


def _finishing(work: Workload, group: _Group, earlier: Earlier, reduces: bool) -> float:
    """The most that a group adds to its earlier gradients, as it accumulates or reduces the new ones."""
    width, reduced = work.width, work.traits.gradient_bytes
    if not reduces:
        if earlier == "whole":
            return 0 if width == reduced else _adding(work, group)
        return group.size * reduced + group.last * width * (width != reduced)  # Cast one by one.
    # The gradients are copied into the reduce-scatter's input and freed, and then its output is made.
    own_width = reduced if earlier == "whole" else width
    fresh, accumulated = (0, group.size * reduced) if earlier == "whole" else (group.size * width, 0)
    copying = fresh
    if work.device == "cpu":
        # A GPU does this in one kernel. A CPU pads first, and copies each tensor before it casts it.
        copying += (group.uneven + group.largest * (own_width != reduced)) * own_width
    # With several shards, a loop's variable in FSDP2 keeps the last gradient alive.
    scattering = group.size * reduced / work.shards + group.last * own_width * (work.shards > 1) - accumulated
    return group.size * reduced + max(copying, scattering)


def _adding(work: Workload, group: _Group) -> float:
    """16-bit gradients on their way into whole fp32 ones. A CPU casts each before it adds."""
    return group.size * work.width + group.largest * FP32 * (work.device == "cpu")


def _shard_bytes(work: Workload) -> float:
    """Of a reduced gradient on the device, for each of the model's parameters."""
    return 0 if offloads(work) else work.traits.gradient_bytes / work.shards


def _total(work: Workload) -> float:
    block, head = _groups(work.shape, work.traits.gated_mlp, work.shards, work.tensor)
    return work.shape.layers * block.size + head.size * (1 if work.shape.tie_embeddings else 2)


@lru_cache(maxsize=1024)
def _groups(shape: ModelShape, gated_mlp: bool, shards: int, tensor: int) -> tuple[_Group, _Group]:
    """A block's and the head's, which is as large as the embedding's."""

    def group(parameters: Iterable[ParameterSpec]) -> _Group:
        tensors = [
            [math.ceil(n / tensor) if dim == each.tp_dim else n for dim, n in enumerate(each.shape)]
            for each in parameters
        ]
        padded = [math.ceil(rows / shards) * shards * math.prod(rest) for rows, *rest in tensors]
        uneven = sum(n for n, size in zip(padded, tensors, strict=True) if n != math.prod(size))
        return _Group(sum(padded), uneven, max(padded), padded[-1])

    return group(block_of(shape, gated_mlp).values()), group([shape.embedding])


@dataclass(frozen=True)
class Memory:
    parts: dict[str, int]
    """The live tensors at the step's peak."""
    phase: str
    slack_bytes: int
    runtime_bytes: int
    """The CUDA context and NCCL. On a CPU: the process, gloo, and the checkpoint's copy."""
    host_bytes: int
    """RAM for each rank."""

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def reserved_bytes(self) -> int:
        return self.peak_bytes + self.slack_bytes

    @cached_property
    def required_bytes(self) -> int:
        return self.reserved_bytes + self.runtime_bytes


@lru_cache(maxsize=8192)  # A search asks again for each kind of card.
def estimate_memory(work: Workload, constants: Calibration = CALIBRATED) -> Memory:
    held = activations(work)
    moments = step_moments(work, held)
    masters, optimizer = fsdp_state(work) if work.engine == "fsdp" else deepspeed_state(work)
    top = max(moments, key=lambda moment: moment.total)
    sizes = (
        top.weights,
        masters,
        top.gradients,
        optimizer,
        top.activations,
        top.loss,
        top.buffers + work.workspace_bytes,
    )
    parts = {part: round(size) for part, size in zip(PARTS, sizes, strict=True)}
    taught = round(teacher.resident_bytes(work))
    parts |= {"teacher": taught} if taught else {}
    phase, peak = top.phase, sum(parts.values())
    # Room is left for full chunks of the loss, so that a longer sequence is never said to need less.
    growth = held.full_chunk_loss_bytes - held.loss_bytes
    moments += [each._replace(loss=each.loss + growth) for each in moments if each.loss]
    state = masters + optimizer + taught + work.workspace_bytes
    # A save copies the rank's state to the host, and writes it from there while training goes on.
    # Replicas split the writing.
    staging = checkpoint_bytes(work) / work.ranks
    if work.device == "cpu":
        reserved = (state + max(each.total for each in moments)) * (1 + MALLOC_SLACK)
        slack, runtime = round(reserved) - peak, round(CPU_PROCESS_BYTES + staging + _gloo_bytes(work))
        return Memory(parts, phase, slack, runtime, host_bytes=peak + slack + runtime)
    groups = sum(
        size > 1 for size in (work.shards, work.data_ranks // work.shards, work.tensor, work.context)
    )
    return Memory(
        parts,
        phase,
        slack_bytes=max(0, round(state + _reserved_bytes(work, held, moments, constants)) - peak),
        runtime_bytes=round(CUDA_CONTEXT_BYTES + groups * COMMUNICATOR_BYTES),
        host_bytes=round(GPU_PROCESS_HOST_BYTES + staging + _offloaded_bytes(work)),
    )


def step_moments(work: Workload, held: Activations) -> list[Moment]:
    moments = list(fsdp_moments(work, held) if work.engine == "fsdp" else deepspeed_moments(work, held))
    if work.teacher is None:
        return moments
    more = teacher.loss_bytes(work, chunk_tokens(round(work.rank_tokens), work.device))
    at_loss = [each for each in moments if each.loss]
    # The teacher runs first, beside what earlier micro-batches have left.
    teaching = {"phase": "teacher", "activations": teacher.forward_bytes(work), "loss": 0}
    return [
        *moments,
        *(each._replace(loss=each.loss + more) for each in at_loss),
        *(each._replace(**teaching) for each in at_loss),  # type: ignore[arg-type]
    ]


def checkpoint_bytes(work: Workload) -> int:
    """The fp32 masters and the optimizer's moments."""
    return work.sizes.total * FP32 * (1 + work.moments)


def _reserved_bytes(work: Workload, held: Activations, moments: list[Moment], fit: Calibration) -> float:
    """CUDA's caching allocator keeps a pool for each stream, and never lends from one to another.

    So the peaks of the pools add up, even when they fall at different moments.
    """
    # Reduced gradients are allocated on the stream that reduces them.
    is_apart = work.engine == "fsdp" and work.stage >= 2
    apart = next(each.gradients for each in moments if each.phase == "update") if is_apart else 0
    compute_pool = max(each.total - min(apart, each.gradients) for each in moments)
    # DeepSpeed's own gathers, and FSDP2's messages, are allocated on the stream that gathers.
    strands = work.engine == "deepspeed" and work.stage == 3 and work.traits.stock_engine
    gathers = work.shards > 1 and (work.engine == "fsdp" or strands)
    gather_pool = max(work.sizes.embedding, 2 * work.sizes.block) * work.width / work.tensor * gathers
    # The 16-bit logits are freed before the peak, but leave a block too small for an fp32 copy.
    eager_loss = not work.fused_loss and not work.traits.compiled_loss and work.width < FP32
    logits = work.rank_tokens * work.shape.vocab * work.width * eager_loss
    idle = (
        fit.fragmentation * (held.saved_bytes + held.full_chunk_loss_bytes)
        + fit.idle_block_sets * held.block_bytes
    )
    if gathers and strands:  # Freed weights pile up there while the host runs ahead.
        idle += fit.stranded_share * min(held.saved_bytes, work.sizes.total * work.width)
    return compute_pool + apart + gather_pool + teacher.gather_pool_bytes(work) + logits + idle


def _gloo_bytes(work: Workload) -> float:
    """Inside a gather or a reduce-scatter, gloo makes a copy of the whole message."""
    return max(work.sizes.block, work.sizes.embedding) / work.tensor * FP32 * (work.shards > 1)


def _offloaded_bytes(work: Workload) -> float:
    if work.offload == "none":
        return 0
    masters, moments = state_bytes(work)
    # FSDP2 brings each micro-batch's gradients beside their sum so far.
    gradients = masters * (2 if work.engine == "fsdp" and work.stage >= 2 and work.accumulation > 1 else 1)
    working = masters / FP32 * work.width if work.engine == "deepspeed" and work.offload != "optimizer" else 0
    return gradients + working + (0 if work.offload == "nvme" else masters + moments)
