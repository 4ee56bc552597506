"""Build the torch optimizer that both engines run, so that their updates agree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core.slices import WEIGHT
from launcher.optim.custom import CustomOptimizer, OptimizerFactory
from launcher.optim.exchange import Sharding
from launcher.optim.muon import Muon
from launcher.optim.spec import Group, OptimizerSpec
from launcher.recipe.sections import Optimizer
from launcher.recipe.shape import ParameterSpec


def torch_optimizer(groups: list[dict[str, Any]], settings: Optimizer) -> torch.optim.Optimizer:
    """Build a fused optimizer, which can unscale, clip and skip without a host sync."""
    match settings.name:
        case "adamw":
            return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
        case "muon":
            return Muon(groups, settings)
        case "adam":
            return torch.optim.Adam(groups, settings.lr, settings.betas, settings.eps, fused=True)
        case "sgd":
            return torch.optim.SGD(groups, settings.lr, settings.used_momentum, fused=True)


class ShardedOptimizer:
    """A torch optimizer over this rank's shards of the fp32 master weights."""

    def __init__(
        self,
        masters: Mapping[str, Tensor],
        spec: OptimizerSpec,
        parameters: Mapping[str, ParameterSpec],
        factory: OptimizerFactory | None = None,
    ) -> None:
        # Of all parameters, also those of a pipeline's other stages.
        self._spec, self._groups = spec, {name: spec.group(name, each) for name, each in parameters.items()}
        self.matrices = {name: parameters[name] for name in masters if self._groups[name].is_muon}
        """The parameters that are updated as wholes. The engine must `place` them."""
        members: dict[Group, list[Tensor]] = {}
        for name, master in masters.items():
            members.setdefault(self._groups[name], []).append(master)
        ordered = sorted(members)
        groups = [{"params": members[group], "weight_decay": group.weight_decay} for group in ordered]
        if factory:  # It gets no `lr_scale`, which may mean something else to a user's optimizer.
            self.inner = factory(groups, lr=spec.settings.lr)
        else:
            scaled = [
                own | {"lr_scale": group.lr_scale, "is_muon": group.is_muon}
                for own, group in zip(groups, ordered, strict=True)
            ]
            self.inner = torch_optimizer(scaled, spec.settings)
        self._custom = CustomOptimizer.examine(factory) if factory else None
        if self._custom:
            self.inner.register_step_post_hook(self._custom.after_step)

    @property
    def tensor_kinds(self) -> dict[str, tuple[str, ...]]:
        """For each parameter, the kinds that a checkpoint must hold."""
        return {name: (WEIGHT, *self._kinds_of(name)) for name in self._groups}

    def place(self, shardings: Mapping[Tensor, Sequence[Sharding]]) -> None:
        """Say where `matrices` lie: for each master tensor, those of which it holds a part on any rank."""
        if isinstance(self.inner, Muon):
            self.inner.shardings = {
                master: [piece for each in own for piece in each.pieces(dist.get_rank())]
                for master, own in shardings.items()
            }

    def state_of(self, master: Tensor, name: str) -> dict[str, Tensor]:
        """Return the state tensors of `master` by kind. `name` is any parameter of its group.

        Create them if need be, as torch does only at step 1.
        """
        state, kinds = self.inner.state[master], self._kinds_of(name)
        for kind in kinds:
            if kind not in state:
                state[kind] = torch.zeros_like(master)
        return {kind: state[kind] for kind in kinds}

    def _kinds_of(self, name: str) -> tuple[str, ...]:
        return self._custom.kinds if self._custom else self._spec.state_kinds(self._groups[name])

    def set_steps(self, steps: int) -> None:
        """Set the step count, which Adam's bias correction uses."""
        on_device = self.inner.defaults.get("fused") or self.inner.defaults.get("capturable")
        for master, state in self.inner.state.items():
            if self._custom and self._custom.step is not None:
                state["step"] = self._custom.step_count(steps, master.device if on_device else None)
            elif not self._custom and "exp_avg" in state:
                state["step"] = torch.tensor(steps, dtype=torch.float32, device=state["exp_avg"].device)

    def set_lr(self, lr: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = lr if self._custom else lr * group["lr_scale"]

    def prepare_step(self, norm: Tensor, clip: float | None, loss_scale: float, skip_above: float) -> None:
        """Make the next step unscale and clip the gradient. It is skipped unless `norm` < `skip_above`.

        Fused optimizers read these two attributes, as they do under torch's GradScaler. That needs no
        host sync and no extra pass over the gradient. `norm` is unscaled, and on the masters' device.
        """
        clip_divisor = ((norm + 1e-6) / clip).clamp(min=1.0) if clip else torch.ones_like(norm)
        divisor, skip = (clip_divisor * loss_scale).float(), ~(norm < skip_above)
        if self._custom:
            self._custom.prepare_step(self.inner, divisor, skip)
        else:
            self.inner.grad_scale, self.inner.found_inf = divisor, skip.float()  # type: ignore[attr-defined]


OptimizerFor = Callable[[Mapping[str, Tensor]], ShardedOptimizer]
"""Makes the optimizer for an engine's master weights, by parameter name."""


def squared_norm(gradients: Iterable[Tensor]) -> Tensor:
    # A CPU sums a long tensor's squares one after another in fp32, which is off by 1e-3 for an
    # embedding. Row by row it is exact enough.
    parts = [torch.linalg.vector_norm(g, dim=-1) if g.is_cpu else g for g in gradients]
    return nn.utils.get_total_norm(parts).square()
