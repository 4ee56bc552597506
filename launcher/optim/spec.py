"""Assign parameters to the optimizer's groups. Imports no torch."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from launcher.core.errors import SettingError
from launcher.model.spec import ModelSpec
from launcher.recipe.sections import Optimizer
from launcher.recipe.shape import ParameterSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True, order=True)
class Group:
    """One of the optimizer's parameter groups. They are built in the order of their fields."""

    name: str
    weight_decay: float
    lr_scale: float = 1.0
    is_muon: bool = False


@dataclass(frozen=True)
class OptimizerSpec:
    settings: Optimizer
    width_ratio: float = 1.0
    """muP's, or 1 without it."""

    @classmethod
    def of(cls, settings: Optimizer, model: ModelSpec) -> "OptimizerSpec":
        return cls(settings, model.shape.width_ratio if model.shape else 1.0)

    def state_kinds(self, group: Group) -> tuple[str, ...]:
        """Return the names of a parameter's state tensors, as checkpoints store them."""
        if self.settings.name != "muon":
            return self.settings.state_kinds
        return ("momentum_buffer",) if group.is_muon else ("exp_avg", "exp_avg_sq")

    def group(self, name: str, parameter: ParameterSpec) -> Group:
        # DeepSpeed gives an unused parameter a gradient of zero, so it would decay to nothing.
        if not parameter.is_used:
            return Group("no_decay", weight_decay=0.0)
        decays = parameter.role not in ("norm", "bias")
        weight_decay, lr_scale = self.settings.weight_decay if decays else 0.0, 1.0
        if own := next((each for each in self.settings.groups if fnmatchcase(name, each.match)), None):
            lr_scale = own.lr_scale
            weight_decay = weight_decay if own.weight_decay is None else own.weight_decay
        is_muon = self.settings.name == "muon" and parameter.role == "hidden"
        if parameter.role in ("hidden", "router"):
            # An update's spectral norm grows as the width under Adam, and as its root under Muon.
            # The decay rises as the rate falls, so that a step still takes the same share of a weight.
            slower = math.sqrt(self.width_ratio) if is_muon else self.width_ratio
            lr_scale, weight_decay = lr_scale / slower, weight_decay * slower
        return Group("decay" if decays else "no_decay", weight_decay, lr_scale, is_muon)

    def check(self, parameters: Mapping[str, ParameterSpec], *, is_users_own: bool) -> None:
        """Refuse settings that would do nothing. `is_users_own` is for a script's own optimizer."""
        if self.width_ratio != 1 and self.settings.name not in ("adamw", "muon"):
            raise SettingError(
                "model.mup_base_hidden",
                f"model.mup_base_hidden scales the rates for adamw and muon, and not for "
                f"{self.settings.name}. To turn muP off, set it to model.hidden.",
            )
        unclaimed = set(parameters)
        for own in self.settings.groups:
            if not (matched := {name for name in parameters if fnmatchcase(name, own.match)}):
                names = list(parameters)
                examples = ", ".join(dict.fromkeys([*names[:3], names[-1]]))
                raise SettingError(
                    "optimizer.groups",
                    f"optimizer.groups has the pattern {own.match}, which matches no tensor. It must match a "
                    f"whole name, such as {examples}. A tied head has only its embedding's name.",
                )
            if unclaimed.isdisjoint(matched):
                log.warning(
                    "The pattern %s of optimizer.groups does nothing: earlier groups take all that it "
                    "matches. Put it before them.",
                    own.match,
                )
            unclaimed -= matched
        groups = {self.group(name, each) for name, each in parameters.items()}
        if is_users_own and any(group.is_muon or group.lr_scale != 1 for group in groups):
            raise SettingError(
                "optimizer.name",
                "A script's own optimizer gets one learning rate for all tensors, so it cannot go with muon, "
                "an lr_scale in optimizer.groups, or model.mup_base_hidden.",
            )
        if self.settings.name == "muon" and not any(group.is_muon for group in groups):
            raise SettingError(
                "optimizer.name",
                "optimizer.name is muon, which takes the linear layers of a model's blocks, and this model "
                "has none. Keep its blocks in an nn.ModuleList, or use adamw.",
            )
