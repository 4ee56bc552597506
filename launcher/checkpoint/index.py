"""The manifest's index: which boxes of which tensors each shard holds.

Tensors are numbered by shape, then name. An engine cuts tensors of one shape alike, so one span
describes a rank's box of every layer at once, and the index does not grow with the model's depth.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from launcher.checkpoint.coverage import first_flaw
from launcher.slices import Box, Shape

Count = Annotated[int, Field(ge=0, le=2**48, strict=True)]
Dimensions = Annotated[tuple[Count, ...], Field(max_length=5)]


class Part(NamedTuple):
    """A slice without its data."""

    name: str
    kind: str
    box: Box


class Span(NamedTuple):
    """The same box of `length` consecutive tensors."""

    first: Count
    length: Count
    offset: Dimensions
    shape: Dimensions

    @property
    def stacked(self) -> Box:
        """The span as one box, with the tensor's number as a leading axis."""
        return Box((self.first, *self.offset), (self.length, *self.shape))


class Holding(BaseModel):
    """Spans that a shard holds of each of these kinds."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kinds: tuple[str, ...]
    spans: tuple[Span, ...]

    @property
    def numel(self) -> int:
        return len(self.kinds) * sum(span.length * math.prod(span.shape) for span in self.spans)


def number_tensors(tensors: Mapping[str, Shape]) -> dict[str, int]:
    return {name: n for n, name in enumerate(sorted(tensors, key=lambda name: (tensors[name], name)))}


def summarise(parts: Iterable[Part], numbers: Mapping[str, int]) -> tuple[Holding, ...]:
    """One shard's entry in the index."""
    holders: defaultdict[str, defaultdict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, kind, box in parts:
        holders[kind][box].append(numbers[name])
    kinds_of: defaultdict[tuple[Span, ...], list[str]] = defaultdict(list)
    for kind, boxes in holders.items():
        spans = sorted(span for box, held in boxes.items() for span in _spans(box, sorted(held)))
        kinds_of[tuple(spans)].append(kind)
    return tuple(Holding(kinds=tuple(kinds), spans=spans) for spans, kinds in kinds_of.items())


def _spans(box: Box, numbers: list[int]) -> Iterable[Span]:
    start = 0
    for end in range(1, len(numbers) + 1):
        if end == len(numbers) or numbers[end] != numbers[end - 1] + 1:
            yield Span(numbers[start], end - start, box.offset, box.shape)
            start = end


def spans_of(holdings: Iterable[Holding], kind: str) -> list[Span]:
    return [span for holding in holdings for held in holding.kinds if held == kind for span in holding.spans]


def coverage_problem(
    tensors: Mapping[str, Shape], kinds: Iterable[str], holdings: list[Holding]
) -> str | None:
    """Name an element that the holdings do not hold exactly once, if there is one."""
    names = list(number_tensors(tensors))
    whole = [Span(n, 1, (0,) * len(tensors[name]), tensors[name]).stacked for n, name in enumerate(names)]
    proven: list[Span] | None = None
    for kind in kinds:
        spans = spans_of(holdings, kind)
        if spans != proven and (flaw := first_flaw((span.stacked for span in spans), whole)):
            number, *element = flaw.element
            return f"element {element} of {names[number]} ({kind}) {flaw.problem}"
        proven = spans
    return None
