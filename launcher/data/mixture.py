"""Which source each sample of a run comes from.

The sources are the leaves of a binary tree. Of the first n draws that reach a fork, the left side gets
its share of n, rounded to the nearest whole number. So any draw is found without those before it, and
shares hold over every window, not just on average.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction


@dataclass(frozen=True, order=True)
class _Node:
    weight: int
    name: str
    """The source; at a fork, the first one on its left. It settles ties between equal weights."""
    sides: tuple[_Node, _Node] | None = field(default=None, compare=False)

    def part(self, draws: int, side: _Node) -> int:
        return (2 * draws * side.weight + self.weight) // (2 * self.weight)


class Mixture:
    def __init__(self, weights: Mapping[str, float]) -> None:
        """Weights may have any sum. Sources of weight zero are never drawn."""
        # The decimal that the user wrote, so that 0.7 and 0.3 repeat after exactly ten draws.
        exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight > 0}
        total = sum(exact.values())
        self.shares = {name: weight / total for name, weight in exact.items()}
        scale = math.lcm(*(weight.denominator for weight in exact.values()))
        nodes = sorted(_Node(int(weight * scale), name) for name, weight in exact.items())
        # Joining the lightest first keeps each fork's rounding error from piling up on one source.
        while len(nodes) > 1:
            left, right = heapq.heappop(nodes), heapq.heappop(nodes)
            heapq.heappush(nodes, _Node(left.weight + right.weight, left.name, (left, right)))
        self._root = nodes[0]

    def source(self, draw: int) -> str:
        """The source of a draw, counted from zero."""
        node = self._root
        while node.sides:
            left, right = node.sides
            # `part` of this draw and of the next, in one division: this runs for every sample.
            before, rest = divmod(2 * draw * left.weight + node.weight, 2 * node.weight)
            node, draw = (left, before) if rest >= 2 * right.weight else (right, draw - before)
        return node.name

    def counts(self, start: int, stop: int) -> dict[str, int]:
        """How many of the draws in range(start, stop) each source gets."""
        counts = {}
        pending = [(self._root, start, stop)]
        while pending:
            node, start, stop = pending.pop()
            if node.sides:
                left, right = node.sides
                left_start, left_stop = node.part(start, left), node.part(stop, left)
                pending += [(left, left_start, left_stop), (right, start - left_start, stop - left_stop)]
            else:
                counts[node.name] = stop - start
        return counts
