"""Judging a linear head's predictions, a few rows at a time."""

import torch
from torch import Tensor

from pretrain_kernels.chunks import chunk_tokens
from pretrain_kernels.cross_entropy import IGNORE
from pretrain_kernels.head import PaddedHead


@torch.no_grad()
def linear_scores(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The sum of the targets' cross-entropies, and how many of them are the likeliest token."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    chunk, head = scoring_chunk(hidden), PaddedHead(weight)
    parts = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.stack([logit_scores(head.logits(rows), wanted) for rows, wanted in parts]).sum(0)


def scoring_chunk(hidden: Tensor) -> int:
    """On a GPU a quarter of a training chunk, so that its fp32 copies never raise a run's peak."""
    return -(-chunk_tokens(len(hidden), hidden.device.type) // (4 if hidden.is_cuda else 1))


def logit_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """`linear_scores` for logits that exist already."""
    logits, targets = logits.flatten(0, -2).float(), targets.flatten()
    loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    return torch.stack([loss.double(), (logits.argmax(1) == targets).sum().double()])
