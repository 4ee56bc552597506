"""Megatron's .idx file, which says where the sequences and documents of its .bin file lie."""

import bisect
import struct

import numpy as np

from launcher.data.document_ends import EndToken
from launcher.data.files import File
from launcher.data.reading import read_array
from launcher.data.stream import Tokens
from launcher.errors import InputError

MARK = b"MMIDIDX\0\0"
# Mark, version, code of the ids' type, sequences, boundaries. Then come three arrays: each sequence's
# length, each sequence's offset in bytes, and the number of the sequence at each document boundary.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLED_DOCUMENTS = 64
_SAMPLED_TOKENS = 1 << 12


class MegatronIndex:
    """Read in small ranges, because it can have billions of entries."""

    def __init__(self, index: File, ids: File) -> None:
        self._path, self._ids_path = index.path, ids.path
        start = read_array(index.path, "u1", 0, min(index.size_bytes, _HEADER.size)).tobytes()
        mark, version, code, self._sequences, self._boundaries = _HEADER.unpack(
            start.ljust(_HEADER.size, b"\0")
        )
        if (mark, version) != (MARK, 1) or code not in _TYPES:
            raise InputError(
                f"{index.path} is not a Megatron index of token ids. If the .bin file beside it is a raw "
                "array, move the index away and set the source's dtype."
            )
        if index.size_bytes < _HEADER.size + 12 * self._sequences + 8 * self._boundaries:
            raise InputError(f"{index.path} is cut short. Copy it again.")
        self.dtype = _TYPES[code]
        self._width = np.dtype(self.dtype).itemsize
        self.tokens = 0
        if self._sequences:
            length = read_array(index.path, "<i4", self._sequences - 1, 1, _HEADER.size)
            self.tokens = int(self._sequence_starts(self._sequences - 1, 1)[0]) + int(length[0])
        if ids.size_bytes != self.tokens * self._width:
            raise InputError(
                f"{ids.path} has {ids.size_bytes:,} bytes, but {index.path.name} describes "
                f"{self.tokens * self._width:,}. Copy both files again."
            )

    def document_ends(self, start: int, stop: int) -> Tokens:
        """The positions above `start` and up to `stop` that follow a document's last token."""
        low, high = (self._boundaries_up_to(position) for position in (start, stop))
        ends = self._boundary_positions(low, high - low)
        if len(ends) and not start < ends[0] <= ends[-1] <= stop:
            raise self._damaged()
        # An empty document gets no end token from --append-eod either.
        return np.unique(ends)

    def choose_end(self, end_token: EndToken) -> int | None:
        """The id to put after documents that lack it, judged by some at even distances through the file."""
        count = min(self._boundaries - 1, _SAMPLED_DOCUMENTS)
        numbers = (n * (self._boundaries - 1) // count for n in range(count))
        ranges = [self._boundary_positions(number, 2).tolist() for number in numbers]
        ranges = [(start, stop) for start, stop in ranges if start < stop]
        documents = [self._both_ends(start, stop) for start, stop in ranges]
        lengths = {stop - start for start, stop in ranges if stop < self.tokens}
        return end_token.choose(self._ids_path, documents, same_length=len(lengths) == 1 and len(ranges) > 2)

    def _both_ends(self, start: int, stop: int) -> Tokens:
        middle = min(start + _SAMPLED_TOKENS, stop)
        ranges = [(start, middle), (max(middle, stop - _SAMPLED_TOKENS), stop)]
        return np.concatenate([read_array(self._ids_path, self.dtype, a, b - a) for a, b in ranges])

    def _boundaries_up_to(self, position: int) -> int:
        return bisect.bisect_right(
            range(self._boundaries), position, key=lambda number: int(self._boundary_positions(number, 1)[0])
        )

    def _boundary_positions(self, first: int, count: int) -> Tokens:
        sequences = read_array(self._path, "<i8", first, count, _HEADER.size + 12 * self._sequences)
        if not count:
            return sequences
        low, high = int(sequences[0]), int(sequences[-1])
        if low < 0 or high > self._sequences or (np.diff(sequences) < 0).any():
            raise self._damaged()
        starts = self._sequence_starts(low, min(high + 1, self._sequences) - low)
        positions: Tokens = np.append(starts, self.tokens)[sequences - low]
        if positions[0] < 0 or positions[-1] > self.tokens or (np.diff(positions) < 0).any():
            raise self._damaged()
        return positions

    def _sequence_starts(self, first: int, count: int) -> Tokens:
        return read_array(self._path, "<i8", first, count, _HEADER.size + 4 * self._sequences) // self._width

    def _damaged(self) -> InputError:
        return InputError(f"{self._path} is damaged: its documents are not in order. Copy it again.")
