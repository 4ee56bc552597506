"""RMSNorm, which keeps only its input for the backward pass. Its twin is `F.rms_norm`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain_kernels.triton.rows import as_rows, row_launch

_ROWS_AT_ONCE = 32
"""In the backward pass. Each program leaves one partial gradient of the weight, which needs no atomics."""


@triton.jit
def rms_norm_kernel(x, stride, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + at, at < WIDTH, 0.0).to(tl.float32)
    gains = tl.load(weight + at, at < WIDTH, 0.0).to(tl.float32)
    shrink = 1 / tl.sqrt(tl.sum(values * values, 0) / WIDTH + eps)
    tl.store(out + row * WIDTH + at, values * shrink * gains, at < WIDTH)


@triton.jit
def rms_norm_backward_kernel(
    grad,
    grad_stride,
    x,
    stride,
    weight,
    grad_x,
    grad_weights,
    rows,
    eps,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gains = tl.load(weight + at, at < WIDTH, 0.0).to(tl.float32)
    grad_gains = tl.zeros((BLOCK,), tl.float32)
    for number in range(ROWS):
        row = program * ROWS + number
        inside = at < tl.where(row < rows, WIDTH, 0)
        values = tl.load(x + row * stride + at, inside, 0.0).to(tl.float32)
        given = tl.load(grad + row * grad_stride + at, inside, 0.0).to(tl.float32)
        shrink = 1 / tl.sqrt(tl.sum(values * values, 0) / WIDTH + eps)
        normed, pulled = values * shrink, given * gains
        grad_gains += given * normed
        tl.store(
            grad_x + row * WIDTH + at,
            (pulled - normed * (tl.sum(pulled * normed, 0) / WIDTH)) * shrink,
            inside,
        )
    tl.store(grad_weights + program * WIDTH + at, grad_gains, at < WIDTH)


@torch.library.custom_op("pretrain_kernels::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, out = as_rows(x), x.new_empty(x.shape)
    width = len(weight)
    rms_norm_kernel[(len(rows),)](
        rows, rows.stride(0), weight.contiguous(), out, eps, width, **row_launch(width)
    )
    return out


@torch.library.custom_op("pretrain_kernels::rms_norm_backward", mutates_args=())
def _backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, grad, grad_x, width = as_rows(x), as_rows(grad), x.new_empty(x.shape), len(weight)
    parts = x.new_empty(triton.cdiv(len(rows), _ROWS_AT_ONCE), width, dtype=torch.float32)
    given = (grad, grad.stride(0), rows, rows.stride(0), weight.contiguous(), grad_x, parts, len(rows), eps)
    rms_norm_backward_kernel[(len(parts),)](*given, width, _ROWS_AT_ONCE, **row_launch(width))
    return grad_x, parts.sum(0).to(weight.dtype)


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
_backward.register_fake(lambda grad, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
rms_norm.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors, ctx.eps), None), setup_context=_keep
)
