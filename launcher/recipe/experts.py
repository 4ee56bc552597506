"""Resolve `model.moe`, and check that the result can be trained, split and exported."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from launcher.core.errors import RuledOut, SettingError
from launcher.recipe.sections import Model, Moe
from launcher.recipe.values import show

_KEY = "model.moe"
_REQUIRED = ("experts", "active", "ffn")
_FIXED_BY_WEIGHTS = ("experts", "ffn", "dense_layers", "shared", "router")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "softmax": {"balance_loss": 0.01, "bias_rate": None},
    "sigmoid": {"balance_loss": 1e-4, "bias_rate": 1e-3},
}


@dataclass(frozen=True)
class MoeShape:
    """`model.moe`, with every key decided."""

    experts: int
    active: int
    ffn: int
    balance_loss: float
    bias_rate: float | None
    dense_layers: int = 0
    shared: int = 0
    router: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True

    def as_section(self) -> Moe:
        return Moe.model_construct(**asdict(self))


def resolve_moe(moe: Moe, base: MoeShape | None = None, source: str = "") -> MoeShape:
    """Apply the recipe's keys over `base`, the experts of the model `source`, or over the defaults."""
    given = moe.model_dump(exclude_none=True)
    if base is None:
        if missing := [f"{_KEY}.{name}" for name in _REQUIRED if name not in given]:
            raise SettingError(
                _KEY, f"{_KEY} lacks {', '.join(missing)}. Give experts, active and one expert's ffn."
            )
        return MoeShape(**_DEFAULTS[moe.router or "softmax"] | given)
    for name in _FIXED_BY_WEIGHTS:
        if name in given and given[name] != (theirs := getattr(base, name)):
            raise SettingError(
                f"{_KEY}.{name}",
                f"{_KEY}.{name} is {show(given[name])}, but {source} has {show(theirs)}. Leave it out, to "
                "take it from the weights.",
            )
    return MoeShape(**asdict(base) | given)


def check_moe(model: Model, moe: MoeShape) -> None:
    """Check the experts against a model's other keys, all of which must be known."""
    if moe.active > moe.experts:
        raise SettingError(
            f"{_KEY}.active",
            f"{_KEY}.active is {moe.active}, but there are {moe.experts} experts. Use 1 to {moe.experts}.",
        )
    if model.layers and moe.dense_layers >= model.layers:
        raise SettingError(
            f"{_KEY}.dense_layers",
            f"{_KEY}.dense_layers is {moe.dense_layers}, which leaves none of the {model.layers} blocks with "
            f"experts. Use 0 to {model.layers - 1}.",
        )
    if moe.router == "softmax" and moe.bias_rate is not None:
        raise RuledOut(
            f"{_KEY}.bias_rate",
            f"{_KEY}.bias_rate is set, but a softmax router has no bias. Remove it, or use router: sigmoid.",
            f"{_KEY}.router",
        )
    if found := _without_counterpart(model, moe):
        key, feature, advice = found
        raise SettingError(
            key,
            f"No mixture of experts in transformers has {feature}, so the trained model could not be "
            f"exported. {advice}",
        )


def _without_counterpart(model: Model, moe: MoeShape) -> tuple[str, str, str] | None:
    """Return the key, feature and remedy for what none of Qwen3-MoE, Mixtral and GLM-4-MoE can hold."""
    if model.qkv_bias:
        return "model.qkv_bias", "model.qkv_bias", "Remove it, or use model.qk_norm instead."
    if model.sliding_window and model.full_attention_every != 1:
        if moe.router == "sigmoid":
            return "model.sliding_window", "a window and a sigmoid router", "Remove model.sliding_window."
        if model.full_attention_every or model.full_attention_layers:
            key = f"model.full_attention_{'every' if model.full_attention_every else 'layers'}"
            return key, "a window on only some blocks", f"Remove {key}, or model.sliding_window too."
    if moe.router == "sigmoid":
        return None
    if moe.shared:
        return f"{_KEY}.shared", "shared experts and a softmax router", "Use router: sigmoid, or shared: 0."
    advice = "Set model.qk_norm: true, or use router: sigmoid."
    if moe.dense_layers and not model.qk_norm:
        return f"{_KEY}.dense_layers", "dense blocks and a softmax router without qk_norm", advice
    if not moe.renormalize and not model.qk_norm:
        return f"{_KEY}.renormalize", "a softmax router that is not renormalised, without qk_norm", advice
    return None
