"""Memory of the fullest rank: live tensors, the allocator's slack, and what the process needs besides."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from launcher.plan import teacher
from launcher.plan.activations import FP32, Activations, activations
from launcher.plan.calibration import CALIBRATED, Calibration
from launcher.plan.deepspeed_memory import deepspeed_moments, deepspeed_state
from launcher.plan.fsdp_memory import fsdp_moments, fsdp_state
from launcher.plan.moments import Moment, state_bytes
from launcher.plan.workload import Workload
from pretrain_kernels.chunks import chunk_tokens

PARTS = ("weights", "masters", "gradients", "optimizer", "activations", "loss", "buffers")
GIB = 2**30
CUDA_CONTEXT_BYTES = 0.9 * GIB
"""The driver's reserve, the context and loaded kernels. An estimate."""
COMMUNICATOR_BYTES = 0.6 * GIB
"""NCCL's buffers, for each process group that is used. An estimate."""
GPU_PROCESS_HOST_BYTES = 3 * GIB
CPU_PROCESS_BYTES = 0.6 * GIB
MALLOC_SLACK = 0.1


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
