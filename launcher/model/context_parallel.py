"""Context parallelism, applied to the decoder from outside.

A rank has a stretch of every sequence. Around attention it trades that for whole sequences of some of
the heads, so attention and its document masks work as they do on one rank.
"""

import math
from typing import Any

from torch import Tensor, nn

# DTensor would gather everything on a CPU instead, and the public function cannot be compiled.
from torch.distributed._functional_collectives import all_to_all_single_autograd

from launcher.model.decoder import Decoder
from launcher.model.split import Split


def split_context(model: Decoder, split: Split) -> None:
    """The decoder is still called with whole sequences, and finds positions and documents in those."""
    assert split.context
    group, ranks = split.context.get_group(), split.context.size()
    own = split.context.get_local_rank()

    def trade(x: Tensor, give: int, get: int) -> Tensor:
        sent = x.unflatten(give, (ranks, -1)).movedim(give, 0).contiguous()
        received: Tensor = all_to_all_single_autograd(sent, None, None, group)
        return received.movedim(0, get).flatten(get, get + 1)

    def own_rotations(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, cos, sin, *rest = inputs
        return x, cos.chunk(ranks)[own], sin.chunk(ranks)[own], *rest

    def sequence_for_heads(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        q, k, v, *rest = inputs
        # With more ranks than key heads, several ranks need the same one.
        if (copies := ranks // math.gcd(k.shape[2], ranks)) > 1:
            k, v = k.repeat_interleave(copies, dim=2), v.repeat_interleave(copies, dim=2)
        return trade(q, 2, 1), trade(k, 2, 1), trade(v, 2, 1), *rest

    model.embed_tokens.register_forward_pre_hook(lambda _, inputs: (split.own_positions(inputs[0]),))
    for block in model.layers:
        block.get_submodule("self_attn").register_forward_pre_hook(own_rotations)
        mix = block.get_submodule("self_attn.mix")
        mix.register_forward_pre_hook(sequence_for_heads)
        mix.register_forward_hook(lambda _, __, mixed: trade(mixed, 1, 2))
