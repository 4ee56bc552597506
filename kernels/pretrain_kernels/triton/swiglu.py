"""`silu(gate) * up`, which keeps only its two inputs for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain_kernels.triton.rows import as_rows

_BLOCK = 2048


@triton.jit
def swiglu_kernel(gates, gate_stride, ups, up_stride, out, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + at, at < width, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + at, at < width, 0.0).to(tl.float32)
    tl.store(out + row * width + at, gate / (1 + tl.exp(-gate)) * up, at < width)


@triton.jit
def swiglu_backward_kernel(
    grads, grad_stride, gates, gate_stride, ups, up_stride, grad_gates, grad_ups, width, BLOCK: tl.constexpr
):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(grads + row * grad_stride + at, at < width, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + at, at < width, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + at, at < width, 0.0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    tl.store(grad_gates + row * width + at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), at < width)
    tl.store(grad_ups + row * width + at, grad * gate * sigmoid, at < width)


@torch.library.custom_op("pretrain_kernels::swiglu", mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _launch(swiglu_kernel, (gate, up), outputs=1)[0]


@torch.library.custom_op("pretrain_kernels::swiglu_backward", mutates_args=())
def _backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = _launch(swiglu_backward_kernel, (grad, gate, up), outputs=2)
    return grad_gate, grad_up


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: int) -> list[Tensor]:
    results = [inputs[-1].new_empty(inputs[-1].shape) for _ in range(outputs)]
    matrices = [as_rows(each) for each in inputs]
    rows, width = matrices[0].shape
    strided = (part for matrix in matrices for part in (matrix, matrix.stride(0)))
    kernel[(rows, triton.cdiv(width, _BLOCK))](*strided, *results, width, _BLOCK)
    return results


swiglu.register_fake(lambda gate, up: up.new_empty(up.shape))
_backward.register_fake(lambda grad, gate, up: (up.new_empty(up.shape), up.new_empty(up.shape)))
swiglu.register_autograd(
    lambda ctx, grad: _backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
