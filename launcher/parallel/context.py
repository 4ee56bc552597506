"""Context parallelism in the style of DeepSpeed-Ulysses, applied to the decoder from outside.

Each rank has a contiguous part of every sequence. Around attention, an all-to-all exchanges that for whole
sequences of some of the heads, so attention and its document masks work as they do on one rank.
"""

import math
from typing import Any

from torch import Tensor, nn

from launcher.core.torch_private import all_to_all_single_autograd
from launcher.model.decoder import Decoder
from launcher.parallel.mesh import Meshes


def split_context(model: Decoder, meshes: Meshes) -> None:
    """Add the hooks. The decoder still takes whole sequences, and finds positions and documents in them."""
    assert meshes.context
    group, ranks = meshes.context.get_group(), meshes.context.size()

    def all_to_all(x: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
        sent = x.unflatten(scatter_dim, (ranks, -1)).movedim(scatter_dim, 0).contiguous()
        received: Tensor = all_to_all_single_autograd(sent, None, None, group)
        return received.movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1)

    def to_head_shards(x: Tensor) -> Tensor:
        # With more ranks than key heads, several ranks need the same one.
        if (copies := ranks // math.gcd(x.shape[2], ranks)) > 1:
            x = x.repeat_interleave(copies, dim=2)
        return all_to_all(x, 2, 1)

    def shard_values(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        q, k, v, *rest = inputs
        return q, k, to_head_shards(v), *rest

    model.embed_tokens.register_forward_pre_hook(lambda _, inputs: (meshes.own_positions(inputs[0]),))
    for block in model.layers:
        # Ahead of the norm and the rotation, so that recomputing those needs only what was received.
        for name in ("self_attn.q_norm", "self_attn.k_norm"):
            block.get_submodule(name).register_forward_pre_hook(lambda _, x: to_head_shards(x[0]))
        mix = block.get_submodule("self_attn.mix")
        mix.register_forward_pre_hook(shard_values)
        mix.register_forward_hook(lambda _, __, out: all_to_all(out, 1, 2))
