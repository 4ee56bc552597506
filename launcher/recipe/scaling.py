"""Scale a decoder's shape and its batch to another size, in the same proportions."""

import math
from dataclasses import replace

from launcher.recipe.schema import divisors
from launcher.recipe.shape import ModelShape

_WIDTHS = (*range(16, 64, 8), *range(64, 512, 16), *range(512, 2048, 64), *range(2048, 32_769, 512))
_LEAST_HEAD_DIM = 8
_LEAST_DEPTH = 2
"""One block cannot learn to copy from its context, so its loss lies off the others' law."""
_DEPTH_PENALTY = 0.25
"""A depth that is 4% off the usual one counts as much as a size that is 1% off."""
_BATCH_EXPONENT = 2 / 3
"""The batch grows as this power of the size, as in OLMo's ladder."""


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
