"""Slices of named tensors: the one form in which training state leaves and enters an engine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]

WEIGHT = "weight"
"""The kind of a parameter's fp32 master. Other kinds are optimizer state, such as `exp_avg`."""


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: Box) -> Box | None:
        offset, shape = [], []
        for a, a_size, b, b_size in zip(self.offset, self.shape, other.offset, other.shape, strict=True):
            start, stop = max(a, b), min(a + a_size, b + b_size)
            if stop <= start:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Return the index that picks this box out of an array that holds `outer`."""
        return tuple(
            slice(start - origin, start - origin + size)
            for start, origin, size in zip(self.offset, outer.offset, self.shape, strict=True)
        )


@dataclass(frozen=True)
class Slice:
    """One box of one tensor. `data` is fp32, has the box's shape, and is a view of the live state."""

    name: str
    kind: str
    offset: Shape
    data: Tensor

    @property
    def box(self) -> Box:
        return Box(self.offset, tuple(self.data.shape))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cut a range of a flattened tensor into boxes, in order. A matrix needs at most three."""
    if start >= stop:
        return
    if len(shape) <= 1:
        yield Box((start,), (stop - start,)) if shape else Box((), ())
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = (stop - start) // row_size if column == 0 else 0
        if whole_rows:
            yield Box((row, *(0,) * len(shape[1:])), (whole_rows, *shape[1:]))
            start += whole_rows * row_size
        else:
            end = min(row_size, column + stop - start)
            for inner in boxes_of_range(shape[1:], column, end):
                yield Box((row, *inner.offset), (1, *inner.shape))
            start += end - column


def slices_of_range(name: str, kind: str, shape: Shape, start: int, flat: Tensor) -> Iterator[Slice]:
    """View `flat`, which holds a flattened tensor's elements from `start` on, as slices."""
    used = 0
    for box in boxes_of_range(shape, start, start + flat.numel()):
        yield Slice(name, kind, box.offset, flat[used : used + box.numel].view(box.shape))
        used += box.numel


class WeightSource(Protocol):
    """A source of weights: a random generator, a checkpoint or a Hugging Face model."""

    def fill(self, piece: Slice) -> None:
        """Overwrite the slice's data."""
