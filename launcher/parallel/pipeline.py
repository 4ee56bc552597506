"""Pipeline parallelism, applied to the decoder from outside.

A rank keeps the blocks of its stages, under their own names. The first stage also has the embedding, and the
last the norm and the head. `engines/pipeline.py` trains the stages.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core.torch_private import wait_for_stage
from launcher.model.decoder import Decoder
from launcher.model.parts import HeadFn, HostTokens, ModelParts, logits_of
from launcher.parallel.mesh import Meshes


class Stage(nn.Module):
    """Consecutive blocks of a decoder, whose modules it shares."""

    def __init__(self, decoder: Decoder, index: int, layers: range) -> None:
        super().__init__()
        self.index, self.layers = index, layers
        self.is_first, self.is_last = layers.start == 0, layers.stop == decoder.shape.layers
        # Methods, since a reference to the decoder would make all of it a submodule.
        self._through_blocks, self._head = decoder.through_blocks, decoder.head
        self.embedding = decoder.embed_tokens if self.is_first else None
        self.blocks = nn.ModuleList(decoder.layers[layer] for layer in layers)
        self.ending = nn.ModuleList([decoder.norm, decoder.lm_head] if self.is_last else [])

    def forward(
        self,
        x: Tensor | None,
        tokens: Tensor,
        head_fn: HeadFn = logits_of,
        balance_weight: Tensor | None = None,
        host_tokens: HostTokens = None,
    ) -> Tensor:
        """`x` is the previous stage's output. The rest is as for the decoder."""
        x = self.embedding(tokens) if self.embedding else x
        assert x is not None
        x = self._through_blocks(x, self.layers, tokens, balance_weight, host_tokens)
        return self._head(x, head_fn) if self.is_last else x


def split_stages(model: ModelParts, meshes: Meshes, layers: Sequence[range]) -> ModelParts:
    """Keep this rank's stages, given each stage's blocks."""
    decoder, ranks = model.module, meshes.dims.pp
    assert isinstance(decoder, Decoder) and meshes.pipeline
    own = range(meshes.pipeline.get_local_rank(), len(layers), ranks)
    stages = [Stage(decoder, index, layers[index]) for index in own]
    kept = {module for stage in stages for module in stage.modules()}
    # Placeholders keep the blocks' numbers, for a callback that counts them.
    for owner in (decoder, decoder.layers):
        for name, module in list(owner.named_children()):
            if module not in kept and module is not decoder.layers:
                setattr(owner, name, nn.Identity())
    buffers = dict(decoder.named_buffers())
    return replace(
        model,
        blocks=[block for stage in stages for block in stage.blocks],
        extra_units=[stage.embedding for stage in stages if stage.embedding],
        biases=[name for name in model.biases if name in buffers],
        stages=stages,
    )


def activation_shape(tokens: Tensor, hidden: int, meshes: Meshes) -> tuple[int, int, int]:
    """Return the shape of what one rank sends to the next stage."""
    return len(tokens), tokens.shape[1] // meshes.ranks, hidden


def with_stage(index: int, meshes: Meshes, **tensors: Tensor) -> None:
    """Exchange tensors, named `send` and `receive`, with this rank's peer in another stage."""
    assert meshes.pipeline
    group, calls = meshes.pipeline.get_group(), {"send": dist.isend, "receive": dist.irecv}
    peer = dist.get_global_rank(group, index % meshes.dims.pp)
    # As a batch, for which NCCL needs no further communicator.
    messages = [dist.P2POp(calls[way], tensor, peer, group) for way, tensor in tensors.items()]
    wait_for_stage(dist.batch_isend_irecv(messages))


def through_stages(
    stages: Sequence[Stage],
    meshes: Meshes,
    hidden: int,
    dtype: torch.dtype,
    tokens: Tensor,
    head_fn: HeadFn = logits_of,
    _: None = None,
    host_tokens: HostTokens = None,
) -> Tensor:
    """Run the whole decoder, without gradients. `hidden` and `dtype` describe the activations.

    Every rank gets the logits, but only the last stage any other result of the head. The others then return
    zero, and can go on to the next batch.
    """
    out = tokens.new_zeros((), dtype=torch.float32)
    for stage in stages:
        x = None
        if not stage.is_first:
            x = tokens.new_empty(activation_shape(tokens, hidden, meshes), dtype=dtype)
            with_stage(stage.index - 1, meshes, receive=x)
        x = stage(x, tokens, head_fn, None, host_tokens)
        if stage.is_last:
            out = x
        else:
            with_stage(stage.index + 1, meshes, send=x)
    if head_fn is logits_of:
        return meshes.from_last_stage(out, len(tokens), tokens.shape[1] // meshes.dims.cp, len(meshes.ids))
    return out
