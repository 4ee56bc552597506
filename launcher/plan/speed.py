"""Estimate the time of a step: arithmetic, memory traffic, kernel launches and exposed collectives."""

import math
from dataclasses import dataclass, replace
from operator import mul

from launcher.plan.activations import FP32, loss_traffic_bytes, state_bytes
from launcher.plan.calibration import CALIBRATED, Calibration
from launcher.plan.hardware import Hardware
from launcher.plan.network import Collective, collective_s, data_parallel, model_parallel, teacher_gathers
from launcher.plan.workload import Teacher, Workload

MEMORY_SHARE = 0.8
"""The share of its memory bandwidth that a streaming kernel achieves."""
FP8_SHARE = 0.85
"""The share of fp8's peak that is left after scaling and casting the operands."""
COMPILED_LAUNCH_SHARE = 0.5
HOST_LINK_BYTES_S = 20e9
HOST_MEMORY_BYTES_S = 100e9
NVME_BYTES_S = 6e9
_COMPILED_PASSES = {
    "none": (28, 4, 8),
    "elementwise": (29, 4, 9),
    "selective": (32, 6, 9),
    "full": (33, 6, 9),
}
"""How often a compiled block's kernels read or write the residual stream, q and k, and the MLP's width.

tests/cuda/test_block.py counts them in the code that inductor generates for an H100.
"""


@dataclass(frozen=True)
class Speed:
    parts_s: dict[str, float]
    """The seconds of one step, by what the GPU is doing or waiting for."""
    rank_tokens: float
    """A rank's tokens in one step."""

    @property
    def step_s(self) -> float:
        return sum(self.parts_s.values())

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.rank_tokens / self.step_s


def estimate_speed(work: Workload, hardware: Hardware, fit: Calibration = CALIBRATED) -> Speed:
    """Time a step. A card that lacks the precision is timed at its fp16 rate; `Plan.fits` refuses it."""
    bandwidth = hardware.gpu.memory_gb_s * 1e9 * MEMORY_SHARE
    micro = {
        "matmul": _matmul_s(work, hardware, fit),
        "attention": _attention_s(work, hardware),
        "memory_traffic": traffic_bytes(work, fit) / bandwidth,
    }
    if work.teacher:
        micro["teacher"] = _teacher_s(work, work.teacher, hardware, fit)
    compute_s = sum(micro.values())
    inner_s = sum(collective_s(each, work, hardware, fit) for each in model_parallel(work))
    # The host runs ahead of the GPU, so launching shows only when the kernels are shorter than it.
    launch_s = work.shape.layers * (fit.launch_s + (fit.tensor_launch_s if work.dims.tp > 1 else 0))
    launch_s *= COMPILED_LAUNCH_SHARE if work.compile else 1
    micro["launching"] = max(0, launch_s - compute_s - inner_s)

    parts = {name: seconds * work.accumulation for name, seconds in micro.items()}
    busy_s = max(compute_s + inner_s, launch_s)
    parts["communication"] = inner_s * work.accumulation + _data_parallel_s(work, hardware, fit, busy_s)
    parts["optimizer"] = _optimizer_s(work, hardware, bandwidth)
    parts["stragglers"] = sum(parts.values()) * fit.jitter * math.log2(hardware.nodes)
    return Speed(parts, work.rank_tokens * work.accumulation)


def _teacher_s(work: Workload, teacher: Teacher, hardware: Hardware, fit: Calibration) -> float:
    """Time the teacher's forward pass, as a third of a training pass. Its all-gathers overlap with it."""
    precision = "fp32" if teacher.width == FP32 else "bf16"
    alone = replace(
        work,
        shape=teacher.shape,
        precision=precision,
        activation_checkpointing="none",
        zero_stage=0,
        teacher=None,
    )
    traffic_s = traffic_bytes(alone, fit) / (hardware.gpu.memory_gb_s * 1e9 * MEMORY_SHARE)
    forward_s = (_matmul_s(alone, hardware, fit) + _attention_s(alone, hardware) + traffic_s) / 3
    return max(forward_s, sum(collective_s(each, work, hardware, fit) for each in teacher_gathers(work)))


def _peak_flops(work: Workload, hardware: Hardware) -> float:
    """Return the peak FLOP/s for everything but the blocks' projections, which alone run in fp8."""
    precision = "bf16" if work.precision == "fp8" else work.precision
    return hardware.gpu.peak_flops(precision) or hardware.gpu.fp16_tflops * 1e12


def recomputed_weights(work: Workload) -> float:
    """Count the weights in the matrix products that the backward pass recomputes."""
    shape = work.shape
    q, kv = (heads * shape.head_dim * shape.hidden for heads in (shape.heads, shape.kv_heads))
    o, up = q, shape.hidden * shape.ffn
    if work.activation_checkpointing not in ("elementwise", "selective"):
        # Recomputing stops before down, whose output nothing needs.
        return work.recomputed_blocks * (q + 2 * kv + o + up * (2 if work.traits.gated_mlp else 1))
    if work.traits.stock_engine:
        return shape.layers * (kv + o + up) if work.activation_checkpointing == "selective" else 0
    # A collective's result is saved, but only the compiler then skips the product that fed it.
    scatters, exchanges = work.dims.tp > 1, work.dims.cp > 1
    if work.activation_checkpointing == "elementwise":
        return shape.layers * o if scatters and not work.compile else 0
    if exchanges:
        qkv = 0 if work.compile else q + 2 * kv
    elif scatters:
        qkv = q + kv
    else:
        qkv = kv
    return shape.layers * (qkv + (0 if scatters and work.compile else o) + up)


def _matmul_s(work: Workload, hardware: Hardware, fit: Calibration) -> float:
    shape, tokens = work.shape, work.rank_tokens
    # Forward, and two products backward.
    weights: float = 3 * shape.layers * work.sizes.block + recomputed_weights(work)
    if work.traced:  # Experts use only some of their weights for a token.
        weights = (work.traced.flops / 2 - 3 * work.sizes.embedding) * (
            1 + work.recomputed_blocks / shape.layers / 3
        )

    rate = _peak_flops(work, hardware) * hardware.gpu.matmul_share
    fp8 = hardware.gpu.peak_flops("fp8") if work.precision == "fp8" else None
    block_rate = fp8 * hardware.gpu.matmul_share * FP8_SHARE if fp8 else rate
    # Small products leave tiles empty, and spend longer on loading and storing them.
    rows, columns = tokens * work.dims.tp, shape.hidden / math.sqrt(work.dims.tp)
    half = 0 if hardware.is_cpu else fit.half_speed_width
    slowdown = 1 + half / columns + half / rows
    return 2 * tokens * (weights / block_rate + 3 * work.sizes.embedding / rate) * slowdown


def _attention_s(work: Workload, hardware: Hardware) -> float:
    """Time two causal products forward and five backward, since flash attention recomputes the scores."""
    shape = work.shape
    if work.traced:
        return 0  # It was traced with the other products.
    products = 7 * shape.layers + 2 * work.recomputed_blocks
    flops = products * shape.heads * shape.head_dim * work.seq_len * work.rank_tokens
    return flops / (_peak_flops(work, hardware) * hardware.gpu.attention_share)


def block_traffic_bytes(work: Workload, fit: Calibration = CALIBRATED) -> float:
    """Count the reads and writes of the norms, the residual sums, RoPE and the MLP's activation."""
    shape, again = work.shape, work.rerun_blocks
    rotated = (shape.heads + shape.kv_heads) * shape.head_dim * (2 if shape.qk_norm else 1)
    if work.compile and not work.traits.stock_engine:
        sizes = (shape.hidden, rotated, shape.ffn)
        mode = work.activation_checkpointing if isinstance(work.activation_checkpointing, str) else "full"
        plain, rerun = (sum(map(mul, _COMPILED_PASSES[each], sizes)) for each in ("none", mode))
        return ((shape.layers - again) * plain + again * rerun) * work.rank_tokens * work.width
    mlp_forward, mlp_backward = (3, 5) if work.traits.gated_mlp else (2, 3)
    forward = 8 * shape.hidden + 2 * rotated + mlp_forward * shape.ffn
    backward = 10 * shape.hidden + 2 * rotated + mlp_backward * shape.ffn
    elements = ((shape.layers + again) * forward + shape.layers * backward) * work.rank_tokens
    return elements * work.width * (1 if work.compile else fit.eager_traffic)


def traffic_bytes(work: Workload, fit: Calibration = CALIBRATED) -> float:
    """Count the reads and writes of one micro-batch's memory-bound kernels.

    tests/cuda/test_recipes.py compares the sum with a count on the CUDA stand-in.
    """
    shape, tokens = work.shape, work.rank_tokens
    blocks, again = block_traffic_bytes(work, fit), work.rerun_blocks
    if not work.traits.flash_attention:
        # Scaling, masking, softmax and dropout each read and write the scores, in every pass.
        blocks += (2 * shape.layers + again) * tokens * shape.heads * work.seq_len * 8 * FP32
    return blocks + loss_traffic_bytes(work) + _gradient_traffic_bytes(work) + 2 * _copied_out_bytes(work)


def _gradient_traffic_bytes(work: Workload) -> float:
    """Count the reads and writes that add a micro-batch's gradients to the step's sum."""
    parameters, width, summed = work.sizes.total / work.dims.tp, work.width, work.traits.gradient_bytes
    is_packed = (
        work.zero_stage >= 2
        if work.engine == "fsdp"
        else work.zero_stage == 3 and not work.traits.stock_engine
    )
    if is_packed:  # One pass writes a reduce-scatter's input. Only the rank's shard is added up.
        return parameters * (width + summed + 3 * summed / work.dims.dp_shard)
    return parameters * (width + 2 * summed)


def _copied_out_bytes(work: Workload) -> float:
    """Count the weights that an average micro-batch gathers into a buffer and copies out of it."""
    gathers = (each for each in data_parallel(work) if each.kind == "all_gather" and each.beside)
    return sum(each.whole_bytes * len(each.micro_batches) for each in gathers) / work.accumulation


def _data_parallel_s(work: Workload, hardware: Hardware, fit: Calibration, micro_s: float) -> float:
    """Return the time that gathering weights and reducing gradients add to one step."""
    timed = [
        (each, collective_s(each, work, hardware, fit) + _host_link_s(each, work, hardware))
        for each in data_parallel(work)
    ]
    forward_s = micro_s / (3 + work.recomputed_blocks / work.shape.layers)

    def exposed_s(number: int) -> float:
        total_s = 0.0
        for name, beside_s in ((None, 0), ("forward", forward_s), ("backward", micro_s - forward_s)):
            sent_s = sum(s for each, s in timed if each.beside == name and number in each.micro_batches)
            # One unit has no kernels beside it: the first to be gathered, or the last to be reduced.
            hidden_s = 0 if hardware.is_cpu else min(sent_s * (1 - 1 / (work.shape.layers + 1)), beside_s)
            total_s += sent_s - hidden_s * (1 - fit.contention)
        return total_s

    # Only the first and the last micro-batch differ from the others.
    between = max(0, work.accumulation - 2)
    return sum(map(exposed_s, {0, work.accumulation - 1})) + between * exposed_s(1)


def _host_link_s(each: Collective, work: Workload, hardware: Hardware) -> float:
    """Time the copy of offloaded shards from the host before a gather, or to it after a reduction."""
    if work.offload == "none" or hardware.is_cpu or each.group != "shard":
        return 0
    if each.kind != "all_gather":
        widening = FP32 / work.traits.gradient_bytes
    elif work.engine == "fsdp":  # FSDP2 casts the masters on the device.
        widening = FP32 / work.width
    else:
        widening = 0 if work.offload == "optimizer" else 1
    return each.whole_bytes / work.dims.dp_shard * widening / HOST_LINK_BYTES_S


def _optimizer_s(work: Workload, hardware: Hardware, bandwidth: float) -> float:
    """Time the update, which reads and writes masters and moments, and reads the gradients twice."""
    masters, moments = state_bytes(work)
    traffic = 4 * masters + 2 * moments
    if work.offload == "none" or hardware.is_cpu:
        return traffic / bandwidth
    swapped_s = 2 * (masters + moments) / NVME_BYTES_S if work.offload == "nvme" else 0
    return (traffic / HOST_MEMORY_BYTES_S + swapped_s) * hardware.ranks_per_node
