"""List the collectives of one step, and time each on a node's links or across the network."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from launcher.plan.calibration import Calibration
from launcher.plan.hardware import Hardware
from launcher.plan.workload import Workload

Group = Literal["shard", "replica", "tensor", "context", "teacher"]
Kind = Literal["all_gather", "reduce_scatter", "reduce", "all_reduce", "all_to_all"]
Pass = Literal["forward", "backward"]
LINK_HOP_S = 3e-6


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


def step_bytes(work: Workload) -> dict[tuple[Group, Kind], float]:
    """Sum `whole_bytes` over a step, for each group of more than one rank."""
    sums: dict[tuple[Group, Kind], float] = defaultdict(float)
    for each in (*data_parallel(work), *model_parallel(work), *teacher_gathers(work)):
        if ranks_and_stride(work, each.group)[0] > 1 and each.micro_batches:
            sums[each.group, each.kind] += each.whole_bytes * len(each.micro_batches)
    return dict(sums)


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
        case "teacher":
            return work.teacher.shards if work.teacher else 1, 1


def data_parallel(work: Workload) -> Iterator[Collective]:
    """Yield the weight gathers and gradient reductions: a message for each block and one for the rest."""
    units, parameters = work.shape.layers + 1, work.sizes.total / work.dims.tp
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


def _gathers(work: Workload) -> Iterator[Collective]:
    """Yield the weight gathers of FSDP2 and of DeepSpeed's stage 3."""
    layers, every = work.shape.layers, range(work.accumulation)
    size = work.width / work.dims.tp
    weights, block, table = work.sizes.total * size, work.sizes.block * size, work.sizes.embedding * size
    if work.traits.stock_engine:
        whole = Collective("shard", "all_gather", weights, layers + 1, every, "forward")
        yield whole if work.zero_stage >= 2 else whole._replace(micro_batches=every[:1])
        if work.zero_stage == 3:
            yield whole._replace(beside="backward")
        return
    # FSDP2 never frees the head within a step, nor an embedding that is the head. DeepSpeed frees both.
    tied, is_fsdp = work.shape.tie_embeddings, work.engine == "fsdp"
    head_gathers = 1 if not is_fsdp and work.frees_blocks else 0
    embedding_gathers = 0 if is_fsdp and tied else 1
    tied_head = table * head_gathers if tied else 0
    yield Collective(
        "shard", "all_gather", weights + tied_head, layers + 1 + embedding_gathers, every[:1], "forward"
    )
    if work.frees_blocks:
        # The last block stays from one pass to the other, and the first ones until the next micro-batch.
        again: list[tuple[Pass, int, int, range]] = [
            ("forward", layers - work.kept_blocks, head_gathers, every[1:]),
            ("backward", layers - 1, embedding_gathers, every),
        ]
        for beside, blocks, tables, when in again:
            if blocks + tables:
                yield Collective(
                    "shard", "all_gather", blocks * block + tables * table, blocks + tables, when, beside
                )


def model_parallel(work: Workload) -> Iterator[Collective]:
    """Yield the tensor and context collectives. The next kernel needs each result, so none overlaps."""
    shape, every = work.shape, range(work.accumulation)
    passes, again = 2 * shape.layers, work.rerun_blocks
    # Our blocks keep what scatters and all-to-alls return, unless they are recomputed in full.
    resent = again if work.traits.stock_engine else work.recomputed_blocks
    if work.dims.tp > 1:
        # A gather before attention and the MLP, and a scatter after. Recomputing stops before the last.
        # The embedding and the head add one of each to a pass.
        stream = work.rank_tokens * work.dims.tp * shape.hidden * work.width
        gathers, scatters = 2 * passes + 2 + 2 * again, 2 * passes + 2 + resent
        yield Collective("tensor", "all_gather", gathers * stream, gathers, every)
        yield Collective("tensor", "reduce_scatter", scatters * stream, scatters, every)
    if work.dims.cp > 1:
        # q, k, v and the output go through all-to-alls. With few key heads, several ranks get the same one.
        kv_heads = math.lcm(max(1, shape.kv_heads // work.dims.tp), work.dims.cp) * work.dims.tp
        exchanged = work.rank_tokens * 2 * (shape.heads + kv_heads) * shape.head_dim * work.width
        yield Collective("context", "all_to_all", (passes + resent) * exchanged, passes + resent, every)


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
    link = hardware.gpu.link_gb_s * 1e9 * fit.link_share
    if size * stride <= hardware.gpus_per_node:
        return Ring(size, link, LINK_HOP_S)
    # NCCL runs one ring through each network card, so a group has the cards of all its members on a node.
    members = max(1, hardware.gpus_per_node // stride)
    network = members * hardware.network_gbit_s / 8 * 1e9 * fit.network_share
    return Ring(size, min(link, network), fit.hop_s)


def collective_s(each: Collective, work: Workload, hardware: Hardware, fit: Calibration) -> float:
    """Time one micro-batch's messages. A reduce passes along the ring once, as a reduce-scatter does."""
    ranks = ring_of(*ranks_and_stride(work, each.group), hardware, fit)
    time_s = ranks.all_reduce_s if each.kind == "all_reduce" else ranks.gather_s
    return each.messages * time_s(each.whole_bytes / each.messages)
