"""This rank's share of the state, on its way from the engine to a shard."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from launcher.checkpoint.index import Part
from launcher.checkpoint.manifest import ELEMENT_BYTES
from launcher.checkpoint.shard import Floats, cut_parts
from launcher.errors import PretrainError
from launcher.slices import Box, Shape, Slice

_BLOCK_ELEMENTS = (256 << 20) // ELEMENT_BYTES
"""torch rounds a pinned allocation up to a power of two, so one large buffer could waste half of itself."""


@dataclass(frozen=True)
class Snapshot:
    parts: list[Part]
    arrays: Iterable[Floats]
    """The data of each piece that `cut_parts` makes of the parts."""


def part_of(piece: Slice) -> Part:
    return Part(piece.name, piece.kind, piece.box)


def check_slice(piece: Slice, shape: Shape) -> None:
    box = piece.box
    if piece.data.dtype != torch.float32:
        raise ValueError(f"{piece.name} ({piece.kind}) is {piece.data.dtype}, but slices must be fp32")
    if not len(box.offset) == len(box.shape) == len(shape) or box.overlap(Box.whole(shape)) != box:
        raise ValueError(f"{box} is not within {piece.name}, whose shape is {shape}")


def copy_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    if target.is_cpu and source.is_cpu:
        # torch would wake its threads for each piece, which takes several times longer on busy cores.
        np.copyto(target.numpy(), source.numpy())
    else:
        target.copy_(source, non_blocking=non_blocking)


def own_share(
    slices: Iterable[Slice], tensors: Mapping[str, Shape], replica: tuple[int, int]
) -> Iterator[Slice]:
    """The rows of each slice that this replica writes."""
    index, count = replica
    for piece in slices:
        if not piece.data.numel():
            continue
        check_slice(piece, tensors[piece.name])
        if piece.offset:
            start, stop = (len(piece.data) * n // count for n in (index, index + 1))
            if start < stop:
                offset = (piece.offset[0] + start, *piece.offset[1:])
                yield Slice(piece.name, piece.kind, offset, piece.data.detach()[start:stop])
        elif index == 0:
            yield piece


def _piece_views(piece: Slice) -> Iterator[torch.Tensor]:
    outer, data = piece.box, piece.data.detach()
    for part in cut_parts([part_of(piece)]):
        yield data if part.box == outer else data[part.box.within(outer)]


def streamed(parts: list[Part], slices: Iterable[Slice]) -> Snapshot:
    """A snapshot that copies at most one piece at a time. It must be written before training goes on."""

    def arrays() -> Iterator[Floats]:
        for part, piece in zip(parts, slices, strict=True):
            if part_of(piece) != part:
                raise PretrainError(
                    f"The engine's slices changed during a save, at {part.name} ({part.kind})."
                )
            for view in _piece_views(piece):
                yield view.cpu().contiguous().view(-1).numpy()

    return Snapshot(parts, arrays())


class HostBuffer:
    """Host memory for one copy of the share. It is kept, because fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._slots: list[torch.Tensor] = []

    def reserve(self, slices: list[Slice]) -> None:
        sizes = [part.box.numel for part in cut_parts(map(part_of, slices))]
        if sizes == self._sizes:
            return
        self._sizes, self._slots = [], []
        pinned = any(piece.data.is_cuda for piece in slices)
        slots, free, left = [], torch.empty(0), sum(sizes)
        for size in sizes:
            if size > len(free):
                free = _allocate(min(left, _BLOCK_ELEMENTS), pinned)
            slots.append(free[:size])
            free, left = free[size:], left - size
        self._sizes, self._slots = sizes, slots

    def copy(self, slices: list[Slice]) -> Snapshot:
        self.reserve(slices)
        devices = {piece.data.device for piece in slices if piece.data.is_cuda}
        # An engine may still be updating its state on a stream of its own.
        for device in devices:
            torch.cuda.synchronize(device)
        views = (view for piece in slices for view in _piece_views(piece))
        for slot, view in zip(self._slots, views, strict=True):
            copy_into(slot.view(view.shape), view, non_blocking=True)
        for device in devices:
            torch.cuda.synchronize(device)
        return Snapshot([part_of(piece) for piece in slices], [slot.numpy() for slot in self._slots])


def _allocate(elements: int, pinned: bool) -> torch.Tensor:
    if pinned:
        return torch.empty(elements, dtype=torch.float32, device="cpu", pin_memory=True)
    # numpy asks the kernel for huge pages, and filling them makes the kernel hand them over now.
    return torch.from_numpy(np.ones(elements, np.float32))
