"""The matrix products of a mixture of experts, on the pairs of a token and an expert, sorted by expert.

A weight is [experts * out, in]. No shape depends on the loads, so a compiled block serves for all of them.
These are operators of our own, because `F.grouped_mm` compiles only in bf16, and would save both a copy of
each token for each of its experts, and a view of the weight, which ZeRO-3 cannot free.

A GPU multiplies for all experts at once. A CPU goes expert by expert, which keeps the copies in its cache.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNED_BYTES = 16
_MAX_GROUPS = 1023
"""What torch's grouped kernel takes."""


class Order(NamedTuple):
    """Where each pair of a token and one of its experts lies, once they are sorted by expert."""

    pairs: Tensor
    """For each sorted row, its pair's index in the flattened [tokens, active]."""
    rows: Tensor
    """[tokens, active]: each pair's sorted row."""
    ends: Tensor
    """Where each expert's rows end, in int32."""
    is_sorted: bool = False
    """Whether each token has one expert, and the tokens are in their order already."""

    @classmethod
    def of(cls, chosen: Tensor, counts: Tensor) -> "Order":
        pairs = chosen.flatten().short().argsort(stable=True)  # A radix sort takes a pass for each byte.
        rows = pairs.scatter(0, pairs, torch.arange(pairs.shape[0], device=pairs.device))
        return cls(pairs, rows.view(chosen.shape), counts.cumsum(0, dtype=torch.int32))

    @classmethod
    def of_sorted(cls, tokens: int, ends: Tensor) -> "Order":
        rows = torch.arange(tokens, device=ends.device)
        return cls(rows, rows[:, None], ends, is_sorted=True)

    def spread(self, x: Tensor) -> Tensor:
        """Copy each token to its sorted rows."""
        return x.contiguous() if self.is_sorted else x.index_select(0, self.pairs // self.rows.shape[1])

    def collect(self, x: Tensor) -> Tensor:
        """Add up each token's sorted rows, in a fixed order. Scattering on a GPU would not keep one."""
        return x if self.is_sorted else F.embedding_bag(self.rows, x.detach(), mode="sum")

    def by_expert(self) -> Iterator[tuple[int, slice, Tensor]]:
        """Yield each expert with its rows and their tokens."""
        tokens = self.pairs // self.rows.shape[1]
        for expert, bounds in enumerate(itertools.pairwise([0, *self.ends.tolist()])):
            yield expert, slice(*bounds), tokens[slice(*bounds)]

    def stack(self, weight: Tensor, transposed: bool) -> Tensor:
        stack = weight.view(len(self.ends), -1, weight.shape[1])
        return stack.mT if transposed else stack


def spread_linear(x: Tensor, weights: list[Tensor], order: Order) -> list[Tensor]:
    """Apply each weight's experts to their tokens of [tokens, in]. Return the sorted rows for each weight."""
    out: list[Tensor] = _spread_matmul(x, weights, True, *order)
    return out


def linear_collect(x: Tensor, weight: Tensor, order: Order) -> Tensor:
    """Apply the experts to their sorted rows. Return each token's sum, [tokens, out]."""
    out: Tensor = _matmul_collect([x], [weight], True, *order)
    return out


@torch.library.custom_op("pretrain::spread_matmul", mutates_args=())
def _spread_matmul(
    x: Tensor,
    weights: list[Tensor],
    transposed: bool,
    pairs: Tensor,
    rows: Tensor,
    ends: Tensor,
    is_sorted: bool,
) -> list[Tensor]:
    order = Order(pairs, rows, ends, is_sorted)
    stacks = [order.stack(weight, transposed) for weight in weights]
    if is_grouped(order, x, *stacks):
        copies = order.spread(x)
        return [F.grouped_mm(copies, stack, offs=ends) for stack in stacks]
    results = [x.new_empty(len(pairs), stack.shape[2]) for stack in stacks]
    for expert, own, tokens in order.by_expert():
        copies = x.index_select(0, tokens)
        for stack, result in zip(stacks, results, strict=True):
            torch.mm(copies, stack[expert], out=result[own])
    return results


@torch.library.custom_op("pretrain::matmul_collect", mutates_args=())
def _matmul_collect(
    inputs: list[Tensor],
    weights: list[Tensor],
    transposed: bool,
    pairs: Tensor,
    rows: Tensor,
    ends: Tensor,
    is_sorted: bool,
) -> Tensor:
    order = Order(pairs, rows, ends, is_sorted)
    terms = [(x.contiguous(), order.stack(w, transposed)) for x, w in zip(inputs, weights, strict=True)]
    if is_grouped(order, *itertools.chain(*terms)):
        total, *others = (order.collect(F.grouped_mm(x, stack, offs=ends)) for x, stack in terms)
        return total.add_(*others) if others else total
    total = inputs[0].new_zeros(len(rows), terms[0][1].shape[2], dtype=torch.float32)
    for expert, own, tokens in order.by_expert():
        product = terms[0][0][own] @ terms[0][1][expert]
        for x, stack in terms[1:]:
            product.addmm_(x[own], stack[expert])
        total.index_add_(0, tokens, product.float())
    return total.to(inputs[0].dtype)


@torch.library.custom_op("pretrain::weight_gradients", mutates_args=())
def _weight_gradients(
    x: Tensor,
    others: list[Tensor],
    x_is_input: bool,
    pairs: Tensor,
    rows: Tensor,
    ends: Tensor,
    is_sorted: bool,
) -> list[Tensor]:
    """Multiply gradients by inputs, for each expert. `x` has the tokens, and `others` sorted rows."""
    order, others = Order(pairs, rows, ends, is_sorted), [each.contiguous() for each in others]

    def factors(copies: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        return (other.T, copies) if x_is_input else (copies.T, other)

    if is_grouped(order, x, *others):
        copies = order.spread(x)
        stacks = [F.grouped_mm(*factors(copies, other), offs=ends) for other in others]
        for stack in stacks if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] > 9 else ():
            # Blackwell's kernel leaves an empty group's result unwritten: pytorch/pytorch#172439.
            stack.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        return [stack.flatten(0, 1) for stack in stacks]
    results = _empty_gradients(x, others, x_is_input, *order)
    for expert, own, tokens in order.by_expert():
        copies = x.index_select(0, tokens)
        for other, result in zip(others, results, strict=True):
            torch.mm(*factors(copies, other[own]), out=order.stack(result, False)[expert])
    return results


def is_grouped(order: Order, *operands: Tensor) -> bool:
    """Whether torch's grouped kernel can take these matrices and stacks."""
    if not operands[0].is_cuda or not len(order.pairs) or len(order.ends) > _MAX_GROUPS:
        return False
    sizes = [size * each.itemsize for each in operands for size in each.shape[1:]]
    return not any(size % _ALIGNED_BYTES for size in (*sizes, *(each.data_ptr() for each in operands)))


@_spread_matmul.register_fake
def _(x: Tensor, weights: list[Tensor], transposed: bool, *order: Any) -> list[Tensor]:
    return [
        x.new_empty(order[0].shape[0], Order(*order).stack(each, transposed).shape[2]) for each in weights
    ]


@_matmul_collect.register_fake
def _(inputs: list[Tensor], weights: list[Tensor], transposed: bool, *order: Any) -> Tensor:
    return inputs[0].new_empty(order[1].shape[0], Order(*order).stack(weights[0], transposed).shape[2])


def _empty_gradients(x: Tensor, others: list[Tensor], x_is_input: bool, *order: Any) -> list[Tensor]:
    widths = [
        (other.shape[1], x.shape[1]) if x_is_input else (x.shape[1], other.shape[1]) for other in others
    ]
    return [x.new_empty(len(order[2]) * outputs, inputs) for outputs, inputs in widths]


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weights, _, *order, ctx.is_sorted = inputs
    ctx.save_for_backward(*order, x, *weights)


def _spread_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    pairs, rows, ends, x, *weights = ctx.saved_tensors
    order = Order(pairs, rows, ends, ctx.is_sorted)
    of_weights = _weight_gradients(x, gradients, True, *order)
    return _matmul_collect(gradients, weights, False, *order), of_weights, *[None] * 5


def _save_collect(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    (x,), (weight,), _, *order, ctx.is_sorted = inputs
    ctx.save_for_backward(x, weight, *order)


def _collect_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, weight, pairs, rows, ends = ctx.saved_tensors
    order = Order(pairs, rows, ends, ctx.is_sorted)
    of_weight = _weight_gradients(gradient, [x], False, *order)
    return _spread_matmul(gradient, [weight], False, *order), of_weight, *[None] * 5


_weight_gradients.register_fake(_empty_gradients)
_spread_matmul.register_autograd(_spread_backward, setup_context=_save_spread)
_matmul_collect.register_autograd(_collect_backward, setup_context=_save_collect)
