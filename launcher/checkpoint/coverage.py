"""An exact proof that boxes cover a region once, in time linear in their number."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.slices import Box, Shape


@dataclass(frozen=True)
class Flaw:
    element: Shape
    missing: bool
    """False if the element is covered too often."""

    @property
    def problem(self) -> str:
        return "is missing" if self.missing else "is there once too often"


def first_flaw(parts: Iterable[Box], region: Iterable[Box]) -> Flaw | None:
    """The first element that `parts` and `region` do not cover equally often.

    Differencing a box's indicator function along every axis leaves +1 or -1 at each of its corners,
    and loses nothing. So two sets of boxes cover the same elements equally often exactly when their
    signed corners cancel. Comparing volumes would let an overlap hide a hole.
    """
    corners: defaultdict[Shape, int] = defaultdict(int)
    for boxes, weight in ((parts, 1), (region, -1)):
        for box in boxes:
            ends = [(start, start + size) for start, size in zip(box.offset, box.shape, strict=True)]
            for number, corner in enumerate(itertools.product(*ends)):
                corners[corner] += -weight if number.bit_count() % 2 else weight
    first = min((corner for corner, count in corners.items() if count), default=None)
    return None if first is None else Flaw(first, missing=corners[first] < 0)
