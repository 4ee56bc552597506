"""The matrix products of a mixture of experts, on the pairs of a token and an expert, sorted by expert.

A weight is [experts * out, in]. No shape depends on the loads, so a compiled block serves for all of them.
These are operators of our own, because `F.grouped_mm` compiles only in bf16, and would save both a copy of
each token for each of its experts, and a view of the weight, which ZeRO-3 cannot free.

A GPU multiplies for all experts at once. A CPU goes expert by expert, which keeps the copies in its cache.
"""

import itertools
from collections.abc import Iterator
from functools import partial, reduce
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

    def stack(self, weight: Tensor) -> Tensor:
        return weight.view(len(self.ends), -1, weight.shape[1])


def spread_linear(x: Tensor, weights: list[Tensor], order: Order) -> list[Tensor]:
    """Apply each weight's experts to their tokens of [tokens, in]. Return the sorted rows for each weight."""
    out: list[Tensor] = _spread_linear(x, weights, list(order[:3]), order.is_sorted)
    return out


def linear_collect(x: Tensor, weight: Tensor, order: Order) -> Tensor:
    """Apply the experts to their sorted rows. Return each token's sum, [tokens, out]."""
    out: Tensor = _linear_collect(x, [weight], list(order[:3]), order.is_sorted)
    return out


def _spread_matmul(x: Tensor, stacks: list[Tensor], order: Order) -> list[Tensor]:
    if is_grouped(order, x, *stacks):
        copies = order.spread(x)
        return [F.grouped_mm(copies, stack, offs=order.ends) for stack in stacks]
    results = [x.new_empty(len(order.pairs), stack.shape[2]) for stack in stacks]
    for expert, own, tokens in order.by_expert():
        copies = x.index_select(0, tokens)
        for stack, result in zip(stacks, results, strict=True):
            torch.mm(copies, stack[expert], out=result[own])
    return results


def _matmul_collect(inputs: list[Tensor], stacks: list[Tensor], order: Order) -> Tensor:
    terms = [(x.contiguous(), stack) for x, stack in zip(inputs, stacks, strict=True)]
    if is_grouped(order, *itertools.chain(*terms)):
        return reduce(Tensor.add_, (order.collect(F.grouped_mm(*term, offs=order.ends)) for term in terms))
    total = inputs[0].new_zeros(len(order.rows), stacks[0].shape[2], dtype=torch.float32)
    for expert, own, tokens in order.by_expert():
        product = inputs[0][own] @ stacks[0][expert]
        for x, stack in terms[1:]:
            product.addmm_(x[own], stack[expert])
        total.index_add_(0, tokens, product.float())
    return total.to(inputs[0].dtype)


def _weight_gradients(x: Tensor, others: list[Tensor], order: Order, *, x_is_input: bool) -> list[Tensor]:
    """Multiply gradients by inputs, for each expert. `x` has the tokens, and `others` sorted rows."""
    others, ends = [each.contiguous() for each in others], order.ends

    def factors(copies: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        return (other.T, copies) if x_is_input else (copies.T, other)

    if is_grouped(order, x, *others):
        copies = order.spread(x)
        stacks = [F.grouped_mm(*factors(copies, other), offs=ends) for other in others]
        for stack in stacks if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] > 9 else ():
            # Blackwell's kernel leaves an empty group's result unwritten: pytorch/pytorch#172439.
            stack.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    else:
        pairs = (factors(x, other) for other in others)
        stacks = [x.new_empty(len(ends), len(first), second.shape[1]) for first, second in pairs]
        for expert, own, tokens in order.by_expert():
            copies = x.index_select(0, tokens)
            for other, stack in zip(others, stacks, strict=True):
                torch.mm(*factors(copies, other[own]), out=stack[expert])
    return [stack.flatten(0, 1) for stack in stacks]


def is_grouped(order: Order, *operands: Tensor) -> bool:
    """Whether torch's grouped kernel can take these matrices and stacks."""
    if not operands[0].is_cuda or not len(order.pairs) or len(order.ends) > _MAX_GROUPS:
        return False
    sizes = [size * each.itemsize for each in operands for size in each.shape[1:]]
    return not any(size % _ALIGNED_BYTES for size in (*sizes, *(each.data_ptr() for each in operands)))


# Each backward pass is one operator. Given two, the compiler puts off the weights' gradients, and holds their
# much larger inputs meanwhile.
@torch.library.custom_op("pretrain::spread_linear", mutates_args=())
def _spread_linear(x: Tensor, weights: list[Tensor], indices: list[Tensor], is_sorted: bool) -> list[Tensor]:
    order = Order._make([*indices, is_sorted])
    return _spread_matmul(x, [order.stack(each).mT for each in weights], order)


@torch.library.custom_op("pretrain::spread_linear_backward", mutates_args=())
def _spread_linear_backward(
    gradients: list[Tensor], x: Tensor, weights: list[Tensor], indices: list[Tensor], is_sorted: bool
) -> list[Tensor]:
    order = Order._make([*indices, is_sorted])
    of_x = _matmul_collect(gradients, [order.stack(each) for each in weights], order)
    return [of_x, *_weight_gradients(x, gradients, order, x_is_input=True)]


@torch.library.custom_op("pretrain::linear_collect", mutates_args=())
def _linear_collect(x: Tensor, weights: list[Tensor], indices: list[Tensor], is_sorted: bool) -> Tensor:
    order = Order._make([*indices, is_sorted])
    return _matmul_collect([x], [order.stack(weights[0]).mT], order)


@torch.library.custom_op("pretrain::linear_collect_backward", mutates_args=())
def _linear_collect_backward(
    gradient: Tensor, x: Tensor, weights: list[Tensor], indices: list[Tensor], is_sorted: bool
) -> list[Tensor]:
    order = Order._make([*indices, is_sorted])
    if is_grouped(order, gradient):  # One copy then serves both products.
        gradient, order = order.spread(gradient), Order.of_sorted(len(x), order.ends)
    of_x = _spread_matmul(gradient, [order.stack(weights[0])], order)
    return [*of_x, *_weight_gradients(gradient, [x], order, x_is_input=False)]


@_spread_linear.register_fake
def _(x: Tensor, weights: list[Tensor], indices: list[Tensor], is_sorted: bool) -> list[Tensor]:
    pairs, _, ends = indices
    return [x.new_empty(pairs.shape[0], len(each) // len(ends)) for each in weights]


@_linear_collect.register_fake
def _(x: Tensor, weights: list[Tensor], indices: list[Tensor], is_sorted: bool) -> Tensor:
    _, rows, ends = indices
    return x.new_empty(rows.shape[0], len(weights[0]) // len(ends))


def _empty_gradients(_: object, x: Tensor, weights: list[Tensor], *__: object) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (x, *weights)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weights, indices, ctx.is_sorted = inputs
    ctx.save_for_backward(x, *weights, *indices)


def _backward(operator: Any, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    x, *weights, pairs, rows, ends = ctx.saved_tensors
    of_x, *of_weights = operator(gradient, x, weights, [pairs, rows, ends], ctx.is_sorted)
    return of_x, of_weights, [None] * 3, None


_spread_linear_backward.register_fake(_empty_gradients)
_linear_collect_backward.register_fake(_empty_gradients)
_spread_linear.register_autograd(partial(_backward, _spread_linear_backward), setup_context=_save)
_linear_collect.register_autograd(partial(_backward, _linear_collect_backward), setup_context=_save)
