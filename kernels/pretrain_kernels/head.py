"""A linear head and a loss on its logits in one operation, which holds one chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Way = Literal["eager", "compiled", "triton"]
"""What turns a chunk of logits into its gradient. A CPU runs `compiled` eagerly, which is faster there."""
Gradients = tuple[Tensor, Tensor]
Sweep = Callable[[Tensor, Tensor, Gradients | None], Tensor]
"""Given `hidden` and `weight`, returns the loss. Given a place for their gradients, also overwrites that."""


def head_loss(hidden: Tensor, weight: Tensor, sweep: Sweep) -> Tensor:
    """A loss on `hidden @ weight.T`, where `hidden` is [rows, width].

    Both gradients are computed chunk by chunk in the forward pass, so no logits are kept or recomputed.
    """
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        loss: Tensor = _HeadLoss.apply(hidden, weight, sweep)
        return loss
    return sweep(hidden, weight, None)


@dataclass(frozen=True)
class Rule:
    """The sweep for any loss that is a sum over rows."""

    apply: Callable[[slice, Tensor], Tensor]
    """Given some rows and their logits, returns their loss in fp32, and leaves its gradient in the logits."""
    chunk: int
    """Rows at a time."""

    def __call__(self, hidden: Tensor, weight: Tensor, gradients: Gradients | None) -> Tensor:
        buffer, losses = hidden.new_empty(min(self.chunk, len(hidden)), len(weight)), []
        for start in range(0, len(hidden), self.chunk):
            rows = slice(start, start + self.chunk)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            losses.append(self.apply(rows, logits))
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
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, sweep: Sweep) -> Tensor:
        grad_hidden = hidden.new_empty(hidden.shape)
        grad_weight = weight.new_empty(weight.shape, dtype=torch.float32)
        loss = sweep(hidden.detach(), weight.detach(), (grad_hidden, grad_weight))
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
