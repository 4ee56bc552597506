"""A source's tokens as one long array, read from the files that hold them."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.files import File
from launcher.errors import PretrainError

Tokens = NDArray[np.integer[Any]]

_BASE = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_CHUNK_TOKENS = 1 << 18


@dataclass(frozen=True)
class Digest:
    """A count of tokens, and the sum of id * base^position over them, modulo 2⁶⁴.

    Unlike an ordinary hash, the digests of parts give the digest of the whole. So a source's identity
    does not depend on how it was cut into files, or on who prepared which part.
    """

    tokens: int = 0
    value: int = 0

    @classmethod
    def of(cls, tokens: Tokens) -> Digest:
        digest = cls()
        for start in range(0, len(tokens), _CHUNK_TOKENS):
            chunk = tokens[start : start + _CHUNK_TOKENS].astype(np.uint64)
            digest += cls(len(chunk), int(chunk @ _powers()[: len(chunk)]))
        return digest

    def __add__(self, later: Digest) -> Digest:
        value = self.value + pow(_BASE, self.tokens, _MODULUS) * later.value
        return Digest(self.tokens + later.tokens, value % _MODULUS)


@functools.cache
def _powers() -> NDArray[np.uint64]:
    factors = np.full(_CHUNK_TOKENS, _BASE, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)


# Hashed by identity, since every read looks one up.
@dataclass(frozen=True, eq=False)
class Shard:
    """Consecutive ids of one type in one file."""

    path: Path | str
    dtype: str
    digest: Digest
    offset_bytes: int = 0
    original: File | None = None
    """For a user's own file, what it looked like when it was checked."""


class TokenStream:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = [shard for shard in shards if shard.digest.tokens]
        self._starts = [0, *itertools.accumulate(shard.digest.tokens for shard in self._shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = sum((shard.digest for shard in self._shards), Digest())
        # Hashed again, so that the first few characters are enough to tell two sources apart.
        return hashlib.sha256(f"{digest.tokens} {digest.value}".encode()).hexdigest()[:16]

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        if not 0 <= start <= stop <= self._starts[-1]:
            raise IndexError(f"tokens {start} to {stop} of {len(self)}")
        parts = []
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            origin, end = self._starts[number], min(self._starts[number + 1], stop)
            parts.append(_opened(self._shards[number]).read(start - origin, end - start))
            start = end
        return joined(parts)


def joined(parts: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])


class _OpenShard:
    """Not memory-mapped: a fault reads far more than a sample, and kills the process if the file shrank."""

    def __init__(self, shard: Shard) -> None:
        if shard.original:
            shard.original.check_unchanged()
        self._shard, self._dtype = shard, np.dtype(shard.dtype)
        try:
            self._descriptor = os.open(shard.path, os.O_RDONLY)
        except OSError as error:
            raise self._failure(error.strerror) from error
        # Not at exit, when the prefetching thread may still be reading.
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        width = self._dtype.itemsize
        offset, size, content = self._shard.offset_bytes + start * width, count * width, b""
        try:
            while len(content) < size:
                if not (more := os.pread(self._descriptor, size - len(content), offset + len(content))):
                    raise self._failure("it ends too early")
                content += more
        except OSError as error:
            raise self._failure(error.strerror) from error
        return np.frombuffer(content, self._dtype).astype(np.int64)

    def _failure(self, reason: str | None) -> PretrainError:
        return PretrainError(
            f"Cannot read tokens from {self._shard.path}: {reason}. "
            "If the file was removed or cut short during the run, run the same command again."
        )


# A corpus can have more shards than a process may have open.
_opened = functools.lru_cache(maxsize=128)(_OpenShard)
