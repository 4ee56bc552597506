"""Dividing a source's tokens between training and validation."""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import overload

import numpy as np
from numpy.typing import NDArray

from launcher.data.order import sample_count
from launcher.data.stream import TokenStream, joined

_MOST_PIECES = 1024


class Split:
    """Cuts a source into equal strides and holds out the end of each.

    The cuts depend on the source's size and the share alone, so a training token keeps its place when
    the sequence length changes. If the pieces add up to less than one sample, validation gets the
    source's last sample instead, and training ends before it.
    """

    def __init__(self, stream: TokenStream, share: float) -> None:
        self.stream = stream
        self._share = share
        self._held = int(len(stream) * Fraction(str(share)))
        # Few pieces would stand for few topics; short ones would put a seam into every sample.
        self._pieces = max(min(math.isqrt(self._held) // 16, _MOST_PIECES, len(stream) - self._held), 1)
        self._held_piece = self._held // self._pieces
        self._kept_piece = (len(stream) - self._held) // self._pieces
        self._stride = self._kept_piece + self._held_piece
        self._training_samples = functools.cache(
            lambda seq_len: sample_count(self.training_tokens(seq_len), seq_len)
        )

    def validation_tokens(self, seq_len: int) -> int:
        if self._held > seq_len:
            return self._held
        can_spare = self._kept_before(len(self.stream) - seq_len - 1) > seq_len
        return seq_len + 1 if self._share and can_spare else 0

    def training_tokens(self, seq_len: int) -> int:
        if self._held > seq_len:
            return len(self.stream) - self._held
        return self._kept_before(len(self.stream) - self.validation_tokens(seq_len))

    def training_sample(self, index: int, seq_len: int) -> NDArray[np.int64]:
        if not 0 <= index < self._training_samples(seq_len):
            raise IndexError(f"sample {index}")
        last_start = (self._pieces - 1) * self._stride
        return self._join(index * seq_len, seq_len + 1, self._kept_piece, 0, last_start)

    def validation_sample(self, index: int, seq_len: int) -> NDArray[np.int64]:
        end = len(self.stream)
        if self._held <= seq_len:
            return self.stream.read(end - seq_len - 1, end)
        last_start = end - self._held + (self._pieces - 1) * self._held_piece
        return self._join(index * seq_len, seq_len + 1, self._held_piece, self._kept_piece, last_start)

    def _kept_before(self, end: int) -> int:
        """The tokens before `end`, less those of every held-out piece but the last."""
        strides, within = divmod(max(end, 0), max(self._stride, 1))
        if strides >= self._pieces - 1:
            return end - (self._pieces - 1) * self._held_piece
        return strides * self._kept_piece + min(within, self._kept_piece)

    def _join(self, start: int, count: int, piece: int, offset: int, last_start: int) -> NDArray[np.int64]:
        """Read from one side's pieces as if they were joined. Each lies `offset` into its stride."""
        last = self._pieces - 1
        if start < last * piece and start % piece + count <= piece:
            at = start // piece * self._stride + offset + start % piece
            return self.stream.read(at, at + count)
        parts = []
        while count and start < last * piece:
            number, within = divmod(start, piece)
            size = min(count, piece - within)
            at = number * self._stride + offset + within
            parts.append(self.stream.read(at, at + size))
            start, count = start + size, count - size
        if count:
            at = last_start + start - last * piece
            parts.append(self.stream.read(at, at + count))
        return joined(parts)


class ValidationRows(Sequence[NDArray[np.int64]]):
    """Rows spread evenly over a source's held-out samples, read when they are asked for."""

    def __init__(self, split: Split, seq_len: int, rows: int) -> None:
        self._split, self._seq_len, self._rows = split, seq_len, rows
        self._available = sample_count(split.validation_tokens(seq_len), seq_len)

    def __len__(self) -> int:
        return self._rows

    @overload
    def __getitem__(self, row: int) -> NDArray[np.int64]: ...
    @overload
    def __getitem__(self, row: slice) -> list[NDArray[np.int64]]: ...
    def __getitem__(self, row: int | slice) -> NDArray[np.int64] | list[NDArray[np.int64]]:
        if isinstance(row, slice):
            return [self[number] for number in range(self._rows)[row]]
        index = (2 * range(self._rows)[row] + 1) * self._available // (2 * self._rows)
        return self._split.validation_sample(index, self._seq_len)


def validation_rows(splits: Mapping[str, Split], seq_len: int, max_tokens: int) -> dict[str, ValidationRows]:
    """At most `max_tokens` targets, but one row if there is any.

    Each source gets a row first, the largest before the others. The rest go by the sources' sizes.
    """
    held = {name: sample_count(split.validation_tokens(seq_len), seq_len) for name, split in splits.items()}
    rows = min(sum(held.values()), max(max_tokens // seq_len, 1))
    names = sorted((name for name in held if held[name]), key=lambda name: -held[name])[:rows]
    rows_left, samples_left = rows - len(names), sum(held[name] - 1 for name in names)
    chosen = {}
    for name in sorted(names):
        more = rows_left * (held[name] - 1) // max(samples_left, 1)
        rows_left, samples_left = rows_left - more, samples_left - (held[name] - 1)
        chosen[name] = ValidationRows(splits[name], seq_len, 1 + more)
    return chosen
