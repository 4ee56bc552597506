"""Estimate the time of one step: arithmetic, memory traffic, kernel launches and collectives."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import mul
from typing import Literal, NamedTuple

from launcher.plan.activations import FP32, loss_traffic_bytes, state_bytes
from launcher.plan.calibration import (
    ATTENTION_HALF_SPEED_KEYS,
    CALIBRATED,
    CONTENTION,
    EARLY_FLASH_SPEED,
    LINK_HOP_S,
    NARROW_HEAD_POWER,
    NETWORK_HOP_S,
    STRAGGLER_SHARE,
    Calibration,
)
from launcher.plan.experts import (
    LOAD_FOR_SPEED,
    ExpertBytes,
    expert_traffic_bytes,
    expert_weights,
    resending_blocks,
)
from launcher.plan.hardware import Hardware
from launcher.plan.muon import muon_work
from launcher.plan.pipeline import distinct_ranks, rank_work
from launcher.plan.workload import Teacher, Workload, matrix_count
from launcher.recipe.shape import ModelShape

Group = Literal[
    "shard", "replica", "tensor", "context", "expert", "expert_shard", "expert_replica", "teacher", "pipeline"
]
Kind = Literal["all_gather", "reduce_scatter", "reduce", "all_reduce", "all_to_all", "send"]
Pass = Literal["forward", "backward"]
MEMORY_SHARE = 0.8
"""The share of its memory bandwidth that a streaming kernel achieves."""
FP8_SHARE = 0.85
"""The share of fp8's peak that is left after scaling and casting the operands."""
COMPILED_LAUNCH_SHARE = 0.5
SPARSE_LAUNCHES = 2
"""A block with experts launches about this many times a dense one's kernels."""
GROUPED_FAMILIES = ("hopper", "blackwell", "cdna")
"""The cards on which torch has a grouped product, in bf16. Elsewhere it launches one for each expert."""
PRODUCT_LAUNCH_S = 1.5e-5
EXCHANGE_WAIT_S = 3e-4
"""How long the device idles when the host has waited for an exchange's sizes. An assumption."""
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

_MUON_PASSES = 12
"""How many more fp32 reads and writes of a shard Muon's separate kernels make than one fused kernel."""


class Collective(NamedTuple):
    """Messages of one kind, sent in each of the given micro-batches."""

    group: Group
    kind: Kind
    whole_bytes: float
    """The sum over the messages: an all-gather's output, or any other kind's input."""
    messages: float
    micro_batches: range
    beside: Pass | None = None
    """The pass that overlaps with it, if any."""


def ranks_and_stride(work: Workload, group: Group) -> tuple[int, int]:
    """Return the group's size, and the distance between its ranks."""
    match group:
        case "shard":
            return work.dims.dp_shard, work.dims.tp
        case "replica":
            return work.dims.dp_replicate, work.dims.tp * work.dims.dp_shard
        case "tensor":
            return work.dims.tp, 1
        case "context":
            return work.dims.cp, work.dims.tp
        case "expert":
            return work.dims.ep, 1
        case "expert_shard":
            return work.dims.expert_shards, work.dims.ep
        case "expert_replica":
            return work.dims.expert_replicas, work.dims.ep * work.dims.expert_shards
        case "teacher":
            return work.teacher.shards if work.teacher else 1, 1
        case "pipeline":
            return work.dims.pp, work.dims.stage_size


def data_parallel(work: Workload) -> Iterator[Collective]:
    """Yield the weight gathers and gradient reductions: a message for each block and one for the rest."""
    units, parameters = (
        work.shape.layers + 1,
        (work.sizes.total - _experts_apart(work, 0, work.shape.layers)) / work.dims.tp,
    )
    weights, gradients = parameters * work.width, parameters * work.traits.gradient_bytes
    every = range(work.accumulation)
    last = every[-1:]
    if work.engine == "deepspeed" and work.zero_stage < 3:
        when: tuple[range, Pass | None] = (every, "backward") if work.zero_stage == 2 else (last, None)
        if work.zero_stage == 0 or work.has_bf16_optimizer or work.traits.stock_engine:
            yield Collective("shard" if work.zero_stage else "replica", "all_reduce", gradients, units, *when)
        else:  # Each bucket goes to the rank that owns it, and is cut where two ranks' ranges meet.
            messages = parameters / work.sizes.deepspeed_bucket + work.dims.dp_shard
            yield Collective("shard", "reduce", gradients, messages, *when)
        yield Collective("shard", "all_gather", weights, units, last)  # After the update.
        return
    yield from _gathers(work)
    yield Collective(
        "shard", "reduce_scatter", gradients, units, every if work.zero_stage >= 2 else last, "backward"
    )
    yield Collective("replica", "all_reduce", gradients / work.dims.dp_shard, units, last, "backward")
    if work.shape.moe and work.dims.has_expert_mesh:
        yield from _of_experts(work)


def _experts_apart(work: Workload, start: int, stop: int) -> int:
    """Count the parameters in these blocks that are sharded over the experts' own mesh."""
    return work.sizes.experts_of(start, stop) if work.dims.has_expert_mesh else 0


def _of_experts(work: Workload) -> Iterator[Collective]:
    """Yield the gathers and reductions on the experts' own mesh."""
    layers, every, sparse = work.shape.layers, range(work.accumulation), work.shape.sparse_layers
    block = work.sizes.block_experts / work.dims.ep
    gathers: list[tuple[range, range, Pass]] = [(sparse, every[:1], "forward")]
    if work.frees_blocks:
        gathers.append((range(max(work.kept_blocks, sparse.start), layers), every[1:], "forward"))
        gathers.append(
            (sparse if work.traits.stock_engine else sparse[: -work.dims.chunks], every, "backward")
        )
    for blocks, when, beside in gathers:
        if blocks:
            yield Collective(
                "expert_shard", "all_gather", len(blocks) * block * work.width, len(blocks), when, beside
            )
    gradients, when = (
        len(sparse) * block * work.traits.gradient_bytes,
        every if work.zero_stage >= 2 else every[-1:],
    )
    yield Collective("expert_shard", "reduce_scatter", gradients, len(sparse), when, "backward")
    shard = gradients / work.dims.expert_shards
    yield Collective("expert_replica", "all_reduce", shard, len(sparse), every[-1:], "backward")


def _gathers(work: Workload) -> Iterator[Collective]:
    """Yield the weight gathers of FSDP2 and of DeepSpeed's stage 3."""
    layers, every = work.shape.layers, range(work.accumulation)
    size = work.width / work.dims.tp
    weights, table = (work.sizes.total - _experts_apart(work, 0, layers)) * size, work.sizes.embedding * size
    if work.traits.stock_engine:
        whole = Collective("shard", "all_gather", weights, layers + 1, every, "forward")
        yield whole if work.zero_stage >= 2 else whole._replace(micro_batches=every[:1])
        if work.zero_stage == 3:
            yield whole._replace(beside="backward")
        return
    # FSDP2 never frees the head within a step, nor an embedding that is the head. DeepSpeed frees both.
    tied, is_fsdp = work.shape.tie_embeddings, work.engine == "fsdp"
    head_gathers = 1 if not is_fsdp and work.frees_blocks else 0
    embedding_gathers = 0 if (is_fsdp and tied) or not work.has_embedding else 1
    tied_head = table * head_gathers if tied else 0
    yield Collective(
        "shard", "all_gather", weights + tied_head, layers + 1 + embedding_gathers, every[:1], "forward"
    )
    if work.frees_blocks:
        # A stage's last block stays from one pass to the other, and the kept ones until the next micro-batch.
        again: list[tuple[Pass, int, int, int, range]] = [
            ("forward", work.kept_blocks, layers, head_gathers, every[1:]),
            ("backward", 0, layers - work.dims.chunks, embedding_gathers, every),
        ]
        for beside, start, stop, tables, when in again:
            blocks = (work.sizes.blocks(start, stop) - _experts_apart(work, start, stop)) * size
            if messages := stop - start + tables:
                yield Collective("shard", "all_gather", blocks + tables * table, messages, when, beside)


def model_parallel(work: Workload) -> Iterator[Collective]:
    """Yield the tensor, context and expert collectives. The next kernel needs each, so none overlaps."""
    shape, every = work.shape, range(work.accumulation)
    passes, again = 2 * shape.layers, work.rerun_blocks
    # Our blocks keep what scatters and all-to-alls return, unless they are recomputed in full.
    resent = again if work.traits.stock_engine else work.recomputed_blocks
    if work.dims.tp > 1:
        # A gather before attention and the MLP, and a scatter after. Recomputing stops before the last.
        # The embedding and the head add one of each to a pass.
        stream = work.rank_tokens * work.dims.tp * shape.hidden * work.width
        ends = work.has_embedding + work.has_head
        gathers, scatters = 2 * passes + ends + 2 * again, 2 * passes + ends + resent
        if shape.moe and not shape.moe.shared:  # Routed experts take a rank's own tokens.
            gathers -= 2 * len(shape.sparse_layers) + len(range(shape.moe.dense_layers, again))
            scatters -= 2 * len(shape.sparse_layers)
        yield Collective("tensor", "all_gather", gathers * stream, gathers, every)
        yield Collective("tensor", "reduce_scatter", scatters * stream, scatters, every)
    if work.dims.cp > 1:
        # q, k, v and the output go through all-to-alls. With few key heads, several ranks get the same one.
        kv_heads = math.lcm(max(1, shape.kv_heads // work.dims.tp), work.dims.cp) * work.dims.tp
        exchanged = work.rank_tokens * 2 * (shape.heads + kv_heads) * shape.head_dim * work.width
        yield Collective("context", "all_to_all", (passes + resent) * exchanged, passes + resent, every)
    if shape.moe and work.dims.ep > 1:
        # There and back in each pass. The pairs' weights go one way, as a further column.
        one, sparse = ExpertBytes.of(work, shape.moe), len(shape.sparse_layers)
        weighted = 2 * sparse + resending_blocks(work)
        sent = one.received * (2 * sparse + weighted * (1 + 1 / shape.hidden))
        yield Collective("expert", "all_to_all", sent, 2 * sparse + weighted, every)


def between_stages(work: Workload) -> Iterator[Collective]:
    """Yield what a pipeline's rank sends: outputs, its inputs' gradients, and a tied weight's gradient."""
    if part := work.part:
        sends, every = 2 * work.dims.chunks - work.tables, range(work.accumulation)
        yield Collective("pipeline", "send", sends * _stream_bytes(work), sends, every)
        if part.is_tied:
            shard = work.sizes.embedding / work.dims.tp / work.dims.dp_shard * work.traits.gradient_bytes
            yield Collective("pipeline", "send", shard, 1, every[-1:])


def _stream_bytes(work: Workload) -> float:
    return work.rank_tokens * work.shape.hidden * work.width


def teacher_gathers(work: Workload) -> Iterator[Collective]:
    if teacher := work.teacher:
        shape, every = teacher.shape, range(work.accumulation)
        # Its head is gathered only once.
        weights = (shape.parameter_count - shape.vocab * shape.hidden) * teacher.width
        yield Collective("teacher", "all_gather", weights, shape.layers, every, "forward")


@dataclass(frozen=True)
class Ring:
    """The ranks that take part in a collective."""

    size: int
    bytes_per_s: float
    hop_s: float

    def gather_s(self, whole_bytes: float) -> float:
        """Time an all-gather, a reduce-scatter or an all-to-all: each rank sends all but its own share."""
        return (self.size - 1) * (whole_bytes / self.size / self.bytes_per_s + self.hop_s)

    def all_reduce_s(self, whole_bytes: float) -> float:
        """Time a reduce-scatter and an all-gather. Where latency would dominate, NCCL uses a tree."""
        hops = min(self.size - 1, 2 * self.size.bit_length())
        return 2 * ((self.size - 1) * whole_bytes / self.size / self.bytes_per_s + hops * self.hop_s)


def ring_of(size: int, stride: int, hardware: Hardware, fit: Calibration) -> Ring:
    """Return the ring of `size` ranks that lie `stride` apart. `stride` such rings run at once."""
    link = hardware.gpu.link_gb_s * 1e9 * hardware.gpu.link_share
    if size * stride <= hardware.gpus_per_node:
        return Ring(size, link, LINK_HOP_S)
    # NCCL runs one ring through each network card, so a group has the cards of all its members on a node.
    members = max(1, hardware.gpus_per_node // stride)
    network = members * hardware.network_gbit_s / 8 * 1e9 * fit.network_share
    return Ring(size, min(link, network), (NETWORK_HOP_S + (members - 1) * LINK_HOP_S) / members)


def collective_s(each: Collective, work: Workload, hardware: Hardware, fit: Calibration) -> float:
    """Time one micro-batch's messages. A reduce passes along the ring once, as a reduce-scatter does."""
    if each.group == "expert":
        return each.messages * _all_to_all_s(each.whole_bytes / each.messages, work.dims.ep, hardware, fit)
    ranks, messages = ring_of(*ranks_and_stride(work, each.group), hardware, fit), each.messages
    if work.traits.bucket_bytes and each.group in ("shard", "replica"):
        messages = max(messages, each.whole_bytes / work.traits.bucket_bytes)
    time_s = ranks.all_reduce_s if each.kind == "all_reduce" else ranks.gather_s
    return messages * time_s(each.whole_bytes / messages)


def _all_to_all_s(sent_bytes: float, ranks: int, hardware: Hardware, fit: Calibration) -> float:
    """Time an all-to-all of neighbours. What leaves a node goes through the sender's own network card."""
    near = min(ranks, hardware.gpus_per_node)
    inside_s = ring_of(near, 1, hardware, fit).gather_s(sent_bytes * near / ranks)
    card = hardware.network_gbit_s / 8 * 1e9 * fit.network_share
    across_s = sent_bytes * (1 - near / ranks) / card + NETWORK_HOP_S
    return max(inside_s, across_s) if near < ranks else inside_s


def _send_s(sent_bytes: float, work: Workload, hardware: Hardware, fit: Calibration) -> float:
    """Time a message to the next stage. Between nodes, it goes through the sender's own network card."""
    if work.dims.world_size <= hardware.gpus_per_node:
        link = ring_of(2, 1, hardware, fit)
        return sent_bytes / link.bytes_per_s + link.hop_s
    return sent_bytes / (hardware.network_gbit_s / 8 * 1e9 * fit.network_share) + NETWORK_HOP_S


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
    parts = _pipeline_s(work, hardware, fit) if work.dims.pp > 1 else _rank_s(work, hardware, fit).parts_s
    parts["stragglers"] = sum(parts.values()) * STRAGGLER_SHARE * math.log2(hardware.nodes)
    return Speed(parts, work.rank_tokens * work.accumulation / work.dims.pp)


class _RankTime(NamedTuple):
    parts_s: dict[str, float]
    """Its step, if it never waited for another stage."""
    ends_s: float
    """Its first forward pass and its last backward pass, with the gathers and reductions that they expose."""


def _pipeline_s(work: Workload, hardware: Hardware, fit: Calibration) -> dict[str, float]:
    """The slowest rank sets the pace. It also idles while the pipeline fills and drains: the bubble."""
    counts, dims = distinct_ranks(work), work.dims
    ranks = {rank: _rank_s(rank_work(work, rank), hardware, fit) for rank in counts}
    slowest = max(ranks.values(), key=lambda each: sum(each.parts_s.values()))
    # The first micro-batch passes a stage of each other rank on its way in, and the last on its way back.
    others_s = sum(each.ends_s * counts[rank] for rank, each in ranks.items()) - slowest.ends_s
    hops_s = 2 * (dims.pp - 1) * _send_s(_stream_bytes(work), work, hardware, fit)
    return slowest.parts_s | {"bubble": others_s / dims.chunks + hops_s}


def _between_stages_s(work: Workload, hardware: Hardware, fit: Calibration, micro_s: float) -> float:
    """Return the time that a pipeline's messages add to one step. Plain 1F1B waits for each exchange."""
    total_s = 0.0
    for each in between_stages(work):
        sent_s = each.messages * _send_s(each.whole_bytes / each.messages, work, hardware, fit)
        hides = work.dims.chunks > 1 and len(each.micro_batches) > 1 and not hardware.is_cpu
        total_s += len(each.micro_batches) * (sent_s - hides * min(sent_s, micro_s) * (1 - CONTENTION))
    return total_s


def _rank_s(work: Workload, hardware: Hardware, fit: Calibration) -> _RankTime:
    work, bandwidth = work.with_load(LOAD_FOR_SPEED), hardware.gpu.memory_gb_s * 1e9 * MEMORY_SHARE
    sparse = len(work.shape.sparse_layers)
    micro = {
        "matmul": _matmul_s(work, hardware, fit),
        "attention": _attention_s(work, hardware),
        "memory_traffic": traffic_bytes(work, fit) / bandwidth,
    }
    if work.teacher:
        micro["teacher"] = _teacher_s(work, work.teacher, hardware, fit)
    kernel_speed = hardware.gpu.kernel_speed
    micro = {name: seconds / kernel_speed for name, seconds in micro.items()}
    compute_s = sum(micro.values())
    inner_s = sum(collective_s(each, work, hardware, fit) for each in model_parallel(work))
    inner_s += sparse * EXCHANGE_WAIT_S if work.dims.ep > 1 else 0
    # The host runs ahead of the GPU, so launching shows only when the kernels are shorter than it.
    launch_s = work.shape.layers * (fit.launch_s + (fit.tensor_launch_s if work.dims.tp > 1 else 0))
    launch_s += sparse * (SPARSE_LAUNCHES - 1) * fit.launch_s
    launch_s *= COMPILED_LAUNCH_SHARE if work.compile else 1
    if work.shape.moe and (hardware.gpu.family not in GROUPED_FAMILIES or work.precision in ("fp32", "fp16")):
        launch_s += sparse * 9 * work.shape.moe.experts / work.dims.ep * PRODUCT_LAUNCH_S
    launch_s /= kernel_speed if hardware.is_cpu else 1
    micro["launching"] = max(0, launch_s - compute_s - inner_s)

    parts = {name: seconds * work.accumulation for name, seconds in micro.items()}
    busy_s = max(compute_s + inner_s, launch_s)
    exposed_s, at_ends_s = _data_parallel_s(work, hardware, fit, busy_s)
    exposed_s += _between_stages_s(work, hardware, fit, busy_s)
    parts["communication"] = inner_s * work.accumulation + exposed_s
    update_s = _optimizer_s(work, hardware, bandwidth) + (muon_s(work, hardware, fit) if work.muon else 0)
    parts["optimizer"] = update_s / kernel_speed
    # Other trainers gather before the first micro-batch and reduce after the last, on all stages at once.
    return _RankTime(parts, busy_s + (0 if work.traits.stock_engine else at_ends_s))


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
        dims=replace(work.dims, ep=1),
        load=1.0,
    )
    traffic_s = traffic_bytes(alone, fit) / (hardware.gpu.memory_gb_s * 1e9 * MEMORY_SHARE)
    forward_s = (_matmul_s(alone, hardware, fit) + _attention_s(alone, hardware) + traffic_s) / 3
    return max(forward_s, sum(collective_s(each, work, hardware, fit) for each in teacher_gathers(work)))


def _peak_flops(work: Workload, hardware: Hardware) -> float:
    """Return the peak FLOP/s for everything but the blocks' projections, which alone run in fp8."""
    precision = "bf16" if work.precision == "fp8" else work.precision
    return hardware.gpu.peak_flops(precision) or hardware.gpu.fp16_tflops * 1e12


def recomputed_weights(work: Workload) -> float:
    """Count the weights in the matrix products that the backward pass recomputes, but for routed experts'."""
    shape = work.shape
    q, kv = (heads * shape.head_dim * shape.hidden for heads in (shape.heads, shape.kv_heads))
    o, up = q, shape.hidden * _mean_mlp_width(shape, work.rerun_blocks)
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


def _mean_mlp_width(shape: ModelShape, blocks: int) -> float:
    """Average the width of the MLPs that every token goes through, over the first blocks."""
    if not (moe := shape.moe) or blocks <= moe.dense_layers:
        return shape.ffn
    return (moe.dense_layers * shape.ffn + (blocks - moe.dense_layers) * moe.shared * moe.ffn) / blocks


def _matmul_s(work: Workload, hardware: Hardware, fit: Calibration) -> float:
    shape, tokens = work.shape, work.rank_tokens
    # Forward, and two products backward.
    weights: float = 3 * (work.sizes.blocks(0, shape.layers) - work.sizes.experts) + recomputed_weights(work)
    if work.traced:  # Experts use only some of their weights for a token.
        weights = (work.traced.flops / 2 - 3 * work.sizes.embedding) * (
            1 + work.recomputed_blocks / shape.layers / 3
        )

    share = hardware.gpu.matmul_share * hardware.gpu.sustained_share
    rate = _peak_flops(work, hardware) * share
    fp8 = hardware.gpu.peak_flops("fp8") if work.precision == "fp8" else None
    block_rate = fp8 * share * FP8_SHARE if fp8 else rate
    # Small products leave tiles empty, and spend longer on loading and storing them.
    rows, columns = tokens * work.dims.tp, shape.hidden / math.sqrt(work.dims.tp)
    half = 0 if hardware.is_cpu else fit.half_speed_width
    slowdown = 1 + half / columns + half / rows
    seconds = 2 * tokens * (weights / block_rate + 3 * work.sizes.embedding * work.has_head / rate) * slowdown
    if moe := shape.moe:  # We multiply for the experts in 16 bits, also in an fp8 run.
        rows, columns = tokens * moe.active * work.dims.ep / moe.experts, min(moe.ffn, shape.hidden)
        expert_rate = block_rate if work.traits.stock_engine else rate
        seconds += 2 * tokens * expert_weights(work, moe) / expert_rate * (1 + half / columns + half / rows)
    return seconds


def _attention_s(work: Workload, hardware: Hardware) -> float:
    """Time two causal products forward and five backward, since flash attention recomputes the scores."""
    shape = work.shape
    if work.traced:
        return 0  # It was traced with the other products.
    products = 7 * shape.layers + 2 * work.recomputed_blocks
    flops = products * shape.heads * shape.head_dim * shape.attention_span(work.seq_len) * work.rank_tokens
    return flops / (_peak_flops(work, hardware) * _attention_share(work, hardware))


def _attention_share(work: Workload, hardware: Hardware) -> float:
    """Return the share of the peak that the kernel reaches. `auto` is sure only of FlashAttention-2."""
    gpu, shape = hardware.gpu, work.shape
    if hardware.is_cpu:
        return gpu.attention_share
    share = gpu.attention_share
    if work.traits.early_flash or work.attention == "efficient":
        share *= EARLY_FLASH_SPEED
    elif work.width < FP32:
        share = {"cudnn": gpu.cudnn_share, "flash3": gpu.flash3_share}.get(work.attention) or share
    narrowness: float = min(1, shape.head_dim / 128) ** NARROW_HEAD_POWER
    return share * narrowness / (1 + ATTENTION_HALF_SPEED_KEYS / shape.attention_span(work.seq_len))


def block_traffic_bytes(work: Workload, fit: Calibration = CALIBRATED) -> float:
    """Count the reads and writes of the norms, the residual sums, RoPE and the MLP's activation."""
    shape, again = work.shape, work.rerun_blocks
    rotated = (shape.heads + shape.kv_heads) * shape.head_dim * (2 if shape.qk_norm else 1)
    ffn = _mean_mlp_width(shape, shape.layers)
    if work.compile and not work.traits.stock_engine:
        sizes = (shape.hidden, rotated, ffn)
        mode = work.activation_checkpointing if isinstance(work.activation_checkpointing, str) else "full"
        plain, rerun = (sum(map(mul, _COMPILED_PASSES[each], sizes)) for each in ("none", mode))
        return ((shape.layers - again) * plain + again * rerun) * work.rank_tokens * work.width
    mlp_forward, mlp_backward = (3, 5) if work.traits.gated_mlp else (2, 3)
    forward = 8 * shape.hidden + 2 * rotated + mlp_forward * ffn
    backward = 10 * shape.hidden + 2 * rotated + mlp_backward * ffn
    elements = ((shape.layers + again) * forward + shape.layers * backward) * work.rank_tokens
    return elements * work.width * (1 if work.compile else fit.eager_traffic)


def traffic_bytes(work: Workload, fit: Calibration = CALIBRATED) -> float:
    """Count the reads and writes of one micro-batch's memory-bound kernels.

    tests/cuda/test_recipes.py compares the sum with a count on the CUDA stand-in.
    """
    shape, tokens = work.shape, work.rank_tokens
    blocks, again = block_traffic_bytes(work, fit), work.rerun_blocks
    blocks += expert_traffic_bytes(work, shape.moe) if shape.moe else 0
    if not work.traits.flash_attention:
        # Scaling, masking, softmax and dropout each read and write the scores, in every pass.
        blocks += (2 * shape.layers + again) * tokens * shape.heads * work.seq_len * 8 * FP32
    loss = loss_traffic_bytes(work) if work.has_head else 0
    return blocks + loss + _gradient_traffic_bytes(work) + 2 * _copied_out_bytes(work)


def _gradient_traffic_bytes(work: Workload) -> float:
    """Count the reads and writes that add a micro-batch's gradients to the step's sum."""
    parameters, width, summed = work.rank_parameters, work.width, work.traits.gradient_bytes
    is_packed = (
        work.zero_stage >= 2
        if work.engine == "fsdp"
        else work.zero_stage == 3 and not work.traits.stock_engine
    )
    if is_packed:  # One pass writes a reduce-scatter's input. Only the rank's shard is added up.
        return parameters * (width + summed) + 3 * summed * work.shard_parameters
    return parameters * (width + 2 * summed)


def _copied_out_bytes(work: Workload) -> float:
    """Count the weights that an average micro-batch gathers into a buffer and copies out of it."""
    gathers = (each for each in data_parallel(work) if each.kind == "all_gather" and each.beside)
    return sum(each.whole_bytes * len(each.micro_batches) for each in gathers) / work.accumulation


def _data_parallel_s(
    work: Workload, hardware: Hardware, fit: Calibration, micro_s: float
) -> tuple[float, float]:
    """Return the time that gathering weights and reducing gradients add to one step.

    Also return the part of it that falls in the first forward pass and the last backward pass.
    """
    timed = [
        (each, collective_s(each, work, hardware, fit) + _host_link_s(each, work, hardware))
        for each in data_parallel(work)
    ]
    forward_s = micro_s / (3 + work.recomputed_blocks / work.shape.layers)

    passes = (None, 0), ("forward", forward_s), ("backward", micro_s - forward_s)

    def exposed_s(number: int, passes: Sequence[tuple[str | None, float]] = passes) -> float:
        total_s = 0.0
        for name, beside_s in passes:
            sent_s = sum(s for each, s in timed if each.beside == name and number in each.micro_batches)
            # One unit has no kernels beside it: the first to be gathered, or the last to be reduced.
            hidden_s = 0 if hardware.is_cpu else min(sent_s * (1 - 1 / (work.shape.layers + 1)), beside_s)
            total_s += sent_s - hidden_s * (1 - CONTENTION)
        return total_s

    # Only the first and the last micro-batch differ from the others.
    between, last = max(0, work.accumulation - 2), work.accumulation - 1
    at_ends_s = exposed_s(0, passes[1:2]) + exposed_s(last, passes[2:]) if work.part else 0
    return sum(map(exposed_s, {0, last})) + between * exposed_s(1), at_ends_s


def _host_link_s(each: Collective, work: Workload, hardware: Hardware) -> float:
    """Time the copy of offloaded shards from the host before a gather, or to it after a reduction."""
    if work.offload == "none" or hardware.is_cpu or each.group not in ("shard", "expert_shard"):
        return 0
    if each.kind != "all_gather":
        widening = FP32 / work.traits.gradient_bytes
    elif work.engine == "fsdp":  # FSDP2 casts the masters on the device.
        widening = FP32 / work.width
    else:
        widening = 0 if work.offload == "optimizer" else 1
    return each.whole_bytes / ranks_and_stride(work, each.group)[0] * widening / HOST_LINK_BYTES_S


def muon_s(work: Workload, hardware: Hardware, fit: Calibration = CALIBRATED) -> float:
    """Time what Muon adds to an elementwise update. None of it overlaps with anything."""
    muon, dims, shards = muon_work(work), work.dims, work.dims.dp_shard * work.dims.tp
    slowdown = 1 if hardware.is_cpu else 1 + 2 * fit.half_speed_width / work.shape.hidden
    share = hardware.gpu.matmul_share * hardware.gpu.sustained_share
    seconds = muon.flops * slowdown / (_peak_flops(work, hardware) * share)

    # Unlike a ring, an all-to-all between nodes gives each rank one network card.
    ring = ring_of(shards, 1, hardware, fit)
    if shards > hardware.gpus_per_node:
        ring = replace(ring, bytes_per_s=hardware.network_gbit_s / 8 * 1e9 * fit.network_share)
    own = matrix_count(work.shape) / shards
    if shards > 1:
        seconds += 2 * (
            max(muon.exchanged, own / dims.dp_replicate) * work.width / ring.bytes_per_s
            + muon.rounds * ring.hop_s
        )
    replicas = ring_of(*ranks_and_stride(work, "replica"), hardware, fit)
    seconds += muon.rounds * replicas.gather_s(own * work.width / muon.rounds)

    if work.offload == "none" or hardware.is_cpu:
        return seconds + _MUON_PASSES * own * FP32 / (hardware.gpu.memory_gb_s * 1e9 * MEMORY_SHARE)
    on_host_s = _MUON_PASSES * own * FP32 / HOST_MEMORY_BYTES_S * hardware.ranks_per_node
    return seconds + on_host_s + 2 * own * work.width / HOST_LINK_BYTES_S


def _optimizer_s(work: Workload, hardware: Hardware, bandwidth: float) -> float:
    """Time the update, which reads and writes masters and moments, and reads the gradients twice."""
    masters, moments = state_bytes(work)
    traffic = 4 * masters + 2 * moments
    if work.offload == "none" or hardware.is_cpu:
        return traffic / bandwidth
    swapped_s = 2 * (masters + moments) / NVME_BYTES_S if work.offload == "nvme" else 0
    return (traffic / HOST_MEMORY_BYTES_S + swapped_s) * hardware.ranks_per_node
