"""From stored samples to what a model takes. A prompt's token is stored as `~id`, which is negative."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

NO_LOSS = -100
"""The target that torch's cross-entropy, and ours, leave out."""

_Id = TypeVar("_Id", np.int32, np.int64)


def ids_of(stored: NDArray[_Id]) -> NDArray[_Id]:
    ids: NDArray[_Id] = np.maximum(stored, ~stored)
    return ids


def inputs_and_targets(stored: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """`stored` is [rows, seq_len + 1]."""
    targets = stored[:, 1:]
    if stored.min(initial=0) >= 0:
        return stored[:, :-1].copy(), targets.copy()
    return ids_of(stored[:, :-1]), np.where(targets < 0, NO_LOSS, targets)
