"""Make a user's optimizer behave as the built-in ones do, or refuse it if sharding would change it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.core.errors import InputError

OptimizerFactory = Callable[..., Optimizer]
"""Called as a torch optimizer's class is: with parameter groups, and `lr=`."""


_LR = 0.1


@dataclass
class CustomOptimizer:
    """The properties of a user's optimizer, found by trial steps."""

    kinds: tuple[str, ...]
    """The names of its state tensors for each parameter."""
    step: Tensor | int | None
    """An example of its step counter, or None if it has none."""
    nesting: int = 1
    """How often a step runs its hooks. A subclass's `super().step()` can run them again."""
    _hooks_left: int = 0
    _skipped_params: list[Any] = field(default_factory=list)

    @classmethod
    def examine(cls, factory: OptimizerFactory) -> "CustomOptimizer":
        """Run trial steps. Refuse the optimizer if sharding or resuming would change its updates."""
        random = torch.Generator().manual_seed(0)
        start, *gradients = torch.randn(4, 4, 6, generator=random, dtype=torch.float32)
        whole = start.clone()
        optimizer = _build(factory, [whole])
        hooked: list[None] = []
        optimizer.register_step_post_hook(lambda *_: hooked.append(None))
        for whole.grad in gradients:
            optimizer.step()
        state = optimizer.state[whole]
        kinds = tuple(key for key, value in state.items() if getattr(value, "shape", None) == whole.shape)
        found = cls(kinds, state.get("step"), len(hooked) // len(gradients))
        name = type(optimizer).__name__
        if others := [
            key for key, value in state.items() if key not in (*kinds, "step") and value is not None
        ]:
            raise InputError(
                f"{name} keeps {', '.join(others)}, which a sharded checkpoint cannot hold. An optimizer's "
                "state must be `step`, and tensors of each parameter's shape."
            )
        try:
            is_same = torch.allclose(found._run_sharded(factory, start, gradients), whole, atol=1e-5)
        except (ValueError, RuntimeError, KeyError):  # It takes only matrices, or misses some state.
            is_same = False
        if not is_same:
            raise InputError(
                f"{name} gives other weights when a tensor is cut into flat pieces and its state starts at "
                "zero, as happens in a sharded run. Use an optimizer that treats each element alone."
            )
        return found

    def step_count(self, steps: int, device: torch.device | None = None) -> Tensor | int:
        return torch.full_like(self.step, steps, device=device) if isinstance(self.step, Tensor) else steps

    def prepare_step(self, optimizer: Optimizer, divisor: Tensor, skip: Tensor) -> None:
        """Unscale, clip or skip, as a fused optimizer does by itself. This costs a host sync."""
        if self._hooks_left:
            return
        groups, self._hooks_left = optimizer.param_groups, self.nesting
        if skip.item():
            self._skipped_params = [group["params"] for group in groups]
        for group in groups:
            if self._skipped_params:
                group["params"] = []
            for master in group["params"]:
                if master.grad is not None:
                    master.grad.div_(divisor)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._hooks_left = max(self._hooks_left - 1, 0)
        if self._hooks_left:
            return
        for group, masters in zip(optimizer.param_groups, self._skipped_params, strict=False):
            group["params"] = masters
        self._skipped_params = []

    def _run_sharded(self, factory: OptimizerFactory, start: Tensor, gradients: list[Tensor]) -> Tensor:
        """Run the steps on flat shards, with a new optimizer for each step, as after a resume."""
        pieces = [piece.clone() for piece in start.flatten().split(7)]
        states = [{kind: torch.zeros_like(piece) for kind in self.kinds} for piece in pieces]
        for steps, gradient in enumerate(gradients):
            optimizer = _build(factory, pieces)
            for piece, state, part in zip(pieces, states, gradient.flatten().split(7), strict=True):
                piece.grad = part
                optimizer.state[piece] = state | (
                    {} if self.step is None else {"step": self.step_count(steps)}
                )
            optimizer.step()
            states = [{kind: optimizer.state[piece][kind] for kind in self.kinds} for piece in pieces]
        return torch.cat(pieces).view(start.shape)


def _build(factory: OptimizerFactory, tensors: list[Tensor]) -> Optimizer:
    """Call the factory with two parameter groups, as a run does, and check the result."""
    groups = [{"params": tensors, "weight_decay": 0.1}, {"params": [torch.zeros(2, 2)], "weight_decay": 0.0}]
    optimizer = factory(groups, lr=_LR)
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"optimizer gave a {type(optimizer).__name__}, but must give a torch.optim.Optimizer."
        )
    if any(not math.isclose(group["lr"], _LR, rel_tol=1e-6) for group in optimizer.param_groups):
        raise InputError(
            f"{type(optimizer).__name__} has a learning rate of its own, which the schedule would overwrite "
            "in every group. Pass on the lr that it is given, and set optimizer.lr in the recipe."
        )
    return optimizer
