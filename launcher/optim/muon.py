"""Muon for the blocks' projections and AdamW for the rest, on any shards of the master weights.

The rule is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from launcher.optim.exchange import Exchange, Sharding
from launcher.optim.rounds import ITERATIONS, Round, plan_rounds
from launcher.recipe.sections import Optimizer

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's quintic, from https://kellerjordan.github.io/posts/muon/."""
_ADAMW_RMS = 0.2
"""The usual size of AdamW's updates, from arXiv 2502.16982. Matching it lets both share a rate."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of a matrix, or of each in a stack, near 1 by Newton-Schulz iteration."""
    (a, b, c), is_tall = _COEFFICIENTS, matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    # A CPU sums a whole matrix's squares too inexactly.
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32).norm(dim=1, keepdim=True)
    x = x / norms.clamp(min=1e-7).to(x.dtype)
    for _ in range(ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, gram) if is_tall else (gram, x)), beta=a)
    return x.view(matrices.shape)


class Muon(torch.optim.Optimizer):
    """Groups with `is_muon` get Muon. Every rank must step on the same groups, as both engines do.

    Like torch's fused optimizers, it divides the gradients by `grad_scale`, and changes nothing if
    `found_inf` is 1, without a host sync.
    """

    grad_scale: Tensor
    found_inf: Tensor
    shardings: Mapping[Tensor, Sequence[Sharding]]
    """For each master tensor, the matrices of which it holds a part on any rank."""

    def __init__(self, groups: list[dict[str, Any]], settings: Optimizer) -> None:
        super().__init__(groups, {"lr": settings.lr, "fused": True})
        self._settings = settings
        self._rounds: dict[tuple[int, ...], list[Round]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not hasattr(self, "shardings"):
            return  # While it is being set up, DeepSpeed's stage 0 steps once on zeros.
        # DeepSpeed steps on one group, or on a part of one, at a time.
        for group in self.param_groups:
            if not group["is_muon"]:
                self._step_adamw(group)
        by_exchange: dict[Exchange, dict[Tensor, dict[str, Any]]] = {}
        for group in self.param_groups:
            for master in group["params"] if group["is_muon"] else ():
                by_exchange.setdefault(self.shardings[master][0].exchange, {})[master] = group
        for exchange, masters in by_exchange.items():
            self._step_muon(exchange, masters)

    def _step_adamw(self, group: dict[str, Any]) -> None:
        masters = [each for each in group["params"] if each.grad is not None]
        first, second, steps = (
            [self.state[each][kind] for each in masters] for kind in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            masters,
            [each.grad for each in masters],
            first,
            second,
            [],
            steps,
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=self._settings.eps,
            maximize=False,
        )

    def _step_muon(self, exchange: Exchange, masters: Mapping[Tensor, dict[str, Any]]) -> None:
        place = dist.get_rank() % len(self.shardings[next(iter(masters))][0].counts)
        taken, shardings, directions, weights, rates = 1 - self.found_inf, [], [], [], []
        for master, group in masters.items():
            direction = self._direction(master, taken).view(-1)
            if shrinkage := group["lr"] * group["weight_decay"]:
                master.mul_(1 - shrinkage * taken)
            for sharding in self.shardings[master]:
                own = slice(sharding.at, sharding.at + sharding.counts[place])
                shardings.append(sharding)
                directions.append(direction[own])
                weights.append(master.view(-1)[own])
                rates.append(group["lr"] * _ADAMW_RMS * math.sqrt(max(sharding.shape[-2:])))

        def descend(index: int, update: Tensor) -> None:
            weights[index].addcmul_(update, taken, value=-rates[index])

        if (key := tuple(map(id, masters))) not in self._rounds:
            ranks = dist.get_world_size(exchange.group)
            self._rounds[key] = plan_rounds([each.shape for each in shardings], ranks)
        for owned in self._rounds[key]:
            exchange.apply(orthogonalise, owned, shardings, directions, then=descend)

    def _direction(self, master: Tensor, taken: Tensor) -> Tensor:
        """Update the momentum, and overwrite the gradient with Nesterov's blend of the two."""
        momentum, buffer = self._settings.used_momentum, self.state[master]["momentum_buffer"]
        gradient = torch.zeros_like(master) if master.grad is None else master.grad
        # A skipped step's gradient may hold NaN, which no factor would remove.
        gradient.div_(self.grad_scale).masked_fill_(taken == 0, 0)
        return gradient.lerp_(buffer.lerp_(gradient, (1 - momentum) * taken), momentum)
