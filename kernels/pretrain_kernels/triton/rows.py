"""Helpers for kernels that run one program per row."""

import triton
from torch import Tensor


def as_rows(x: Tensor, dimensions: int = 1) -> Tensor:
    """Flatten to a matrix whose rows are the last `dimensions`, each contiguous. Copy only if necessary."""
    rows = x.flatten(-dimensions).flatten(0, -2)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def row_launch(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
