"""A mixture of experts that drops no token. Its results do not depend on how a batch is divided."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.recipe.experts import MoeShape
from pretrain_kernels.experts import Order, linear_collect, spread_linear


class MixtureOfExperts(nn.Module):
    def __init__(self, hidden: int, moe: MoeShape, shared: nn.Module | None) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = Router(hidden, moe), Experts(hidden, moe), shared
        self.run_experts: Callable[..., Tensor] = run_here

    def forward(self, x: Tensor, loss_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output, and a tally: each expert's number of tokens, then the balance loss.

        The backward pass adds the gradient of `loss_scale` times that loss.
        """
        shared = self.shared_experts(x) if self.shared_experts else None
        chosen, weights, counts, loss = self.gate(x)
        if loss_scale is not None:
            weights = _AddLoss.apply(weights, loss, loss_scale)
        out = self.run_experts(self.experts, x.flatten(0, 1), weights.to(x.dtype), Order.of(chosen, counts))
        out = out.view_as(x)
        return out if shared is None else out + shared, torch.cat([counts.double(), loss.detach()[None]])


class Router(nn.Module):
    def __init__(self, hidden: int, moe: MoeShape) -> None:
        super().__init__()
        self.moe = moe
        self.weight = nn.Parameter(torch.empty(moe.experts, hidden))
        # Engines carry buffers over from the meta device, so it must be real.
        bias = torch.zeros(moe.experts, device="cpu") if moe.router == "sigmoid" else None
        self.e_score_correction_bias: Tensor | None
        self.register_buffer("e_score_correction_bias", bias)
        self.over_sequences: Callable[[Tensor], Tensor] = lambda counts: counts
        """Turns each row's counts into those of its whole sequence, where several ranks share one."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each token's experts and their weights, each expert's count, and the rows' balance loss."""
        moe, bias = self.moe, self.e_score_correction_bias
        logits = F.linear(x.flatten(0, 1).float(), self.weight.float())
        scores = logits.softmax(1) if bias is None else logits.sigmoid()
        chosen = self.choose(scores.detach())
        weights = scores.gather(1, chosen)

        by_row = chosen.view(len(x), -1)
        counts = by_row.new_zeros(len(x), moe.experts).scatter_add(1, by_row, torch.ones_like(by_row))
        probabilities = (scores if bias is None else _normalised(scores)).view(*x.shape[:2], -1)
        loss = self._balance_loss(probabilities.sum(1), self.over_sequences(counts))
        return chosen, _normalised(weights) if moe.renormalize else weights, counts.sum(0), loss

    def choose(self, scores: Tensor) -> Tensor:
        """The bias steers the choice, and leaves the weights alone."""
        bias = self.e_score_correction_bias
        return (scores if bias is None else scores + bias).topk(self.moe.active).indices

    def _balance_loss(self, summed_probabilities: Tensor, counts: Tensor) -> Tensor:
        """Sum DeepSeek-V3's loss (arXiv 2412.19437) over the sequences. An even load gives 1 for each.

        It multiplies each expert's share of a sequence's choices by its mean probability there.
        """
        choices = counts.sum(1, keepdim=True)
        mean_probabilities = summed_probabilities * self.moe.active / choices
        return self.moe.experts * (counts / choices * mean_probabilities).sum()


class Experts(nn.Module):
    """SwiGLU layers. Each weight has the experts' matrices one below another, so any engine can shard it."""

    def __init__(self, hidden: int, moe: MoeShape) -> None:
        super().__init__()
        self.gate_proj = Stack(moe.experts, hidden, moe.ffn)
        self.up_proj = Stack(moe.experts, hidden, moe.ffn)
        self.down_proj = Stack(moe.experts, moe.ffn, hidden)

    def forward(self, x: Tensor, weights: Tensor, order: Order) -> Tensor:
        """Return the sum of each token's experts' outputs, times their `weights`."""
        gate, up = spread_linear(x, [self.gate_proj.weight, self.up_proj.weight], order)
        # Weighted here, so that the backward pass needs no copy of the wider outputs.
        inner = F.silu(gate) * up * weights.view(-1, 1).index_select(0, order.pairs)
        return linear_collect(inner, self.down_proj.weight, order)


class Stack(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs))


def run_here(experts: Experts, x: Tensor, weights: Tensor, order: Order) -> Tensor:
    """Expert parallelism replaces this function."""
    out: Tensor = experts(x, weights, order)
    return out


class _AddLoss(torch.autograd.Function):
    """Passes `x` through. When its gradient arrives, `loss` gets the gradient `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.saved_tensors[0].clone(), None


def _normalised(scores: Tensor) -> Tensor:
    # Every sigmoid of a token can underflow.
    return scores / (scores.sum(1, keepdim=True) + 1e-20)
