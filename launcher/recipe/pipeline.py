"""Split a decoder's blocks into pipeline stages of even cost. Imports no torch.

Stage `s` runs on the ranks of `s % ranks`, so with several chunks each rank has every `ranks`-th stage.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache

from launcher.recipe.shape import ModelShape

_EMBEDDING_SHARE = 1 / 8
"""The embedding's cost, as a share of the head's. It has no matmul, but a whole gradient to write and add."""
_NEAR = 3
"""A block may go from the costliest rank to any stage, and from others this many stages away."""


@lru_cache(maxsize=256)
def stage_layers(shape: ModelShape, seq_len: int, ranks: int, chunks: int) -> tuple[range, ...]:
    """Return each stage's blocks. Each has at least one, and the costliest rank as few as may be."""
    blocks, head = shape.block_flops_per_token(seq_len), 6 * shape.vocab * shape.hidden
    stages, usual = ranks * chunks, sum(blocks) / len(blocks)
    ends = [0.0] * stages
    ends[0] += _EMBEDDING_SHARE * head
    ends[-1] += head
    counts, costs = [1] * stages, [usual + end for end in ends]
    for _ in range(shape.layers - stages):
        # A tie goes to the later rank, which has fewer micro-batches in flight.
        rank = min(reversed(range(ranks)), key=lambda rank: round(sum(costs[rank::ranks]) / usual, 6))
        stage = min(reversed(range(rank, stages, ranks)), key=lambda stage: round(costs[stage] / usual, 6))
        counts[stage] += 1
        costs[stage] += usual
    if len(set(blocks)) > 1:
        counts = _improved(counts, blocks, ends, ranks)
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _improved(counts: list[int], blocks: Sequence[float], ends: Sequence[float], ranks: int) -> list[int]:
    """Where blocks differ in cost, move one at a time for as long as that helps."""
    before = [0.0, *itertools.accumulate(blocks)]

    def by_rank(counts: Sequence[int]) -> list[float]:
        bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
        costs = [before[stop] - before[start] + end for (start, stop), end in zip(bounds, ends, strict=True)]
        return [sum(costs[rank::ranks]) for rank in range(ranks)]

    def worst_first(counts: Sequence[int]) -> list[float]:
        return sorted(by_rank(counts), reverse=True)

    while True:
        worst = max(range(ranks), key=by_rank(counts).__getitem__)
        moves = [
            [count - (stage == giver) + (stage == taker) for stage, count in enumerate(counts)]
            for giver, taker in itertools.permutations(range(len(counts)), 2)
            if counts[giver] > 1 and (giver % ranks == worst or abs(giver - taker) <= _NEAR)
        ]
        if (best := min([counts, *moves], key=worst_first)) == counts:
            return counts
        counts = best
