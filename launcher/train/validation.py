"""Telling one set of validation rows from another, so that losses on different tokens are never compared."""

from collections.abc import Mapping, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.checkpoint.files import checksum, compact_json
from launcher.recipe.schema import Data

_FINGERPRINTED_ROWS = 16


def validation_fingerprint(sources: Mapping[str, Sequence[NDArray[np.int64]]], data: Data) -> str:
    """From a few rows of each source. Checkpoints store it, so it must not change."""
    parts = [compact_json(data.eos_id if data.mask_documents else None)]
    for rows in sources.values():
        some = range(0, len(rows), len(rows) // _FINGERPRINTED_ROWS + 1)
        parts += [compact_json(len(rows)), *(rows[number].astype("<i8").tobytes() for number in some)]
    return checksum(b" ".join(parts))


def validation_digest(sources: Mapping[str, Sequence[NDArray[np.int64]]]) -> str:
    """Of every row. It tells apart sets that differ only in rows which the fingerprint leaves out."""
    digest = xxhash.xxh3_64()
    for rows in sources.values():
        for number in range(len(rows)):
            digest.update(rows[number].astype("<i8").tobytes())
    return digest.hexdigest()
