"""Rotary position embeddings, pairing each feature with the one half a head away."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain_kernels.triton.rows import as_rows


@triton.jit
def rope_kernel(
    x,
    stride,
    cosines,
    sines,
    out,
    seq_len,
    direction,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    angle = token % seq_len * HALF + pair
    cos = tl.load(cosines + angle, pair < HALF, 0.0)
    sin = tl.load(sines + angle, pair < HALF, 0.0) * direction
    at, inside = head * 2 * HALF + pair, (head < HEADS) & (pair < HALF)
    first = tl.load(x + token * stride + at, inside, 0.0).to(tl.float32)
    second = tl.load(x + token * stride + at + HALF, inside, 0.0).to(tl.float32)
    out += token * HEADS * 2 * HALF
    tl.store(out + at, first * cos - second * sin, inside)
    tl.store(out + at + HALF, second * cos + first * sin, inside)


@torch.library.custom_op("pretrain_kernels::rope", mutates_args=())
def rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float = 1.0) -> Tensor:
    """`x` is [batch, seq, heads, head_dim], and the tables are [seq, 1, head_dim / 2] in fp32."""
    rows, out = as_rows(x, 2), x.new_empty(x.shape)
    _, seq_len, heads, width = x.shape
    sizes = (heads, width // 2, triton.next_power_of_2(heads), triton.next_power_of_2(width // 2))
    rope_kernel[(len(rows),)](
        rows, rows.stride(0), cos.contiguous(), sin.contiguous(), out, seq_len, direction, *sizes
    )
    return out


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.direction = inputs[3]


def _turn_back(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return rope(grad, *ctx.saved_tensors, -ctx.direction), None, None, None


rope.register_fake(lambda x, cos, sin, direction=1.0: x.new_empty(x.shape))
rope.register_autograd(_turn_back, setup_context=_keep)
