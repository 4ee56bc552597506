"""The decoder's shape, with nothing left to a default."""

import math
from dataclasses import dataclass, fields
from typing import Any

from launcher.core.errors import SettingError
from launcher.recipe.schema import Recipe, check_degrees, check_model, check_whole_shape, check_window
from launcher.recipe.sections import Model, RopeScaling
from launcher.recipe.values import show

# Weights fit only a model that agrees with them on these. The others may change, as for a longer context.
_FIXED_BY_WEIGHTS = (
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "head_dim",
    "ffn",
    "vocab",
    "tie_embeddings",
    "qk_norm",
    "qkv_bias",
)


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    tie_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    qk_norm: bool = False
    qkv_bias: bool = False
    sliding_window: int | None = None
    """Kept for export only: sequences longer than the window are refused."""

    def block_tensors(self) -> dict[str, tuple[int, ...]]:
        """One block's parameters. The names are transformers'."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        tensors: dict[str, tuple[int, ...]] = {"input_layernorm.weight": (self.hidden,)}
        for name, rows in (("q", q), ("k", kv), ("v", kv)):
            tensors[f"self_attn.{name}_proj.weight"] = (rows, self.hidden)
            if self.qkv_bias:
                tensors[f"self_attn.{name}_proj.bias"] = (rows,)
        tensors["self_attn.o_proj.weight"] = (self.hidden, q)
        if self.qk_norm:
            tensors["self_attn.q_norm.weight"] = tensors["self_attn.k_norm.weight"] = (self.head_dim,)
        tensors["post_attention_layernorm.weight"] = (self.hidden,)
        tensors["mlp.gate_proj.weight"] = tensors["mlp.up_proj.weight"] = (self.ffn, self.hidden)
        tensors["mlp.down_proj.weight"] = (self.hidden, self.ffn)
        return tensors

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Every parameter. Tied embeddings have no `lm_head.weight`."""
        block = self.block_tensors()
        tensors: dict[str, tuple[int, ...]] = {"embed_tokens.weight": (self.vocab, self.hidden)}
        for layer in range(self.layers):
            tensors |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
        tensors["norm.weight"] = (self.hidden,)
        if not self.tie_embeddings:
            tensors["lm_head.weight"] = (self.vocab, self.hidden)
        return tensors

    @property
    def block_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.block_tensors().values())

    @property
    def parameters(self) -> int:
        embeddings = self.vocab * self.hidden * (1 if self.tie_embeddings else 2)
        return self.layers * self.block_parameters + embeddings + self.hidden

    def flops_per_token(self, seq_len: int, attention_share: float = 1.0) -> float:
        """Forward and backward, without recomputation.

        MFU counts attention in full, as published figures do; causal attention does half of that work.
        """
        block_weights = sum(math.prod(shape) for shape in self.block_tensors().values() if len(shape) == 2)
        attention = 12 * self.layers * self.heads * self.head_dim * seq_len
        return 6 * (self.layers * block_weights + self.vocab * self.hidden) + attention * attention_share


def split_dimension(name: str) -> int | None:
    """Along which tensor parallelism cuts a parameter. Every rank has the whole of a norm's weight."""
    if name.endswith("norm.weight"):
        return None
    return 1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0


def resolve_shape(
    model: Model, base: ModelShape | None = None, tokenizer_vocab: int | None = None
) -> ModelShape:
    """The recipe's model keys, laid over `base` (the shape of `init_from`) or over the defaults."""
    given = {name: value for name, value in _shape_keys(model).items() if value is not None}
    if base is None:
        check_whole_shape(model)
        derived = {"kv_heads": given["heads"], "head_dim": given["hidden"] // given["heads"]}
        keys: dict[str, Any] = derived | {"vocab": tokenizer_vocab} | given
    else:
        _check_fits_weights(given, base, model.init_from or "the initial model")
        keys = _shape_keys(base) | given
    if keys["vocab"] is None:
        raise SettingError(
            "model.vocab", "model.vocab is not set, and no tokenizer supplies it. Set it, or data.tokenizer."
        )
    if tokenizer_vocab is not None and keys["vocab"] < tokenizer_vocab:
        if base is not None:
            raise SettingError(
                "data.tokenizer",
                f"The tokenizer has {tokenizer_vocab} ids, but the weights of model.init_from cover only "
                f"{keys['vocab']}. Use the tokenizer that they were trained with.",
            )
        raise SettingError(
            "model.vocab",
            f"model.vocab is {keys['vocab']}, but the tokenizer has {tokenizer_vocab} ids. "
            f"Use at least {tokenizer_vocab}, or null to follow the tokenizer.",
        )
    check_model(model.model_copy(update=keys))
    return ModelShape(**keys)


def with_shape(recipe: Recipe, shape: ModelShape) -> Recipe:
    """The recipe with every shape key filled in, so that it describes the model without `init_from`."""
    if recipe.model.is_external:
        return recipe
    check_window(recipe.data.seq_len, shape.sliding_window)
    check_degrees(recipe, shape.heads, shape.kv_heads)
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=_shape_keys(shape))})


def _shape_keys(source: Model | ModelShape) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in fields(ModelShape)}


def _check_fits_weights(given: dict[str, Any], base: ModelShape, origin: str) -> None:
    differing = [name for name in _FIXED_BY_WEIGHTS if name in given and given[name] != getattr(base, name)]
    if differing:
        lines = [
            f"model.{name} is {show(given[name])}, but {origin} has {show(getattr(base, name))}."
            for name in differing
        ]
        advice = "Leave the shape out of the recipe, or set these keys to null, to take it from the weights."
        raise SettingError(f"model.{differing[0]}", "\n".join([*lines, advice]))
