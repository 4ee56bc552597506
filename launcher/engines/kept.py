"""Which blocks stay gathered from one micro-batch to the next at stage 3. Imports no torch."""

from launcher.recipe.shape import ModelShape


def kept_blocks(shape: ModelShape, rank_tokens: float, tensor: int, recompute: str | float) -> int:
    """How many of the first blocks have room where the backward pass has freed activations.

    The weights are all that the next forward pass would gather again, and it frees them as the
    activations come back. So the peak, which lies between the two passes, does not rise.
    """
    share = recompute if isinstance(recompute, float | int) else recompute == "full"
    others = shape.layers - round(share * shape.layers)
    # The least that a block saves beside its input, unless recomputed in full: q, v, attention's, the gate.
    more = (2 * shape.heads + shape.kv_heads) * shape.head_dim + shape.ffn
    saved = rank_tokens * (shape.layers * shape.hidden + others * more)
    return min(shape.layers, int(saved * tensor // shape.block_parameters))
