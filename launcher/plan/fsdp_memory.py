"""FSDP2's live tensors through a step.

There is one group for each block, one for an untied embedding, and the root, which has the head.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from launcher.plan.activations import FP32, Activations
from launcher.plan.moments import Moment, backward_phase, offloads, tied_sum_bytes
from launcher.plan.workload import Workload, block_tensors
from launcher.recipe.shape import ModelShape, split_dimension

Earlier = Literal["none", "shards", "whole"]
"""The gradients that earlier micro-batches have left."""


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

    def group(whole: dict[str, tuple[int, ...]]) -> _Group:
        tensors = [
            [math.ceil(n / tensor) if dim == split_dimension(name) else n for dim, n in enumerate(size)]
            for name, size in whole.items()
        ]
        padded = [math.ceil(rows / shards) * shards * math.prod(rest) for rows, *rest in tensors]
        uneven = sum(n for n, size in zip(padded, tensors, strict=True) if n != math.prod(size))
        return _Group(sum(padded), uneven, max(padded), padded[-1])

    return group(block_tensors(shape, gated_mlp)), group({"lm_head.weight": (shape.vocab, shape.hidden)})
