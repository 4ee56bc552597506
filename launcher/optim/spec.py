"""Assign parameters to the optimizer's groups. Imports no torch."""

from dataclasses import dataclass

from launcher.recipe.sections import Optimizer
from launcher.recipe.shape import ParameterSpec


@dataclass(frozen=True, order=True)
class Group:
    """One of the optimizer's parameter groups. They are built in the order of their names."""

    name: str
    weight_decay: float
    lr_scale: float = 1.0


@dataclass(frozen=True)
class OptimizerSpec:
    settings: Optimizer

    @property
    def state_kinds(self) -> tuple[str, ...]:
        """The names of the state tensors for each parameter, as checkpoints store them."""
        return self.settings.state_kinds

    def group(self, parameter: ParameterSpec) -> Group:
        # DeepSpeed gives an unused parameter a gradient of zero, so it would decay to nothing.
        if parameter.role in ("norm", "bias") or not parameter.is_used:
            return Group("no_decay", weight_decay=0.0)
        return Group("decay", self.settings.weight_decay)
