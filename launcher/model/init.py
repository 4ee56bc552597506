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
    """Fills each parameter as its `ParameterSpec.init` says.

    As in GPT-2, the two projections that write to the residual stream are scaled down by
    sqrt(2 * layers), so that the stream's size at the last block does not grow with depth. Under muP
    all projections and routers are also scaled down by the root of the width ratio.
    """

    def __init__(self, shape: ModelShape, seed: int, std: float) -> None:
        self._parameters, self._seed = shape.parameters() | shape.biases(), seed
        self._std, self._residual_std = std, std / math.sqrt(2 * shape.layers)
        self._width_ratio = shape.width_ratio

    def fill(self, piece: Slice) -> None:
        parameter = self._parameters[piece.name]
        if parameter.init in ("ones", "zeros"):
            piece.data.fill_(1.0 if parameter.init == "ones" else 0.0)
            return
        std = self._residual_std if parameter.init == "residual" else self._std
        if parameter.role in ("hidden", "router"):
            std /= math.sqrt(self._width_ratio)
        row_shape = parameter.shape[1:]
        rows = max(1, _BAND_ELEMENTS // math.prod(row_shape))
        first_row, last_row = piece.offset[0], piece.offset[0] + len(piece.data) - 1
        for index in range(first_row // rows, last_row // rows + 1):
            band = Box((index * rows, *[0] * len(row_shape)), (rows, *row_shape))
            if shared := band.overlap(piece.box):
                stream = np.random.default_rng([self._seed, zlib.crc32(piece.name.encode()), index])
                values = stream.standard_normal(band.shape, dtype=np.float32) * np.float32(std)
                piece.data[shared.within(piece.box)].copy_(torch.from_numpy(values[shared.within(band)]))
