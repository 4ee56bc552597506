"""Expert parallelism, applied to the decoder from outside.

Each rank of a group has some of every block's experts. An all-to-all takes each token to the ranks of its
experts, and another brings the results back. The host must know their sizes, and so waits for the device once
in each block. The exchanges are operators of our own, inside which the compiler sees no sizes.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from launcher.core.slices import Shape
from launcher.core.torch_private import group_named
from launcher.model.decoder import Decoder
from launcher.model.experts import Experts, MixtureOfExperts, Router, Stack
from launcher.parallel.mesh import Meshes, share
from pretrain_kernels.experts import inverse


def split_experts(model: Decoder, meshes: Meshes) -> dict[str, Shape]:
    """Split the model in place. Return the offset of this rank's part of each stack of experts."""
    offsets: dict[str, Shape] = {}
    for name, module in model.named_modules():
        if isinstance(module, Router) and meshes.ranks > 1:
            module.over_sequences = partial(_over_sequences, meshes.tensor, meshes.context)
        elif isinstance(module, MixtureOfExperts) and meshes.expert:
            module.run_experts = partial(_on_their_ranks, meshes.expert.get_group().group_name)
        elif isinstance(module, Stack) and meshes.dims.has_expert_mesh:
            own = share(len(module.weight), meshes.expert)
            module.weight = nn.Parameter(module.weight[own.start : own.stop].detach().clone())
            offsets[f"{name}.weight"] = (own.start, 0)
    return offsets


def _over_sequences(tensor: DeviceMesh | None, context: DeviceMesh | None, counts: Tensor) -> Tensor:
    if context:
        counts = _replicated(counts, context, Partial())
    if tensor:  # Its ranks hold consecutive rows of the micro-batch, and `ranks` rows make up a sequence.
        ranks, first = tensor.size(), tensor.get_local_rank() * len(counts)
        sequences = _replicated(counts, tensor, Shard(0)).view(len(counts), ranks, -1).sum(1)
        counts = sequences.repeat_interleave(ranks, dim=0)[first : first + len(counts)]
    return counts


def _replicated(local: Tensor, mesh: DeviceMesh, placement: Partial | Shard) -> Tensor:
    distributed = DTensor.from_local(local, mesh, [placement], run_check=False)
    return distributed.redistribute(mesh, [Replicate()]).to_local()


def _on_their_ranks(
    group: str, experts: Experts, rows: Tensor, weights: Tensor, counts: Tensor
) -> Tensor:
    sizes, own_counts, order = plan_exchange(counts, group)
    received, received_weights = to_experts([rows, weights], sizes, order, group)
    results = experts(received, received_weights, own_counts)
    out: Tensor = _from_experts([results], sizes, order, group, len(rows))[0]
    return out


@torch.library.custom_op("pretrain::plan_exchange", mutates_args=())
def plan_exchange(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """Tell each rank how many rows its experts get.

    Returns the rows to send to and to receive from each rank, on the host; the counts of this rank's experts;
    and the order that sorts the received rows by expert, since they arrive sorted by rank.
    """
    ranks = group_named(group).size()
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts.contiguous(), group=group_named(group))
    sizes = on_host(torch.stack([counts, received]).view(2, ranks, -1).sum(2))
    experts = torch.arange(len(counts) // ranks, dtype=torch.int16, device=counts.device).repeat(ranks)
    of_each_row = experts.repeat_interleave(received, output_size=int(sizes[1].sum()))
    return sizes, received.view(ranks, -1).sum(0), of_each_row.argsort(stable=True)


def on_host(sizes: Tensor) -> Tensor:
    """Wait for the device. The tests' stand-in GPU computes nothing, so it replaces this function."""
    return sizes.cpu()


@torch.library.custom_op("pretrain::to_experts", mutates_args=())
def to_experts(tensors: list[Tensor], sizes: Tensor, order: Tensor, group: str) -> list[Tensor]:
    sent, received = sizes.tolist()
    return [_all_to_all(each, sent, received, group).index_select(0, order) for each in tensors]


@torch.library.custom_op("pretrain::from_experts", mutates_args=())
def _from_experts(tensors: list[Tensor], sizes: Tensor, order: Tensor, group: str, rows: int) -> list[Tensor]:
    (received, sent), by_rank = sizes.tolist(), inverse(order)
    return [_all_to_all(each.index_select(0, by_rank), sent, received, group) for each in tensors]


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    out = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group_named(group))
    return out


@plan_exchange.register_fake
def _(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    ranks, rows = group_named(group).size(), torch.library.get_ctx().new_dynamic_size()
    return (
        counts.new_empty(2, ranks, device="cpu"),
        counts.new_empty(len(counts) // ranks),
        counts.new_empty(rows),
    )


@to_experts.register_fake
def _(tensors: list[Tensor], sizes: Tensor, order: Tensor, group: str) -> list[Tensor]:
    return [each.new_empty(order.shape[0], each.shape[1]) for each in tensors]


@_from_experts.register_fake
def _(tensors: list[Tensor], sizes: Tensor, order: Tensor, group: str, rows: int) -> list[Tensor]:
    return [each.new_empty(rows, each.shape[1]) for each in tensors]


def _keep_plan(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    # Not as saved tensors, or recomputation would go on until it had sent the results back again.
    ctx.plan, ctx.rows = inputs[1:4], inputs[0][0].shape[0]


# Each exchange is the other's gradient.
to_experts.register_autograd(
    lambda ctx, gradients: (_from_experts(gradients, *ctx.plan, ctx.rows), None, None, None),
    setup_context=_keep_plan,
)
_from_experts.register_autograd(
    lambda ctx, gradients: (to_experts(gradients, *ctx.plan), None, None, None, None),
    setup_context=_keep_plan,
)
