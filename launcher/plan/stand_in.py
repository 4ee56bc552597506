"""A foreign model as the formulas need it: a decoder of the same size, with what tracing has measured."""

from dataclasses import dataclass

from launcher.model.blueprint import Blueprint
from launcher.recipe.shape import ModelShape


@dataclass(frozen=True, kw_only=True)
class StandIn(ModelShape):
    total: int
    flops: float
    """For each token, as all of the following."""
    block_bytes: float
    other_bytes: float
    largest_bytes: float
    fused: bool

    @property
    def parameters(self) -> int:
        return self.total

    def flops_per_token(self, seq_len: int, attention_share: float = 1.0) -> float:
        return self.flops


def plannable(model: Blueprint, seq_len: int, precision: str) -> ModelShape:
    """Raises InputError for a model that cannot be traced."""
    if isinstance(model, ModelShape):
        return model
    from launcher.model.tracing import trace_model

    traced = trace_model(model, seq_len, precision)
    layers, hidden, vocab = max(traced.blocks, 1), traced.hidden, traced.logits
    tied = model.parameters - traced.in_blocks < 1.5 * vocab * hidden
    # What is neither embedding nor head is spread over the blocks, a third to attention as is usual.
    block = max(model.parameters - vocab * hidden * (1 if tied else 2), 0) / layers
    head_dim = max(2, min(hidden, round(block / (12 * hidden))))
    ffn = max(1, round((block - (4 * head_dim + 2) * hidden) / (3 * hidden)))
    return StandIn(
        layers=layers,
        hidden=hidden,
        heads=1,
        kv_heads=1,
        head_dim=head_dim,
        ffn=ffn,
        vocab=vocab,
        tie_embeddings=tied,
        total=model.parameters,
        flops=traced.flops / seq_len,
        block_bytes=traced.block_bytes / seq_len,
        other_bytes=traced.other_bytes / seq_len,
        largest_bytes=traced.largest_bytes / seq_len,
        fused=traced.fused,
    )
