"""The fused cross-entropy on a CPU, in tiles of the vocabulary that stay in its cache.

Op by op, a chunk's softmax would cross the memory bus eight times. Here each tile is exponentiated, relative
to its own maximum, as soon as it exists. What is left of the softmax is one factor for each token and tile,
and that goes into the narrow side of the gradients' products. It needs fp32's range.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain_kernels.head import Gradients

TILE = 4096
"""Ids at a time."""


@dataclass(frozen=True)
class TiledCrossEntropy:
    columns: Tensor
    row_scales: Tensor
    """Each row's target and its weight in the loss, both [rows, 1]."""
    chunk: int
    """Rows at a time."""

    def __call__(
        self, hidden: Tensor, weight: Tensor, with_gradients: bool
    ) -> tuple[Tensor, Gradients | None]:
        gradients = (
            (hidden.new_empty(hidden.shape), weight.new_empty(weight.shape)) if with_gradients else None
        )
        buffer, sums = hidden.new_empty(len(weight) * min(self.chunk, len(hidden))), []
        for start in range(0, len(hidden), self.chunk):
            rows = slice(start, start + self.chunk)
            x, targets, scales = hidden[rows], self.columns[rows], self.row_scales[rows]
            # Column by column, so that a tile is one stretch of memory.
            powers = buffer[: len(weight) * len(x)].view(len(weight), len(x)).T
            losses, shares = _exponentiate(x, weight, targets, powers)
            sums.append((losses * scales).sum())
            if gradients is None:
                continue
            grad_x, grad_weight = gradients[0][rows], gradients[1]
            # The target's p - 1 is kept apart, since it would cancel for a confident prediction.
            at_target = torch.expm1(-losses) * scales
            powers.scatter_(1, targets, 0)
            torch.index_select(weight, 0, targets[:, 0], out=grad_x).mul_(at_target)
            tiles = powers.split(TILE, 1), weight.split(TILE), grad_weight.split(TILE)
            for tile, part, grad_part, factor in zip(*tiles, shares * scales, strict=True):
                grad_x.addcmul_(tile @ part, factor)
                grad_part.addmm_(tile.T, x * factor, beta=1 if start else 0)
            grad_weight.index_add_(0, targets[:, 0], x * at_target)
        return torch.stack(sums).sum(), gradients


def _exponentiate(x: Tensor, weight: Tensor, targets: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Fill `out`. Returns the rows' losses, and the factors that turn each tile into probabilities."""
    places, picks, peaks, totals = targets % TILE, [], [], []
    for tile, part in zip(out.split(TILE, 1), weight.split(TILE), strict=True):
        torch.mm(x, part.T, out=tile)
        picks.append(tile.gather(1, places.clamp(max=len(part) - 1)))
        peaks.append(tile.amax(1, keepdim=True))
        # torch takes exp from MKL, which on an AMD CPU is three times slower than its own exp2.
        totals.append(tile.sub_(peaks[-1]).mul_(math.log2(math.e)).exp2_().sum(1, keepdim=True))
    picked = torch.cat(picks, 1).gather(1, targets // TILE)
    top = torch.stack(peaks).amax(0)
    shares = (torch.stack(peaks) - top).exp()
    total = (torch.stack(totals) * shares).sum(0)
    return (top - picked) + total.log(), shares / total
