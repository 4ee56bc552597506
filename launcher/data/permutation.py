"""Keyed permutations that are computed, not stored.

Everything here is unsigned 64-bit arithmetic, so no release of numpy can change a result. Saved runs
depend on that: a change to a constant or a formula makes them repeat and skip samples on resuming.
"""

import hashlib
import json
import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = 8
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def key_of(*labels: int | str) -> int:
    """A 64-bit key that differs for each list of labels."""
    return int.from_bytes(hashlib.sha256(json.dumps(labels).encode()).digest()[:8], "little")


def scramble(key: int | Keys, values: Indices | Keys) -> Keys:
    """A pseudo-random number for each value: that element of the SplitMix64 sequence seeded by `key`."""
    state: Keys = (values.astype(np.uint64) + np.uint64(1)) * _STRIDE + np.asarray(key, np.uint64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def permute(values: Indices, size: int, keys: Keys) -> Indices:
    """Send each value through the permutation of range(size) that its key selects."""
    result = values.astype(np.uint64)
    # The network permutes a square, which may be larger than `size`. Applying it again to whatever
    # lands outside gives a permutation of the smaller range.
    pending = np.arange(len(values))
    while len(pending):
        result[pending] = _feistel(result[pending], np.uint64(math.isqrt(size - 1) + 1), keys[pending])
        pending = pending[result[pending] >= np.uint64(size)]
    return result.astype(np.int64)


def _feistel(values: Keys, side: np.uint64, keys: Keys) -> Keys:
    left, right = np.divmod(values, side)
    for turn in range(_ROUNDS):
        noise = scramble(keys, right * np.uint64(_ROUNDS) + np.uint64(turn)) % side
        left, right = right, (left + noise) % side
    joined: Keys = left * side + right
    return joined
