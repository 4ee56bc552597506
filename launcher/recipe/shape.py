"""Resolve the built-in decoder's shape, list its parameters, and scale it to another size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

from launcher.core.errors import SettingError
from launcher.core.slices import Shape
from launcher.recipe.degrees import check_degrees, check_expert_degree, divisors
from launcher.recipe.experts import MoeShape, resolve_moe
from launcher.recipe.schema import Recipe, check_model, check_whole_shape
from launcher.recipe.sections import Model, RopeScaling
from launcher.recipe.values import show

ROUTER_BIAS = "mlp.gate.e_score_correction_bias"
BAND_QUERIES = 512
"""How many queries a window's attention takes at once, where FlashAttention cannot run."""
# These must match pretrained weights. The other keys may change, as for a longer context.
_SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
_FIXED_BY_WEIGHTS = (*_SIZES, "tie_embeddings", "qk_norm", "qkv_bias")
_FULL_ATTENTION_KEYS = ("full_attention_every", "full_attention_layers")

_WIDTHS = (*range(16, 64, 8), *range(64, 512, 16), *range(512, 2048, 64), *range(2048, 32_769, 512))
_LEAST_HEAD_DIM = 8
_LEAST_DEPTH = 2
"""One block cannot learn to copy from its context, so its loss lies off the others' law."""
_DEPTH_PENALTY = 0.25
"""A depth that is 4% off the usual one counts as much as a size that is 1% off."""
_BATCH_EXPONENT = 2 / 3
"""The batch grows as this power of the size, as in OLMo's ladder."""


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter's shape and role, for initialisation, tensor parallelism, the optimizer and the planner."""

    shape: Shape
    role: Literal["embedding", "hidden", "router", "head", "norm", "bias", "other"]
    """`hidden` is a projection in a block, or a stack of them. Only external models have `other`."""
    init: Literal["normal", "residual", "ones", "zeros", "own"]
    """`residual` is a narrower normal, for projections into the residual stream.

    With `own`, an external model's code initialises it.
    """
    tp_dim: int | None = None
    """The dimension that tensor parallelism shards. None if it is replicated, and its gradient summed."""
    is_used: bool = True
    """False if a forward pass on text never uses it, as in an image encoder."""
    experts: int = 0
    """How many experts' matrices it holds, one below another. 0 for any other parameter."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked_shape(self) -> Shape:
        """The shape, with a leading dimension for any experts."""
        return (self.experts, self.shape[0] // self.experts, self.shape[1]) if self.experts else self.shape


def _norm(width: int) -> ParameterSpec:
    return ParameterSpec((width,), "norm", "ones")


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
    full_attention_every: int | None = None
    full_attention_layers: tuple[int, ...] | None = None
    mup_base_hidden: int | None = None
    moe: MoeShape | None = None

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Each block's window, or None for full attention."""
        every = self.full_attention_every
        full = range(every - 1, self.layers, every) if every else self.full_attention_layers or ()
        return tuple(None if layer in full else self.sliding_window for layer in range(self.layers))

    def windows_within(self, seq_len: int) -> tuple[int | None, ...]:
        """Return `windows`, with None also where a sequence of this length fits in the window."""
        return tuple(window if window and window < seq_len else None for window in self.windows)

    def attention_span(self, seq_len: int) -> float:
        """Return twice the mean number of keys that a query sees, so `seq_len` for full attention."""
        if not (window := self.sliding_window) or window >= seq_len:
            return seq_len
        share = self.windows.count(window) / self.layers
        return share * window * (2 - window / seq_len) + (1 - share) * seq_len

    @property
    def width_ratio(self) -> float:
        """muP's ratio of this width to the one that was tuned. The logits are divided by it."""
        return self.hidden / (self.mup_base_hidden or self.hidden)

    @property
    def sparse_layers(self) -> range:
        """The blocks that have experts."""
        return range(self.moe.dense_layers, self.layers) if self.moe else range(0)

    @cached_property
    def dense_block(self) -> dict[str, ParameterSpec]:
        """A block's parameters, in the order of model/decoder.py and with transformers' names."""
        return self._attention() | self._swiglu("mlp", self.ffn)

    @cached_property
    def block(self) -> dict[str, ParameterSpec]:
        """The last block's parameters. All blocks are alike, but for `moe.dense_layers`."""
        if (moe := self.moe) is None:
            return self.dense_block
        block = self._attention()
        block["mlp.gate.weight"] = ParameterSpec((moe.experts, self.hidden), "router", "normal")
        for name, one in self._swiglu("mlp.experts", moe.ffn).items():
            shape = (moe.experts * one.shape[0], one.shape[1])
            block[name] = replace(one, shape=shape, tp_dim=None, experts=moe.experts)
        return block | (self._swiglu("mlp.shared_experts", moe.shared * moe.ffn) if moe.shared else {})

    @property
    def blocks(self) -> list[dict[str, ParameterSpec]]:
        return [
            self.block if layer in self.sparse_layers else self.dense_block for layer in range(self.layers)
        ]

    def _swiglu(self, prefix: str, width: int) -> dict[str, ParameterSpec]:
        inward = ParameterSpec((width, self.hidden), "hidden", "normal", 0)
        outward = ParameterSpec((self.hidden, width), "hidden", "residual", 1)
        parts = {"gate": inward, "up": inward, "down": outward}
        return {f"{prefix}.{name}_proj.weight": each for name, each in parts.items()}

    def _attention(self) -> dict[str, ParameterSpec]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        block = {"input_layernorm.weight": _norm(self.hidden)}
        for name, rows in (("q", q), ("k", kv), ("v", kv)):
            block[f"self_attn.{name}_proj.weight"] = ParameterSpec((rows, self.hidden), "hidden", "normal", 0)
            if self.qkv_bias:
                block[f"self_attn.{name}_proj.bias"] = ParameterSpec((rows,), "bias", "zeros", 0)
        block["self_attn.o_proj.weight"] = ParameterSpec((self.hidden, q), "hidden", "residual", 1)
        if self.qk_norm:
            block["self_attn.q_norm.weight"] = block["self_attn.k_norm.weight"] = _norm(self.head_dim)
        block["post_attention_layernorm.weight"] = _norm(self.hidden)
        return block

    @property
    def embedding(self) -> ParameterSpec:
        return ParameterSpec((self.vocab, self.hidden), "embedding", "normal", 0)

    def parameters(self) -> dict[str, ParameterSpec]:
        """Return every parameter by name. Tied embeddings have no `lm_head.weight`."""
        parameters = {"embed_tokens.weight": self.embedding}
        for layer, block in enumerate(self.blocks):
            parameters |= {f"layers.{layer}.{name}": each for name, each in block.items()}
        parameters["norm.weight"] = _norm(self.hidden)
        if not self.tie_embeddings:
            parameters["lm_head.weight"] = replace(self.embedding, role="head")
        return parameters

    def biases(self) -> dict[str, ParameterSpec]:
        """Return the routers' biases. They have no gradient, but are saved and exported like weights."""
        if not self.moe or self.moe.router != "sigmoid":
            return {}
        bias = ParameterSpec((self.moe.experts,), "bias", "zeros")
        return {f"layers.{layer}.{ROUTER_BIAS}": bias for layer in self.sparse_layers}

    def tensors(self) -> dict[str, Shape]:
        return {name: each.shape for name, each in (self.parameters() | self.biases()).items()}

    @cached_property
    def block_parameter_count(self) -> int:
        return sum(each.numel for each in self.block.values())

    @cached_property
    def parameter_count(self) -> int:
        embeddings = self.vocab * self.hidden * (1 if self.tie_embeddings else 2)
        return self.over_blocks(lambda each: each.numel) + embeddings + self.hidden

    @property
    def active_parameter_count(self) -> int:
        """The parameter count without the experts that a token does not go to."""
        return self.parameter_count - self.over_blocks(lambda each: each.numel - self._active(each))

    def flops_per_token(self, seq_len: int, attention_share: float = 1.0) -> float:
        """Count the FLOPs of the forward and backward passes, without recomputation.

        MFU counts attention in full, as published figures do; causal attention does half of that work.
        """
        attention = 12 * self.layers * self.heads * self.head_dim * self.attention_span(seq_len)
        weights = self.over_blocks(self._multiplied) + self.vocab * self.hidden
        return 6 * weights + attention * attention_share

    def block_flops_per_token(self, seq_len: int) -> list[int]:
        """Count each block's FLOPs, with the half of attention that is causal."""
        spans = (w * (2 - w / seq_len) if w else seq_len for w in self.windows_within(seq_len))
        return [
            6 * sum(map(self._multiplied, block.values())) + round(6 * self.heads * self.head_dim * span)
            for block, span in zip(self.blocks, spans, strict=True)
        ]

    def _active(self, parameter: ParameterSpec) -> int:
        """Count the elements that one token uses: of experts, only those that it goes to."""
        if self.moe and parameter.experts:
            return parameter.numel // parameter.experts * self.moe.active
        return parameter.numel

    def _multiplied(self, parameter: ParameterSpec) -> int:
        """Count the elements that one token meets in a matmul."""
        return self._active(parameter) if parameter.role in ("hidden", "router") else 0

    def over_blocks(self, count: Callable[[ParameterSpec], int]) -> int:
        """Sum `count` over the parameters of all blocks."""
        dense, last = (sum(map(count, block.values())) for block in (self.dense_block, self.block))
        return (self.layers - len(self.sparse_layers)) * dense + len(self.sparse_layers) * last


def resolve_shape(
    model: Model, base: ModelShape | None = None, tokenizer_vocab: int | None = None
) -> ModelShape:
    """Apply the recipe's model keys over `base` (the shape of `init_from`), or over the defaults."""
    given = {name: value for name, value in _shape_keys(model).items() if value is not None}
    if base is None:
        check_whole_shape(model)
        derived = {"kv_heads": given["heads"], "head_dim": given["hidden"] // given["heads"]}
        if model.moe:
            given["moe"] = moe = resolve_moe(model.moe)
            derived["ffn"] = moe.active * moe.ffn  # No block uses it, but a config must state one.
        keys: dict[str, Any] = derived | {"vocab": tokenizer_vocab} | given
    else:
        if base.moe and not base.moe.dense_layers:
            given.pop("ffn", None)  # No block uses it, and a Mixtral's config cannot hold it.
        _check_fits_weights(given, base, source := model.init_from or "the initial model")
        if model.moe:
            given["moe"] = resolve_moe(model.moe, base.moe, source)
        replaced = _FULL_ATTENTION_KEYS if given.keys() & _FULL_ATTENTION_KEYS else ()
        keys = _shape_keys(base) | dict.fromkeys(replaced) | given
    if keys["vocab"] is None:
        raise SettingError(
            "model.vocab", "model.vocab is not set, and no tokenizer supplies it. Set it, or data.tokenizer."
        )
    if tokenizer_vocab is not None and keys["vocab"] < tokenizer_vocab:
        if base is not None:
            raise SettingError(
                "data.tokenizer",
                f"The tokenizer has {tokenizer_vocab} ids, but the weights of model.init_from cover only "
                f"{keys['vocab']}. Use the tokenizer that they were trained with, or one that has all of its "
                "tokens under the same ids.",
            )
        raise SettingError(
            "model.vocab",
            f"model.vocab is {keys['vocab']}, but the tokenizer has {tokenizer_vocab} ids. "
            f"Use at least {tokenizer_vocab}, or null to follow the tokenizer.",
        )
    shape = ModelShape(**keys)
    check_model(_filled_in(model, shape).model_copy(update={"init_from": None}))
    return shape


def with_shape(recipe: Recipe, shape: ModelShape) -> Recipe:
    """Fill in every shape key, so that the recipe describes the model without `init_from`."""
    if recipe.model.is_external:
        return recipe
    check_degrees(recipe.parallel, recipe.data.seq_len, shape.heads, shape.kv_heads, shape.layers)
    check_expert_degree(recipe.parallel, shape.moe)
    return recipe.model_copy(update={"model": _filled_in(recipe.model, shape)})


def _filled_in(model: Model, shape: ModelShape) -> Model:
    return model.model_copy(update=_shape_keys(shape) | {"moe": shape.moe and shape.moe.as_section()})


def _shape_keys(source: Model | ModelShape) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in fields(ModelShape)}


def _check_fits_weights(given: dict[str, Any], base: ModelShape, source: str) -> None:
    if "moe" in given and base.moe is None:
        raise SettingError("model.moe", f"model.moe is set, but {source} has no experts. Set it to null.")
    differing = [name for name in _FIXED_BY_WEIGHTS if name in given and given[name] != getattr(base, name)]
    if differing:
        lines = [
            f"model.{name} is {show(given[name])}, but {source} has {show(getattr(base, name))}."
            for name in differing
        ]
        advice = "Leave the shape out of the recipe, or set these keys to null, to take it from the weights."
        raise SettingError(f"model.{differing[0]}", "\n".join([*lines, advice]))


def scaled_batch(batch: int, target: ModelShape, other: ModelShape) -> float:
    return float(batch * (other.parameter_count / target.parameter_count) ** _BATCH_EXPONENT)


def scaled_shape(target: ModelShape, parameters: float) -> ModelShape:
    """Return the nearest shape to this size. Widths scale alike, and the depth as their square root."""

    least = min(_LEAST_DEPTH, target.layers)

    def usual_depth(hidden: int) -> float:
        return max(least, target.layers * math.sqrt(hidden / target.hidden))

    def distance(shape: ModelShape) -> float:
        off_depth = abs(math.log(shape.layers / usual_depth(shape.hidden)))
        return abs(math.log(shape.parameter_count / parameters)) + _DEPTH_PENALTY * off_depth

    usual = (_at_width(target, hidden, round(usual_depth(hidden))) for hidden in (*_WIDTHS, target.hidden))
    nearest = sorted(usual, key=distance)[:3]
    depths = ((each.hidden, max(least, each.layers + more)) for each in nearest for more in range(-2, 3))
    return min((_at_width(target, hidden, layers) for hidden, layers in depths), key=distance)


def _at_width(target: ModelShape, hidden: int, layers: int) -> ModelShape:
    ratio, unit = hidden / target.hidden, 64 if hidden >= 512 else 16

    def scaled(width: int) -> int:
        return width if ratio == 1 else max(1, round(width * ratio / unit)) * unit

    queries, head_dim = target.heads * target.head_dim * ratio, target.head_dim
    while ratio < 1 and queries < 2 * head_dim and head_dim % 4 == 0 and head_dim // 2 >= _LEAST_HEAD_DIM:
        head_dim //= 2
    heads = max(1, round(queries / head_dim))
    wanted = heads * target.kv_heads / target.heads
    moe, listed = target.moe, target.full_attention_layers
    return replace(
        target,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=min(divisors(heads), key=lambda count: abs(math.log(count / wanted))),
        head_dim=head_dim,
        ffn=scaled(target.ffn),
        moe=moe and replace(moe, ffn=scaled(moe.ffn), dense_layers=min(moe.dense_layers, layers - 1)),
        full_attention_every=target.full_attention_every and min(target.full_attention_every, layers),
        full_attention_layers=listed and tuple(sorted({each * layers // target.layers for each in listed})),
    )
