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
from pretrain_kernels.experts import Order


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


def _on_their_ranks(group: str, experts: Experts, x: Tensor, weights: Tensor, order: Order) -> Tensor:
    sizes, *own_order = _plan_exchange(order.ends, order.pairs.shape[0], group)
    received = _to_experts([x, weights.view(-1, 1)], sizes, group, own_order[0].shape[0], *order)
    out: Tensor = _from_experts([experts(*received, Order(*own_order))], sizes, group, *order)[0]
    return out


@torch.library.custom_op("pretrain::plan_exchange", mutates_args=())
def _plan_exchange(ends: Tensor, rows: int, group: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tell each rank how many rows its experts get.

    Returns the numbers of rows to send to and to receive from each rank, on the host. Then comes the `Order`
    of the received rows, each of which counts as a token with one expert.
    """
    ranks, counts = group_named(group).size(), ends.diff(prepend=ends.new_zeros(1))
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts, group=group_named(group))
    sizes = rows_by_rank(torch.stack([counts, received]), ranks, rows)
    assert sizes[0].sum() == rows, "tokens would be dropped"
    experts = torch.arange(len(counts) // ranks, device=counts.device).repeat(ranks)
    chosen = experts.repeat_interleave(received, output_size=int(sizes[1].sum()))
    return sizes, *Order.of(chosen[:, None], received.view(ranks, -1).sum(0))


def rows_by_rank(counts: Tensor, ranks: int, rows: int) -> Tensor:
    """Wait for the device. The tests' stand-in GPU computes nothing, and makes up sizes from `rows`."""
    return counts.view(2, ranks, -1).sum(2).cpu()


@torch.library.custom_op("pretrain::to_experts", mutates_args=())
def _to_experts(
    tensors: list[Tensor], sizes: Tensor, group: str, count: int, pairs: Tensor, rows: Tensor, ends: Tensor
) -> list[Tensor]:
    """Send the tokens, and any value of each pair, to the experts' ranks. This rank gets `count` rows."""
    (sent, received), (x, *others) = sizes.tolist(), tensors
    ordered = [Order(pairs, rows, ends).spread(x), *(each.index_select(0, pairs) for each in others)]
    return [_all_to_all(each, sent, received, group) for each in ordered]


@torch.library.custom_op("pretrain::from_experts", mutates_args=())
def _from_experts(
    tensors: list[Tensor], sizes: Tensor, group: str, pairs: Tensor, rows: Tensor, ends: Tensor
) -> list[Tensor]:
    """Send rows back. Return each token's sum of the first tensor, and each pair's value of any other."""
    received, sent = sizes.tolist()
    x, *others = (_all_to_all(each, sent, received, group) for each in tensors)
    return [Order(pairs, rows, ends).collect(x), *(each.index_select(0, rows.view(-1)) for each in others)]


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    out = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group_named(group))
    return out


@_plan_exchange.register_fake
def _(ends: Tensor, rows: int, group: str) -> tuple[Tensor, ...]:
    ranks, count = group_named(group).size(), torch.library.get_ctx().new_dynamic_size()
    empty = partial(ends.new_empty, dtype=torch.int64)
    return empty(2, ranks, device="cpu"), empty(count), empty(count, 1), ends.new_empty(len(ends) // ranks)


@_to_experts.register_fake
def _(tensors: list[Tensor], sizes: Tensor, group: str, count: int, *order: Tensor) -> list[Tensor]:
    return [each.new_empty(count, each.shape[1]) for each in tensors]


@_from_experts.register_fake
def _(
    tensors: list[Tensor], sizes: Tensor, group: str, pairs: Tensor, rows: Tensor, _: Tensor
) -> list[Tensor]:
    x, *others = tensors
    return [x.new_empty(len(rows), x.shape[1]), *(each.new_empty(len(pairs), 1) for each in others)]


def _keep_plan(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    # Not as saved tensors, or recomputation would go on until it had sent the results back again.
    ctx.plan, ctx.order, ctx.count = inputs[1:3], inputs[-3:], inputs[0][0].shape[0]


# Each exchange is the other's gradient.
_to_experts.register_autograd(
    lambda ctx, gradients: (_from_experts(gradients, *ctx.plan, *ctx.order), *[None] * 6),
    setup_context=_keep_plan,
)
_from_experts.register_autograd(
    lambda ctx, gradients: (_to_experts(gradients, *ctx.plan, ctx.count, *ctx.order), *[None] * 5),
    setup_context=_keep_plan,
)
