"""Build the torch optimizer that both engines run, so that their updates agree."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.core.errors import InputError
from launcher.recipe import sections

OptimizerFor = Callable[..., Optimizer]
"""`build_optimizer`, with the settings filled in."""


OptimizerFactory = Callable[..., Optimizer]
"""Called as a torch optimizer's class is: with parameter groups, and `lr=`."""

_LR = 0.1


@dataclass
class OwnOptimizer:
    """What we have found out about it."""

    kinds: tuple[str, ...]
    """Its tensors for each parameter."""
    step: Tensor | int | None
    """An example of how it counts updates."""
    nesting: int = 1
    """How often a step runs its hooks. A subclass's `super().step()` can run them again."""
    _hooks_left: int = 0
    _held: list[Any] = field(default_factory=list)

    @classmethod
    def examine(cls, factory: OptimizerFactory) -> "OwnOptimizer":
        """Refuses it unless sharding and resuming leave its updates as they are."""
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
            is_same = torch.allclose(found._in_pieces(factory, start, gradients), whole, atol=1e-5)
        except (ValueError, RuntimeError, KeyError):  # It takes only matrices, or misses some state.
            is_same = False
        if not is_same:
            raise InputError(
                f"{name} gives other weights when a tensor is cut into flat pieces and its state starts at "
                "zero, as happens in a sharded run. Use an optimizer that treats each element alone."
            )
        return found

    def counting(self, steps: int, device: torch.device | None = None) -> Tensor | int:
        return torch.full_like(self.step, steps, device=device) if isinstance(self.step, Tensor) else steps

    def condition(self, optimizer: Optimizer, divisor: Tensor, skip: Tensor) -> None:
        """What a fused optimizer does by itself. This waits for the device."""
        if self._hooks_left:
            return
        groups, self._hooks_left = optimizer.param_groups, self.nesting
        if skip.item():
            self._held = [group["params"] for group in groups]
        for group in groups:
            if self._held:
                group["params"] = []
            for master in group["params"]:
                if master.grad is not None:
                    master.grad.div_(divisor)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._hooks_left = max(self._hooks_left - 1, 0)
        if self._hooks_left:
            return
        for group, masters in zip(optimizer.param_groups, self._held, strict=False):
            group["params"] = masters
        self._held = []

    def _in_pieces(self, factory: OptimizerFactory, start: Tensor, gradients: list[Tensor]) -> Tensor:
        """With a new optimizer for each step, as if the run had been resumed."""
        pieces = [piece.clone() for piece in start.flatten().split(7)]
        states = [{kind: torch.zeros_like(piece) for kind in self.kinds} for piece in pieces]
        for steps, gradient in enumerate(gradients):
            optimizer = _build(factory, pieces)
            for piece, state, part in zip(pieces, states, gradient.flatten().split(7), strict=True):
                piece.grad = part
                optimizer.state[piece] = state | ({} if self.step is None else {"step": self.counting(steps)})
            optimizer.step()
            states = [{kind: optimizer.state[piece][kind] for kind in self.kinds} for piece in pieces]
        return torch.cat(pieces).view(start.shape)


def _build(factory: OptimizerFactory, tensors: list[Tensor]) -> Optimizer:
    """With two groups, as in a run."""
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


def parameter_groups(
    parameters: Iterable[Tensor], weight_decay: float, unused: Container[Tensor]
) -> list[dict[str, object]]:
    """Matrices decay; norms, biases and unused weights do not."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in parameters:
        # ZeRO-3 leaves every parameter flat, and keeps its real shape aside.
        shape = getattr(parameter, "ds_shape", parameter.shape)
        (matrices if len(shape) >= 2 and parameter not in unused else others).append(parameter)
    return [{"params": matrices, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0.0}]


def build_optimizer(
    parameters: Iterable[Tensor],
    settings: sections.Optimizer,
    own: OptimizerFactory | None = None,
    unused: Container[Tensor] = frozenset(),
) -> Optimizer:
    groups = parameter_groups(parameters, settings.weight_decay, unused)
    if own:
        optimizer, found = own(groups, lr=settings.lr), OwnOptimizer.examine(own)
        optimizer.own = found  # type: ignore[attr-defined]
        optimizer.register_step_post_hook(found.after_step)
        return optimizer
    if settings.name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum, fused=True)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True)


def state_of(optimizer: Optimizer, master: Tensor) -> dict[str, Tensor]:
    """The optimizer's tensors for `master`, by kind. torch would create them only at the first step."""
    if own := _own(optimizer):
        kinds = list(own.kinds)
    elif isinstance(optimizer, torch.optim.SGD):
        kinds = ["momentum_buffer"] if optimizer.defaults["momentum"] else []
    else:
        kinds = ["exp_avg", "exp_avg_sq"]
    state = optimizer.state[master]
    for kind in kinds:
        if kind not in state:
            state[kind] = torch.zeros_like(master)
    return {kind: state[kind] for kind in kinds}


def set_steps(optimizer: Optimizer, steps: int) -> None:
    """Set the count behind Adam's bias correction."""
    own = _own(optimizer)
    on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for master, state in optimizer.state.items():
        if own and own.step is not None:
            state["step"] = own.counting(steps, master.device if on_device else None)
        elif not own and "exp_avg" in state:
            state["step"] = torch.tensor(steps, dtype=torch.float32, device=state["exp_avg"].device)


def _own(optimizer: Optimizer) -> OwnOptimizer | None:
    return getattr(optimizer, "own", None)


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def squared_norm(gradients: Iterable[Tensor]) -> Tensor:
    # A CPU sums a long tensor's squares one after another in fp32, which is off by 1e-3 for an
    # embedding. Row by row it is exact enough.
    parts = [torch.linalg.vector_norm(g, dim=-1) if g.is_cpu else g for g in gradients]
    return nn.utils.get_total_norm(parts).square()


def condition_step(
    optimizer: Optimizer, norm: Tensor, clip: float | None, loss_scale: float, spike: float
) -> None:
    """Have the next step unscale and clip the gradient, or do nothing unless `norm` is below `spike`.

    Fused optimizers read these two attributes, as they do under torch's GradScaler. That needs no
    host sync and no extra pass over the gradient. `norm` is unscaled, and on the masters' device.
    """
    shrink = ((norm + 1e-6) / clip).clamp(min=1.0) if clip else torch.ones_like(norm)
    if own := _own(optimizer):
        own.condition(optimizer, (shrink * loss_scale).float(), ~(norm < spike))
        return
    optimizer.grad_scale = (shrink * loss_scale).float()  # type: ignore[attr-defined]
    optimizer.found_inf = (~(norm < spike)).float()  # type: ignore[attr-defined]
