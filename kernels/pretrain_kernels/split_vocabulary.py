"""The fused loss and the scores for a head whose rows are split over ranks. No rank sees another's logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain_kernels.chunks import chunk_tokens
from pretrain_kernels.cross_entropy import IGNORE, columns_and_scales
from pretrain_kernels.head import Rule, Way, head_loss
from pretrain_kernels.scores import scoring_chunk


@dataclass(frozen=True)
class SplitVocabulary:
    """Every rank of the group has the same hidden states and targets, and gets the same results."""

    ids: range
    """Those of this rank's rows."""
    group: dist.ProcessGroup

    def cross_entropy(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, scale: Tensor | float, *, way: Way = "eager"
    ) -> Tensor:
        """As `linear_cross_entropy`. The gradient of `hidden` is this rank's part of a sum over the group."""
        hidden = hidden.flatten(0, -2)
        ids, row_scales = columns_and_scales(targets, scale)
        is_own, columns = self._columns(ids)
        logsumexp, softmax_ = (
            _compiled() if way == "compiled" and not hidden.is_cpu else (_logsumexp, _softmax_)
        )

        def apply(rows: slice, logits: Tensor) -> Tensor:
            picked = logits.gather(1, columns[rows]).float() * is_own[rows]
            totals, picks = self._gathered(logsumexp(logits), picked)
            total = totals.logsumexp(0)
            losses = total - picks.sum(0)
            softmax_(logits, total, row_scales[rows])
            at_target = (torch.expm1(-losses) * row_scales[rows]).to(logits.dtype)
            logits.scatter_(1, columns[rows], at_target.where(is_own[rows], logits.gather(1, columns[rows])))
            return (losses * row_scales[rows]).sum()

        return head_loss(hidden, weight, Rule(apply, chunk_tokens(len(hidden), hidden.device.type)))

    @torch.no_grad()
    def scores(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """As `linear_scores`."""
        hidden, targets = hidden.flatten(0, -2), targets.reshape(-1, 1)
        chunk, sums = scoring_chunk(hidden), []
        for rows, wanted in zip(hidden.split(chunk), targets.split(chunk), strict=True):
            logits, (is_own, columns) = (rows @ weight.T).float(), self._columns(wanted)
            top, best = logits.max(1, keepdim=True)
            picked, hit = logits.gather(1, columns) * is_own, (is_own & (best == columns)).float()
            totals, picks, tops, hits = self._gathered(_logsumexp(logits), picked, top, hit)
            losses = (totals.logsumexp(0) - picks.sum(0)).masked_fill(wanted == IGNORE, 0)
            sums.append(torch.stack([losses.sum(), hits.gather(0, tops.argmax(0, keepdim=True)).sum()]))
        return torch.stack(sums).sum(0, dtype=torch.float64)

    def _columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        is_own = (ids >= self.ids.start) & (ids < self.ids.stop)
        return is_own, (ids - self.ids.start) * is_own

    def _gathered(self, *own: Tensor) -> tuple[Tensor, ...]:
        """Each [rows, 1] becomes [ranks, rows, 1], all in one message."""
        message = torch.stack(own)
        everyones = [torch.empty_like(message) for _ in range(self.group.size())]
        dist.all_gather(everyones, message, group=self.group)
        return torch.stack(everyones).unbind(1)


def _logsumexp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1, keepdim=True)


def _softmax_(logits: Tensor, total: Tensor, row_scale: Tensor) -> None:
    work = logits.float().sub_(total).exp_().mul_(row_scale)
    if logits.dtype != torch.float32:
        logits.copy_(work)


@cache
def _compiled() -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor, Tensor], None]]:
    return (
        torch.compile(_logsumexp, fullgraph=True, dynamic=False),
        torch.compile(_softmax_, fullgraph=True, dynamic=False),
    )
