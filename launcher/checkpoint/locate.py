"""Plans reads: from a wanted box, through the index and as few headers as possible, to pieces."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launcher.checkpoint.coverage import first_flaw
from launcher.checkpoint.files import DamagedCheckpoint
from launcher.checkpoint.index import Part, number_tensors, spans_of
from launcher.checkpoint.manifest import MANIFEST, Manifest
from launcher.checkpoint.shard import Header, Piece
from launcher.slices import Box


class Read(NamedTuple):
    file: str
    piece: Piece
    overlap: Box
    """The part of the piece that is wanted."""


class _SpanTable:
    """The spans of one kind and number of dimensions, as arrays: 1,024 ranks have some 20,000."""

    def __init__(self, manifest: Manifest, kind: str, dimensions: int) -> None:
        self._files, boxes = [], []
        for name, file in manifest.files.items():
            for span in spans_of(file.holds, kind):
                if len(span.shape) == dimensions:
                    self._files.append(name)
                    boxes.append(span.stacked)
        # One contiguous row for each axis.
        self._starts = np.array([box.offset for box in boxes], np.int64).reshape(-1, dimensions + 1).T.copy()
        self._stops = (
            self._starts + np.array([box.shape for box in boxes], np.int64).reshape(-1, dimensions + 1).T
        )

    def files_with(self, number: int, box: Box) -> list[str]:
        start = np.array([number, *box.offset])[:, None]
        stop = start + np.array([1, *box.shape])[:, None]
        overlapping = ((self._starts < stop) & (self._stops > start)).all(axis=0)
        return list(dict.fromkeys(self._files[n] for n in np.flatnonzero(overlapping)))


class Locator:
    def __init__(self, folder: Path, manifest: Manifest, read_header: Callable[[str], Header]) -> None:
        self._folder = folder
        self._manifest = manifest
        self._read_header = read_header
        self._numbers = number_tensors(manifest.tensors)
        self._tables: dict[tuple[str, int], _SpanTable] = {}
        self._headers: dict[str, Header] = {}

    def plan(self, wanted: Part) -> list[Read]:
        """Reads that are proven to fill every element of the box exactly once."""
        name, kind, box = wanted
        key = (kind, len(box.shape))
        if key not in self._tables:
            self._tables[key] = _SpanTable(self._manifest, *key)
        files = self._tables[key].files_with(self._numbers[name], box)
        reads = [read for file in files for read in self._reads_from(file, wanted)]
        if flaw := first_flaw((read.overlap for read in reads), [box]):
            culprit = next((file for file in files if self._contradicts_index(file, wanted)), MANIFEST)
            raise DamagedCheckpoint(
                self._folder / culprit, f"element {list(flaw.element)} of {name} ({kind}) {flaw.problem}"
            )
        return reads

    def _reads_from(self, file: str, wanted: Part) -> Iterator[Read]:
        if file not in self._headers:
            self._headers[file] = self._read_header(file)
        for piece in self._headers[file].get((wanted.name, wanted.kind), ()):
            if len(piece.box.shape) == len(wanted.box.shape) and (overlap := piece.box.overlap(wanted.box)):
                yield Read(file, piece, overlap)

    def _contradicts_index(self, file: str, wanted: Part) -> bool:
        number = self._numbers[wanted.name]
        spans = spans_of(self._manifest.files[file].holds, wanted.kind)
        promised = [Box(span.offset, span.shape) for span in spans if 0 <= number - span.first < span.length]
        pieces = self._headers[file].get((wanted.name, wanted.kind), ())
        return first_flaw((piece.box for piece in pieces), promised) is not None
