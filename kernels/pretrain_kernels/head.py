"""A linear head and a loss on its logits in one operation, which holds one chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Way = Literal["eager", "compiled", "triton"]
"""What turns a chunk of logits into its gradient. A CPU runs `compiled` eagerly, which is faster there."""


@dataclass(frozen=True)
class Rule:
    apply: Callable[[slice, Tensor], Tensor]
    """Given some rows and their logits, returns their loss in fp32, and leaves its gradient in the logits."""
    chunk: int
    """Rows at a time."""
    by_columns: bool = False
    """How a chunk of logits lies in memory."""


def head_loss(hidden: Tensor, weight: Tensor, rule: Rule) -> Tensor:
    """The sum of the rule's losses over `hidden @ weight.T`, where `hidden` is [rows, width].

    Both gradients are computed chunk by chunk in the forward pass, so no logits are kept or recomputed.
    """
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        loss: Tensor = _HeadLoss.apply(hidden, weight, rule)
        return loss
    return _by_chunks(hidden, weight, rule, gradients=None)


def _by_chunks(hidden: Tensor, weight: Tensor, rule: Rule, gradients: tuple[Tensor, Tensor] | None) -> Tensor:
    """Return the loss. Given `gradients`, also overwrite them with those of `hidden` and `weight`."""
    size = (min(rule.chunk, len(hidden)), len(weight))
    buffer = hidden.new_empty(size[::-1]).T if rule.by_columns else hidden.new_empty(size)
    losses = []
    for start in range(0, len(hidden), rule.chunk):
        rows = slice(start, start + rule.chunk)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
        losses.append(rule.apply(rows, logits))
        if gradients is None:
            continue
        grad_hidden, grad_weight = gradients
        torch.mm(logits, weight, out=grad_hidden[rows])
        if weight.dtype == grad_weight.dtype:
            grad_weight.addmm_(logits.T, hidden[rows], beta=1 if start else 0)
        elif start:
            grad_weight.add_(logits.T @ hidden[rows])
        else:
            grad_weight.copy_(logits.T @ hidden[rows])
    return torch.stack(losses).sum()


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rule: Rule) -> Tensor:
        grad_hidden = hidden.new_empty(hidden.shape)
        grad_weight = weight.new_empty(weight.shape, dtype=torch.float32)
        loss = _by_chunks(hidden.detach(), weight.detach(), rule, (grad_hidden, grad_weight))
        ctx.gradients = grad_hidden, grad_weight.to(weight.dtype)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("A fused loss hands its gradients over, so backward runs only once.")
        # With no other reference left, autograd adopts these tensors instead of copying them.
        (grad_hidden, grad_weight), ctx.gradients = ctx.gradients, None
        return grad_hidden.mul_(grad_loss), grad_weight.mul_(grad_loss), None
