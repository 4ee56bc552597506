"""Random initial weights that do not depend on how a tensor is sharded."""

import math
import zlib

import numpy as np
import torch

from launcher.core.slices import Box, Slice
from launcher.recipe.shape import ModelShape

# Each band of rows has its own random stream, so a rank draws little more than its own slice.
_BAND_ELEMENTS = 1 << 16


class RandomWeights:
    """Matrices are normal, norms one, biases zero.

    As in GPT-2, the two projections that write to the residual stream are scaled down by
    sqrt(2 * layers), so that the stream's size at the last block does not grow with depth.
    """

    def __init__(self, shape: ModelShape, seed: int, std: float) -> None:
        self._tensors, self._seed = shape.tensors(), seed
        self._std, self._residual_std = std, std / math.sqrt(2 * shape.layers)

    def fill(self, piece: Slice) -> None:
        if len(self._tensors[piece.name]) == 1:
            piece.data.fill_(0.0 if piece.name.endswith(".bias") else 1.0)
            return
        columns = self._tensors[piece.name][1]
        std = self._residual_std if piece.name.endswith(("o_proj.weight", "down_proj.weight")) else self._std
        rows = max(1, _BAND_ELEMENTS // columns)
        first_row, last_row = piece.offset[0], piece.offset[0] + len(piece.data) - 1
        for index in range(first_row // rows, last_row // rows + 1):
            band = Box((index * rows, 0), (rows, columns))
            if shared := band.overlap(piece.box):
                stream = np.random.default_rng([self._seed, zlib.crc32(piece.name.encode()), index])
                values = stream.standard_normal(band.shape, dtype=np.float32) * np.float32(std)
                piece.data[shared.within(piece.box)].copy_(torch.from_numpy(values[shared.within(band)]))
