"""Context parallelism, applied to the decoder from outside.

A rank has a stretch of every sequence. Around attention it trades that for whole sequences of some of
the heads, so attention and its document masks work as they do on one rank.
"""

import math
from typing import Any

from torch import Tensor, nn

from launcher.core.torch_private import all_to_all_single_autograd
from launcher.model.decoder import Decoder
from launcher.parallel.mesh import Meshes


def split_context(model: Decoder, meshes: Meshes) -> None:
    """The decoder is still called with whole sequences, and finds positions and documents in those."""
    assert meshes.context
    group, ranks = meshes.context.get_group(), meshes.context.size()

    def trade(x: Tensor, give: int, get: int) -> Tensor:
        sent = x.unflatten(give, (ranks, -1)).movedim(give, 0).contiguous()
        received: Tensor = all_to_all_single_autograd(sent, None, None, group)
        return received.movedim(0, get).flatten(get, get + 1)

    def sequence_for_heads(x: Tensor) -> Tensor:
        # With more ranks than key heads, several ranks need the same one.
        if (copies := ranks // math.gcd(x.shape[2], ranks)) > 1:
            x = x.repeat_interleave(copies, dim=2)
        return trade(x, 2, 1)

    def trade_values(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        q, k, v, *rest = inputs
        return q, k, sequence_for_heads(v), *rest

    model.embed_tokens.register_forward_pre_hook(lambda _, inputs: (meshes.own_positions(inputs[0]),))
    for block in model.layers:
        # Ahead of the norm and the rotation, so that recomputing those needs only what was received.
        for name in ("self_attn.q_norm", "self_attn.k_norm"):
            block.get_submodule(name).register_forward_pre_hook(lambda _, x: sequence_for_heads(x[0]))
        mix = block.get_submodule("self_attn.mix")
        mix.register_forward_pre_hook(trade_values)
        mix.register_forward_hook(lambda _, __, mixed: trade(mixed, 1, 2))
