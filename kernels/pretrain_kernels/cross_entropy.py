"""A linear layer and its cross-entropy in one operation that never holds the whole logits."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from pretrain_kernels.chunks import chunk_tokens
from pretrain_kernels.head import Rule, Way, head_loss
from pretrain_kernels.tiles import TiledCrossEntropy

IGNORE = -100
"""A target that counts for nothing."""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: Tensor | float = 1.0,
    *,
    chunk: int | None = None,
    way: Way = "eager",
) -> Tensor:
    """`scale * cross_entropy(hidden @ weight.T, targets, reduction="sum")`, in fp32.

    Pass the whole factor of the loss as `scale`, the fp16 loss scale included: a factor applied to the
    result comes too late to keep small gradients from underflowing.
    """
    hidden = hidden.flatten(0, -2)
    columns, row_scales = columns_and_scales(targets, scale)
    chunk = chunk or chunk_tokens(len(hidden), hidden.device.type)
    if hidden.is_cpu and hidden.dtype == torch.float32 and way != "triton":
        return head_loss(hidden, weight, TiledCrossEntropy(columns, row_scales, chunk))
    gradient_ = gradient_by("eager" if way == "compiled" and hidden.is_cpu else way)

    def apply(rows: slice, logits: Tensor) -> Tensor:
        return (gradient_(logits, columns[rows], row_scales[rows]) * row_scales[rows]).sum()

    return head_loss(hidden, weight, Rule(apply, chunk))


def columns_and_scales(targets: Tensor, scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """Each row's target and its weight in the loss, both [rows, 1]. An ignored row gets 0 and 0."""
    targets = targets.reshape(-1, 1)
    scale = torch.as_tensor(scale, dtype=torch.float32, device=targets.device)
    return targets.masked_fill(targets == IGNORE, 0), (targets != IGNORE) * scale


def cross_entropy_gradient_(logits: Tensor, columns: Tensor, row_scales: Tensor) -> Tensor:
    """Overwrite `logits` with the gradient of `row_scales` times their losses, and return the losses."""
    return _gradient_(logits, columns, row_scales, _scaled_softmax_)


def _gradient_(
    logits: Tensor, columns: Tensor, row_scales: Tensor, softmax_: Callable[..., Tensor]
) -> Tensor:
    picked = logits.gather(1, columns).float()
    losses = softmax_(logits, row_scales) - picked
    # p - 1 is formed in fp32: in 16 bits it would cancel to nothing for a confident prediction.
    logits.scatter_(1, columns, (torch.expm1(-losses) * row_scales).to(logits.dtype))
    return losses


def _scaled_softmax_(logits: Tensor, row_scale: Tensor) -> Tensor:
    """Overwrite `logits` with `row_scale * softmax(logits)`, and return each row's logsumexp."""
    work = logits.float()
    top = work.amax(dim=1, keepdim=True)
    total = work.sub_(top).exp_().sum(dim=1, keepdim=True)
    work.mul_(row_scale / total)
    if logits.dtype != torch.float32:
        logits.copy_(work)
    return total.log() + top


@cache
def gradient_by(way: Way) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if way == "triton":
        from pretrain_kernels.triton import losses

        return losses.cross_entropy_gradient_
    if way == "compiled":
        return partial(_gradient_, softmax_=torch.compile(_scaled_softmax_, fullgraph=True, dynamic=False))
    return cross_entropy_gradient_
