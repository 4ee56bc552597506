"""One update on one global batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.engines.base import Engine
from launcher.model.attention import preferring
from launcher.train.objective import Objective
from launcher.train.world import World
from pretrain_kernels.cross_entropy import IGNORE


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    skipped: bool
    extra: dict[str, float]
    """The objective's own metrics."""
    votes: tuple[bool, ...]
    """Whether any rank cast each of the votes."""


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    objective: Objective
    world: World
    micro_batch: int
    clip: float | None
    attention: str | None = None

    def train(
        self,
        inputs: Tensor,
        targets: Tensor,
        lr: float,
        loss_scale: float = 1.0,
        votes: Sequence[bool] = (),
        spike: float = math.inf,
    ) -> StepResult:
        """`inputs` and `targets` are this rank's part of the batch. Votes ride along with the loss."""
        on_host, inputs, targets = inputs, self.world.put(inputs), self.world.put(targets)
        split = self.engine.network.split
        targets = split.own_positions(targets)
        count = (targets != IGNORE).sum()
        dist.all_reduce(count)
        # Each token weighs the same wherever it is. Engines average over ranks, so undo that.
        # A tensor group's ranks each count its tokens, and are not averaged over: the two cancel out.
        factor = loss_scale * self.world.size
        scale = factor / count.clamp(min=1)

        names = self.objective.extra_names
        totals = self.world.put(torch.tensor([0] * (1 + len(names)) + [*votes], dtype=torch.float64))
        extra = totals[1 : 1 + len(names)]
        with preferring(self.attention):
            for start in range(0, len(inputs), self.micro_batch):
                rows = slice(start, start + self.micro_batch)
                host_tokens, last = on_host[rows].numpy(), rows.stop >= len(inputs)
                readout = self.objective.readout(inputs[rows], targets[rows], extra, scale, host_tokens)
                weight_of_mean = scale * (targets[rows] != IGNORE).sum()
                totals[0] += self.engine.accumulate(
                    inputs[rows], readout, weight_of_mean, host_tokens, last=last
                )
                self.world.report_progress()
        norm = self.engine.update(lr, self.clip, loss_scale, spike)

        dist.all_reduce(totals)
        extra /= count.clamp(min=1)
        # Our only wait for the device. docs/performance.md lists those of DeepSpeed.
        loss, *others, grad_norm = torch.cat([totals, norm.double()[None]]).tolist()
        cast = tuple(ayes > 0 for ayes in others[len(names) :])
        means = dict(zip(names, others, strict=False))
        if "cross_entropy" in means:  # The loss is then a blend, whose exponential would mean nothing.
            means["perplexity"] = math.exp(min(means["cross_entropy"], 700))
        return StepResult(loss / factor, grad_norm, not grad_norm < spike, means, cast)


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout's randomness follows from the position, so a checkpoint needs no generator state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1, np.uint64)[0]))
