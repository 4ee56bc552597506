"""Share out Muon's matrices among the ranks. Imports no torch, so that the planner can use it."""

import heapq
import math
from collections.abc import Sequence

from launcher.core.slices import Shape

ITERATIONS = 5
_ROUND_ELEMENTS = 1 << 26
"""What a rank takes in one round, unless one matrix is larger. This bounds the buffers."""

Round = list[list[int]]
"""For each rank, the indices of the matrices that it orthogonalises between two exchanges."""


def orthogonalising_flops(shape: Shape) -> int:
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * ITERATIONS * 2 * short**2 * (2 * long + short)


def stack_runs(shape: Shape) -> list[range]:
    """Cut a stack of matrices into even runs that fit a round. A single matrix is one run."""
    if len(shape) == 2:
        return [range(shape[0])]
    runs = -(-shape[0] // max(1, _ROUND_ELEMENTS // math.prod(shape[1:])))
    return [range(shape[0] * run // runs, shape[0] * (run + 1) // runs) for run in range(runs)]


def plan_rounds(shapes: Sequence[Shape], ranks: int) -> list[Round]:
    """Give each matrix, the costliest first, to the rank that has the least work so far."""
    limit = _ROUND_ELEMENTS if ranks > 1 else 0  # One rank has no messages to batch.
    loads = [(0, rank) for rank in range(ranks)]
    rounds: list[Round] = []
    current, filled = [-1] * ranks, [math.inf] * ranks
    for index in sorted(range(len(shapes)), key=lambda index: -orthogonalising_flops(shapes[index])):
        (load, rank), size = loads[0], math.prod(shapes[index])
        heapq.heapreplace(loads, (load + orthogonalising_flops(shapes[index]), rank))
        if filled[rank] + size > limit:
            current[rank], filled[rank] = current[rank] + 1, 0
        if current[rank] == len(rounds):
            rounds.append([[] for _ in range(ranks)])
        rounds[current[rank]][rank].append(index)
        filled[rank] += size
    return rounds
