"""Count DeepSpeed's live tensors through a step, with the buckets of engines/deepspeed_config.py.

With tied embeddings, the head's gradient waits through the whole backward pass for the embedding's.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from launcher.plan.activations import (
    FP32,
    Activations,
    Moment,
    backward_phase,
    offloads,
    state_bytes,
    tied_sum_bytes,
)
from launcher.plan.workload import Workload, block_of
from launcher.recipe.shape import ModelShape

FP64 = 8
"""The gradient's norm is taken of an fp64 copy of each tensor in turn."""
ALL_REDUCE_BUCKET = 500_000_000
"""Where no ZeRO optimizer reduces the gradients, DeepSpeed's own default holds."""


class Flush(NamedTuple):
    """When a block's gradients first overflow the bucket."""

    layer: str
    """Whose gradient does not fit."""
    size: int
    content: int
    waiting: int
    """That gradient, and the block's later ones."""


def _matrices(shape: ModelShape, gated_mlp: bool) -> list[int]:
    """The sizes of the optimizer's first group, in order."""
    block = [each.numel for each in block_of(shape, gated_mlp).values() if each.role == "hidden"]
    embedding = [shape.vocab * shape.hidden]
    return embedding + block * shape.layers + ([] if shape.tie_embeddings else embedding)


@lru_cache(maxsize=256)
def first_overflow(shape: ModelShape, gated_mlp: bool, capacity: int) -> Flush:
    """In the last block. Where the bucket is one block large, it is at the same tensor in all of them."""
    order = [(name, each.shape) for name, each in reversed(block_of(shape, gated_mlp).items())]
    sizes = [math.prod(size) for _, size in order]
    head = shape.vocab * shape.hidden
    content = shape.hidden + (0 if shape.tie_embeddings or head + shape.hidden > capacity else head)
    index = 0
    while index < len(sizes) - 1 and content + sizes[index] <= capacity:
        content, index = content + sizes[index], index + 1
    return Flush(order[index][0].split(".")[-2], sizes[index], content, sum(sizes[index:]))


@lru_cache(maxsize=256)
def first_bucket(shape: ModelShape, gated_mlp: bool, capacity: int) -> int:
    """Filled from the embedding on. Nothing, if that is larger than the bucket."""
    return max((n for n in itertools.accumulate(_matrices(shape, gated_mlp)) if n <= capacity), default=0)


@lru_cache(maxsize=256)
def touched(shape: ModelShape, gated_mlp: bool, shards: int) -> int:
    """The most parameters in tensors that one rank's range touches. It keeps their gradients whole."""
    sizes = _matrices(shape, gated_mlp)
    share, touched = math.ceil(sum(sizes) / shards), [0] * shards
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        for rank in range((end - size) // share, (end - 1) // share + 1):
            touched[rank] += size
    return max(touched)


@lru_cache(maxsize=256)
def largest_sub_group(shape: ModelShape, gated_mlp: bool, shards: int, capacity: int) -> float:
    """The largest. Each takes whole tensors' shards until it has reached the capacity."""
    largest = size = 0.0
    for tensor in _matrices(shape, gated_mlp):
        size = (size if size < capacity else 0) + tensor / shards
        largest = max(largest, size)
    return largest


def deepspeed_state(work: Workload) -> tuple[float, float]:
    """The masters and the optimizer's moments on the device."""
    if offloads(work):
        return 0, 0
    masters, optimizer = state_bytes(work)
    own_copy = work.width < FP32 and work.traits.master_weights
    return masters * (own_copy or work.stage in (1, 2) or work.offload != "none"), optimizer


def deepspeed_moments(work: Workload, held: Activations) -> Iterator[Moment]:
    if work.stage == 3:
        return _stage_3(work, held)
    return _stage_2(work, held) if work.stage == 2 else _whole_gradients(work, held)


def _whole_gradients(work: Workload, held: Activations) -> Iterator[Moment]:
    """Stages 0 and 1, which reduce only after the last micro-batch."""
    width, reduced, layers = work.width, work.traits.gradient_bytes, work.shape.layers
    block, head, total = work.sizes.block, work.sizes.embedding, work.sizes.total
    weights, lasting, tied = total * width, _offload_buffers(work), work.shape.tie_embeddings
    keeps_both = work.has_bf16_optimizer
    # Bytes for a parameter's gradient, after a backward pass and before one.
    after = width if work.stage == 0 else reduced + width * keeps_both
    before = after if work.accumulation > 1 else reduced * keeps_both
    bucket = work.sizes.deepspeed_bucket * reduced * (work.stage == 1 and not keeps_both)
    # A gradient of another type is cast before it is added.
    passing = width + FP32 * (after != width and not keeps_both)

    gradients, buffers = total * before, lasting + bucket
    yield Moment("loss", weights, gradients, buffers if before else lasting, held.at_loss, held.loss_bytes)
    if not tied:
        yield Moment("early backward", weights, gradients + head * passing, buffers, held.at_loss)
    gradients += head * (width if tied else after - before)
    yield Moment("early backward", weights, gradients, buffers, held.at_last_norm)
    one_matrix = work.shape.hidden * work.shape.ffn * width * (work.accumulation > 1)
    for index in held.turning_blocks:
        done = gradients + (layers - 1 - index) * block * (after - before)
        below, phase = held.below(index), backward_phase(index, layers)
        for live, count in held.crests_of(index):
            # A compiled block hands over all of its gradients at once, an eager one each as it comes.
            fresh = count * width if work.compile else count * (after - before) + one_matrix
            yield Moment(phase, weights, done + fresh, buffers, below + live)
    gradients = (total - head) * after + head * before
    arriving = max(head * width * (1 + tied) + tied_sum_bytes(work), head * passing)
    yield Moment("last reduction", weights, gradients + arriving, buffers, held.stream_bytes)
    yield from _reduce_and_update(work, total * after, buffers)


def _reduce_and_update(work: Workload, gradients: float, buffers: float) -> Iterator[Moment]:
    """Of stages 0 and 1."""
    width, reduced, total = work.width, work.traits.gradient_bytes, work.sizes.total
    weights, flat = total * width, min(total, ALL_REDUCE_BUCKET)
    if work.stage == 0:
        yield Moment(
            "last reduction", weights, gradients, flat * _flattened_width(work, width) * (work.ranks > 1)
        )
        has_masters = width < FP32 and work.traits.master_weights
        yield Moment("update", weights, gradients + total * FP32 * has_masters)
    elif work.has_bf16_optimizer:
        yield Moment("last reduction", weights, gradients, flat * FP32)
    else:
        # From the embedding on, gradients move into the bucket and are freed. The rank's share is made
        # at the first flush: in fp32 after it, and otherwise before, and so beside the flattened copy.
        moved = first_bucket(work.shape, work.traits.gated_mlp, work.sizes.deepspeed_bucket) * reduced
        share, copy = _share_bytes(work), moved or _flattening(work, work.sizes.embedding, reduced)
        buffers += copy if width < FP32 else max(copy - share, _offload_norm(work))
        yield Moment("last reduction", weights, gradients - moved + share, buffers)
        yield _sharded_update(work)


def _stage_2(work: Workload, held: Activations) -> Iterator[Moment]:
    width, layers, tied = work.width, work.shape.layers, work.shape.tie_embeddings
    head, capacity = work.sizes.embedding, work.sizes.deepspeed_bucket
    weights, lasting, share = work.sizes.total * width, _offload_buffers(work), _share_bytes(work)
    # The share is made at the first flush. In fp32 each micro-batch makes one, to add to the first.
    before = share * (work.accumulation > 1)
    after = share + before * (width == FP32)
    # Two buckets take turns on a GPU.
    buffers = lasting + capacity * width * (2 if work.device == "cuda" else 1)

    yield Moment("loss", weights, before, lasting, held.at_loss, held.loss_bytes)
    # A gradient larger than the bucket is reduced where it lies, when the next one comes.
    alone = head > capacity and not tied
    gradients = before + head * width * (alone or tied)
    yield Moment("early backward", weights, gradients, buffers, held.at_loss + held.stream_bytes)
    flat = _flattening(work, head, width)
    if alone:
        flushing = max(flat, after - before) if width == FP32 else flat + after - before
        yield Moment("early backward", weights, gradients, buffers + flushing, held.at_loss)
    waiting = head * width * tied
    gradients = (after if alone else before) + waiting
    yield Moment("early backward", weights, gradients, buffers, held.at_last_norm)

    flush = first_overflow(work.shape, work.traits.gated_mlp, capacity)
    for index in held.turning_blocks:
        below, phase, is_top = held.below(index), backward_phase(index, layers), index == layers - 1
        earlier = gradients if is_top else after + waiting
        for live, count in held.crests_of(index):
            fresh = count * width * work.compile  # An eager block's go into the bucket as they come.
            yield Moment(phase, weights, earlier + fresh, buffers, below + live)
        if work.compile:
            fresh, live = flush.waiting * width, held.stream_bytes
        else:
            fresh, live = flush.size * width, held.at_gradient[flush.layer]
        flat_bucket = (flush.content if is_top else capacity) * _flattened_width(work, width)
        # In fp32 the share is made after the first flush's copy has been freed.
        made = after - before if is_top and not alone and width == FP32 else 0
        copies = max(flat_bucket - made, _offload_norm(work))
        yield Moment(phase, weights, after + waiting + fresh, buffers + copies, below + live)

    arriving = waiting + head * width + tied_sum_bytes(work)
    yield Moment("last reduction", weights, after + arriving, buffers, held.stream_bytes)
    # The embedding's gradient flushes what is left in the bucket, and is then reduced itself.
    left = flush.waiting if head > capacity or flush.waiting + head > capacity else 0
    copies = max(left * _flattened_width(work, width), flat if head > capacity else 0, _offload_norm(work))
    yield Moment("last reduction", weights, after + head * width, buffers + copies)
    yield _sharded_update(work)


def _stage_3(work: Workload, held: Activations) -> Iterator[Moment]:
    """With the gathers and reductions of engines/deepspeed_private.py: one message for each module."""
    width, layers, tied = work.width, work.shape.layers, work.shape.tie_embeddings
    block, head, share = work.sizes.block, work.sizes.embedding, work.sizes.total / work.shards
    away = offloads(work) and work.offload != "optimizer"
    own = 0 if away else share * width
    # The rank's gradients are allocated for good, as is offloading's copy for the masters.
    gradients = 0 if offloads(work) else share * work.traits.gradient_bytes
    lasting = share * FP32 * (work.offload != "none" and not offloads(work))
    # Bytes for a gathered parameter, and for one in a reduction's input. One rank alone needs neither.
    size, message = width * (work.shards > 1 or away), work.traits.gradient_bytes * (work.shards > 1)
    own += block * size * work.traits.stock_engine  # Its own prefetching runs on into a further block.
    # A CPU copies each gradient before it casts it.
    packing = width * (work.device == "cpu" and 0 < width < message)
    # With offloading, each tensor's shard is copied for the norm once it has been reduced.
    matrix = work.shape.hidden * work.shape.ffn
    norm = FP64 / work.shards * (work.offload != "none")

    def moment(phase: str, gathered: float, fresh: float, buffers: float, live: float) -> Moment:
        if work.keep_gathered and phase != "update":
            gathered = work.sizes.total + block * (phase == "forward")
        return Moment(phase, own + gathered * size, gradients + fresh * width, lasting + buffers, live)

    # The last block stays for its backward pass. A block is copied out of its message, a lone tensor is not.
    yield moment("forward", 2 * block, 0, 0, held.below(layers - 1) + held.stream_bytes)
    yield moment("loss", block + head, 0, 0, held.at_loss)._replace(loss=held.loss_bytes)
    # A reduction's input lives until the next one's is made.
    going, waiting = head * message * (not tied), head * tied
    yield moment("early backward", block + head, head, going + head * packing * (not tied), held.at_loss)
    yield moment("early backward", block, waiting, going, held.at_last_norm)

    for index in held.turning_blocks:
        below, phase, is_top = held.below(index), backward_phase(index, layers), index == layers - 1
        kept = max(0, work.kept_blocks - 1 - index) * block
        earlier, coming = going if is_top else block * message, block if index else head
        if not is_top:
            yield moment(phase, kept + 2 * block, waiting, earlier, held.below(index + 1) + held.stream_bytes)
        gathered = kept + block + coming
        for live, count in held.crests_of(index):
            yield moment(phase, gathered, waiting + count, earlier, below + live)
        buffers = max(earlier + (head if is_top else matrix) * norm, block * message + matrix * packing)
        yield moment(phase, gathered, waiting + block, buffers, below + 2 * held.stream_bytes)

    gathered = work.kept_blocks * block + head
    arriving = waiting + head + tied_sum_bytes(work) / width
    yield moment("last reduction", gathered, arriving, block * message, held.stream_bytes)
    yield moment("last reduction", gathered, head, head * (message + max(packing, norm)), 0)
    # The update flattens one sub-group's gradients at a time.
    sub_group = largest_sub_group(work.shape, work.traits.gated_mlp, work.shards, work.sizes.deepspeed_bucket)
    copies = max(sub_group * FP32, max(matrix, head) / work.shards * FP64) * (work.offload == "none")
    yield moment("update", 0, 0, copies, 0)


def _share_bytes(work: Workload) -> float:
    """The reduced gradients at stages 1 and 2. In 16 bits they stay on the device even with offloading."""
    if work.width < work.traits.gradient_bytes:
        return work.sizes.total / work.shards * FP32
    if work.offload != "none":
        return 0
    return touched(work.shape, work.traits.gated_mlp, work.shards) * work.width


def _largest_piece(work: Workload) -> float:
    """Of one tensor, in a rank's range of all of them laid end to end."""
    largest = max(work.sizes.embedding, work.shape.hidden * work.shape.ffn)
    return min(largest, work.sizes.total / work.shards)


def _flattened_width(work: Workload, width: int) -> float:
    """A flush copies the bucket, and casts the copy."""
    reduced = work.traits.gradient_bytes
    return width + reduced * (width != reduced)


def _flattening(work: Workload, size: float, width: int) -> float:
    """For a gradient larger than the bucket, which is reduced in the pieces that ranks own."""
    piece, capacity = min(size, work.sizes.total / work.shards), work.sizes.deepspeed_bucket
    if piece > capacity:
        return piece * (_flattened_width(work, width) - width)
    return min(size, piece * (capacity // piece + 1)) * _flattened_width(work, width)


def _offload_norm(work: Workload) -> float:
    return _largest_piece(work) * FP64 * (work.offload != "none" and work.width == FP32)


def _offload_buffers(work: Workload) -> float:
    """At stages 1 and 2: a staging tensor on the device, and on a CPU the host's buffers as well."""
    if work.offload == "none":
        return 0
    staging = max(work.sizes.embedding, work.shape.hidden * work.shape.ffn) * work.width
    if offloads(work):
        return staging
    # The masters' gradients, the new weights on their way back, and in fp32 the accumulated gradients.
    accumulated = FP32 * (work.width == FP32 and work.accumulation > 1 and work.stage == 2)
    return 2 * staging + work.sizes.total / work.shards * (FP32 + work.width + accumulated)


def _sharded_update(work: Workload) -> Moment:
    """At stages 1 and 2. The norm comes first; then a share that is not flat fp32 is made so."""
    share, offloaded = _share_bytes(work), work.offload != "none"
    is_flat = work.width < work.traits.gradient_bytes
    flat = 0 if is_flat or offloaded else work.sizes.total / work.shards * FP32
    copies = max(flat, _largest_piece(work) * FP64 * (is_flat or not offloaded))
    return Moment("update", work.sizes.total * work.width, share, _offload_buffers(work) + copies)
