"""Tensor parallelism with sequence-parallel norms, applied to the decoder from outside.

Each rank has some of the heads, of the MLP's width and of the vocabulary. Between those layers it has a share
of the tokens instead, and DTensor redistributes the activations. Weights stay plain tensors, each a slice of
the whole, so FSDP2 shards them like any other, and sizes need not divide evenly.

A rank's tokens are one contiguous range of the flattened micro-batch, although shaped [batch, seq / ranks].
That makes no difference to norms and residual sums. A range of each row would cost a copy at every
collective.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from launcher.core.slices import Shape
from launcher.model.decoder import Attention, Decoder, SwiGLU, project
from launcher.parallel.mesh import share


def split_tensors(model: Decoder, mesh: DeviceMesh) -> dict[str, Shape]:
    """Split the model in place. Return the offset of this rank's part of each parameter that was split."""
    offsets, parts, specs = {}, {}, model.shape.parameters()
    for name, whole in list(model.named_parameters(remove_duplicate=False)):
        # A tied head is the embedding under a second name.
        if (dim := specs.get(name, model.shape.embedding).tp_dim) is None:
            continue
        own = share(whole.shape[dim], mesh)
        if whole not in parts:
            parts[whole] = nn.Parameter(whole.narrow(dim, own.start, len(own)).detach().contiguous())
            offsets[name] = tuple(own.start if each == dim else 0 for each in range(whole.ndim))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parts[whole])

    def gather(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return _all_gather(inputs[0], mesh), *inputs[1:]

    def scatter(_: nn.Module, __: object, output: Tensor) -> Tensor:
        return _reduce_scatter(output, mesh)

    for layer in model.modules():
        if isinstance(layer, Attention | SwiGLU):
            layer.project = _project_gathered
            layer.register_forward_pre_hook(gather)
            layer.register_forward_hook(scatter)
    model.lm_head.register_forward_pre_hook(gather)
    embedding = model.embed_tokens
    embedding.forward = partial(_embed, embedding, share(model.shape.vocab, mesh), mesh)  # type: ignore[method-assign]
    return offsets


def _embed(embedding: nn.Embedding, ids: range, mesh: DeviceMesh, tokens: Tensor) -> Tensor:
    elsewhere = (tokens < ids.start) | (tokens >= ids.stop)
    vectors = F.embedding((tokens - ids.start).masked_fill(elsewhere, 0), embedding.weight)
    # A copy, since FSDP2 warns of a unit that returns a view.
    return _reduce_scatter(vectors.masked_fill_(elsewhere[..., None], 0), mesh).clone()


def _project_gathered(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    if any(type(layer) is not nn.Linear for layer in layers):  # An fp8 layer has its own backward pass.
        return project(x, *layers)
    weights = [layer.weight for layer in layers]
    outputs: Sequence[Tensor] = _InputGradient.apply(x, *weights, *project(x.detach(), *layers))
    return outputs


class _InputGradient(torch.autograd.Function):
    """Passes several layers' outputs through, and computes their common input's gradient in one matmul.

    That input has the tokens of the whole group, so summing one gradient per layer would move more bytes than
    all the block's other kernels. Concatenating a rank's narrow weights costs little.
    """

    @staticmethod
    def forward(ctx: Any, _: Tensor, *weights_and_outputs: Tensor) -> tuple[Tensor, ...]:
        layers = len(weights_and_outputs) // 2
        ctx.save_for_backward(*weights_and_outputs[:layers])
        return tuple(output.view_as(output) for output in weights_and_outputs[layers:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_input = torch.cat(gradients, dim=-1) @ torch.cat(ctx.saved_tensors)
        return grad_input, *[None] * len(gradients), *gradients


def _all_gather(shard: Tensor, mesh: DeviceMesh) -> Tensor:
    """Gather the tokens. Each rank applies different weights to them, so its gradient is a partial sum."""
    distributed = DTensor.from_local(shard, mesh, [Shard(0)], run_check=False)
    whole = distributed.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return whole.view(len(shard), -1, shard.shape[2])


def _reduce_scatter(part: Tensor, mesh: DeviceMesh) -> Tensor:
    batch, seq_len, width = part.shape
    shards = part.view(batch * mesh.size(), seq_len // mesh.size(), width)
    distributed = DTensor.from_local(shards, mesh, [Partial()], run_check=False)
    return distributed.redistribute(mesh, [Shard(0)]).to_local()
