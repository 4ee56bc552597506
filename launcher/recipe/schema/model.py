"""The keys that describe the model."""

from typing import Annotated, Literal

from pydantic import JsonValue

from launcher.recipe import values
from launcher.recipe.schema.fields import (
    FRACTION,
    OptionalFlag,
    OptionalPositive,
    OptionalSize,
    OptionalText,
    Positive,
    Revision,
    Section,
)
from launcher.recipe.values import NULL, Kind, choice, real, whole

_FACTORY = Kind("module:function or file.py:function", lambda value: _factory(values.TEXT.parse(value)))


def _factory(text: object) -> object:
    source, _, function = str(text).rpartition(":")
    if not source or not function.isidentifier():
        raise values.MismatchError
    return text


class RopeScaling(Section):
    type: Annotated[Literal["linear", "llama3", "yarn"], choice("linear", "llama3", "yarn")]
    """How the frequencies are stretched."""
    factor: Annotated[float, real(at_least=1)]
    """How many times longer the context becomes."""
    original_seq_len: OptionalSize = None
    """The context before stretching. llama3 and yarn need it."""
    low_freq_factor: Positive = 1.0
    """llama3: waves that turn fewer times than this in the original context are fully stretched."""
    high_freq_factor: Positive = 4.0
    """llama3: waves that turn more times than this are left alone."""
    beta_fast: Positive = 32.0
    """yarn: waves that turn more times than this are left alone."""
    beta_slow: Positive = 1.0
    """yarn: waves that turn fewer times than this are fully stretched."""
    attention_factor: OptionalPositive = None
    """yarn: scales the sines and cosines. Null: 0.1 ln(factor) + 1."""


class Model(Section):
    """Shape keys are None unless given, so that they can overlay the shape of `init_from`."""

    layers: Annotated[int | None, whole(1, 4096, suffixes=False) | NULL] = None
    """Transformer blocks. Needed unless `init_from` is given, like `hidden`, `heads` and `ffn`."""
    hidden: OptionalSize = None
    """Width of the residual stream."""
    heads: OptionalSize = None
    """Query heads."""
    kv_heads: OptionalSize = None
    """Key and value heads; divides `heads`. Null: `heads`."""
    head_dim: OptionalSize = None
    """Width of a head; even. Null: `hidden / heads`."""
    ffn: OptionalSize = None
    """Inner width of the SwiGLU feed-forward layer."""
    vocab: OptionalSize = None
    """Rows of the embedding; may exceed the tokenizer's ids. Null: the tokenizer's."""
    tie_embeddings: OptionalFlag = None
    """Whether the output head shares the embedding's weight. Null: false."""
    rope_theta: Annotated[float | None, real(above=1, suffixes=True) | NULL] = None
    """RoPE's base. Null: 10,000."""
    rope_scaling: Annotated[RopeScaling | None, values.MAPPING | NULL] = None
    """Stretches RoPE for a longer context."""
    norm_eps: OptionalPositive = None
    """RMSNorm's epsilon. Null: 1e-5."""
    qk_norm: OptionalFlag = None
    """RMSNorm on each head's queries and keys, as in Qwen3. Null: false."""
    qkv_bias: OptionalFlag = None
    """Biases on the query, key and value projections, as in Qwen2. Null: false."""
    sliding_window: OptionalSize = None
    """Mistral's attention window. It is only exported: `data.seq_len` may not exceed it."""
    dropout: Annotated[float, FRACTION] = 0.0
    """Dropout on the attention weights."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    init_from: OptionalText = None
    """Hub id, Hugging Face folder or run that supplies the weights, and the shape keys left null."""
    hf: OptionalText = None
    """Hub id, folder or config of a transformers model to train instead. `init_from` adds its weights."""
    revision: Revision = None
    """The branch, tag or commit of the hub id in `init_from` or `hf`."""
    factory: Annotated[str | None, _FACTORY | NULL] = None
    """The function that builds your own model, to train instead."""
    options: Annotated[dict[str, JsonValue], values.OPTIONS] = {}  # noqa: RUF012 (pydantic copies it)
    """For `hf`, changes to its config. For `factory`, keyword arguments."""

    @property
    def is_foreign(self) -> bool:
        return bool(self.hf or self.factory)
