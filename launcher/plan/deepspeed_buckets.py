"""Where DeepSpeed's buckets and ranges begin and end among the model's tensors. All in parameters."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from launcher.plan.workload import block_tensors
from launcher.recipe.shape import ModelShape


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
    block = [math.prod(size) for size in block_tensors(shape, gated_mlp).values() if len(size) > 1]
    embedding = [shape.vocab * shape.hidden]
    return embedding + block * shape.layers + ([] if shape.tie_embeddings else embedding)


@lru_cache(maxsize=256)
def first_overflow(shape: ModelShape, gated_mlp: bool, capacity: int) -> Flush:
    """In the last block. Where the bucket is one block large, it is at the same tensor in all of them."""
    order = list(block_tensors(shape, gated_mlp).items())[::-1]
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
