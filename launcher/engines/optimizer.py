"""The torch optimizer inside either engine. Sharing it is what makes their updates agree."""

from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor, nn

from launcher.engines.own_optimizer import OptimizerFactory, OwnOptimizer
from launcher.recipe import schema

Optimizer = torch.optim.Optimizer
OptimizerFor = Callable[..., Optimizer]
"""`build_optimizer`, with the settings filled in."""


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
    settings: schema.Optimizer,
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
