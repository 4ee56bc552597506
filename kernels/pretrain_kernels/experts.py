"""The operations of a mixture of experts: sort tokens by expert, multiply each group, and add the results.

No shape depends on the experts' loads, so a compiled block serves for all of them.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNED_BYTES = 16
_MAX_GROUPS = 1023
"""What torch's grouped kernel takes."""


class Order(NamedTuple):
    """The pairs of a token and one of its experts, sorted by expert."""

    pairs: Tensor
    """For each sorted row, its pair's index in the flattened [tokens, active]."""
    rows: Tensor
    """[tokens, active]: each pair's sorted row."""

    @classmethod
    def of(cls, chosen: Tensor) -> "Order":
        # A radix sort takes one pass for each byte.
        pairs = chosen.flatten().short().argsort(stable=True)
        return cls(pairs, inverse(pairs).view(chosen.shape))


def inverse(permutation: Tensor) -> Tensor:
    return permutation.scatter(0, permutation, torch.arange(permutation.shape[0], device=permutation.device))


def dispatch(x: Tensor, order: Order) -> Tensor:
    """Copy each token of [tokens, width] to its sorted rows."""
    out: Tensor = _Dispatch.apply(x, *order)
    return out


def combine(rows: Tensor, order: Order) -> Tensor:
    """Add up each token's sorted rows."""
    out: Tensor = _Combine.apply(rows, *order)
    return out


def _spread(x: Tensor, pairs: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, pairs // rows.shape[1])


def _collect(x: Tensor, rows: Tensor) -> Tensor:
    return F.embedding_bag(rows, x.detach(), mode="sum")


# Each is the other's gradient. Autograd would scatter instead, with a GPU's atomic additions in 16 bits, in
# an order that differs from run to run. The indices are not among the saved tensors, so that recomputation
# can stop before it has combined anything.
class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pairs: Tensor, rows: Tensor) -> Tensor:
        ctx.rows = rows
        return _spread(x, pairs, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _collect(gradient, ctx.rows), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pairs: Tensor, rows: Tensor) -> Tensor:
        ctx.pairs, ctx.rows = pairs, rows
        return _collect(x, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _spread(gradient, ctx.pairs, ctx.rows), None, None


@torch.library.custom_op("pretrain::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Apply each expert's matrix to its rows of `x`, which end at its int32 entry of `ends`.

    `weight` is [experts * out, in]. This is an operator of our own because `F.grouped_mm` compiles only in
    bf16, and would save a view of the weight, which ZeRO-3 cannot free.
    """
    return _by_group(x.contiguous(), _stacked(weight, ends).mT, ends)


@torch.library.custom_op("pretrain::grouped_input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _by_group(gradient.contiguous(), _stacked(weight, ends), ends)


@torch.library.custom_op("pretrain::grouped_weight_gradient", mutates_args=())
def _weight_gradient(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    gradient, x = gradient.contiguous(), x.contiguous()
    if not _suits_the_kernel(gradient, x, ends):
        return torch.cat([gradient[rows].T @ x[rows] for rows in _groups(ends)])
    stack = F.grouped_mm(gradient.T, x, offs=ends)
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] > 9:
        # Blackwell's kernel leaves an empty group's result unwritten: pytorch/pytorch#172439.
        stack.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return stack.flatten(0, 1)


def _stacked(weight: Tensor, ends: Tensor) -> Tensor:
    return weight.view(len(ends), -1, weight.shape[1])


def _by_group(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    if _suits_the_kernel(x, stack, ends):
        return F.grouped_mm(x, stack, offs=ends)
    return torch.cat([x[rows] @ matrix for rows, matrix in zip(_groups(ends), stack, strict=True)])


def _suits_the_kernel(first: Tensor, second: Tensor, ends: Tensor) -> bool:
    sizes = [each.shape[-1] * each.itemsize for each in (first, second)]
    sizes += [each.data_ptr() for each in (first, second) if each.is_cuda]
    return len(first) > 0 and len(ends) <= _MAX_GROUPS and not any(size % _ALIGNED_BYTES for size in sizes)


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight, ends = ctx.saved_tensors
    return _input_gradient(gradient, weight, ends), _weight_gradient(gradient, x, ends), None


grouped_linear.register_autograd(_backward, setup_context=_save)
grouped_linear.register_fake(lambda x, weight, ends: x.new_empty(x.shape[0], len(weight) // len(ends)))
_input_gradient.register_fake(
    lambda gradient, weight, _: gradient.new_empty(gradient.shape[0], weight.shape[1])
)
_weight_gradient.register_fake(
    lambda gradient, x, ends: x.new_empty(len(ends) * gradient.shape[1], x.shape[1])
)
