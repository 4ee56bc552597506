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
    sizes, by_expert, by_rank, ends = _plan_exchange(order.ends, order.pairs.shape[0], group)
    route = [sizes, by_expert, by_rank, order.pairs, order.rows, order.ends]
    tokens, own_weights = _to_experts([x, weights.view(-1, 1)], route, group)
    results = experts(tokens, own_weights, Order.of_sorted(tokens.shape[0], ends))
    out: Tensor = _from_experts([results], route, group)[0]
    return out


@torch.library.custom_op("pretrain::plan_exchange", mutates_args=())
def _plan_exchange(ends: Tensor, rows: int, group: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tell each rank how many rows its experts get.

    Returns the numbers of rows to send to and to receive from each rank, on the host; the order that sorts
    the received rows by expert, and the one that undoes that; and where each of this rank's experts ends.
    """
    ranks, counts = group_named(group).size(), ends.diff(prepend=ends.new_zeros(1))
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts, group=group_named(group))
    sizes = rows_by_rank(torch.stack([counts, received]), ranks, rows)
    assert sizes[0].sum() == rows, "tokens would be dropped"
    experts = torch.arange(len(counts) // ranks, device=counts.device).repeat(ranks)
    chosen = experts.repeat_interleave(received, output_size=int(sizes[1].sum()))
    own = Order.of(chosen, received.view(ranks, -1).sum(0))
    return sizes, own.pairs, own.rows, own.ends


def rows_by_rank(counts: Tensor, ranks: int, rows: int) -> Tensor:
    """Wait for the device. The tests' stand-in GPU computes nothing, and makes up sizes from `rows`."""
    return counts.view(2, ranks, -1).sum(2).cpu()


@torch.library.custom_op("pretrain::to_experts", mutates_args=())
def _to_experts(tensors: list[Tensor], route: list[Tensor], group: str) -> list[Tensor]:
    """Send the tokens, and any value of each pair, to the experts' ranks. Sort what arrives by expert."""
    (x, *others), (sizes, by_expert, _, pairs, rows, ends) = tensors, route
    sent, received = sizes.tolist()
    exchange = partial(_all_to_all, sent, received, group)
    tokens = exchange(Order(pairs, rows, ends).spread(x)).index_select(0, by_expert)
    return [tokens, *(exchange(each[pairs])[by_expert] for each in others)]


@torch.library.custom_op("pretrain::from_experts", mutates_args=())
def _from_experts(tensors: list[Tensor], route: list[Tensor], group: str) -> list[Tensor]:
    """Send rows back. Return each token's sum of the first tensor, and each pair's value of any other."""
    sizes, _, by_rank, pairs, rows, ends = route
    received, sent = sizes.tolist()
    x, *others = (_all_to_all(sent, received, group, each.index_select(0, by_rank)) for each in tensors)
    return [Order(pairs, rows, ends).collect(x), *(each[rows.view(-1)] for each in others)]


def _all_to_all(sent: list[int], received: list[int], group: str, rows: Tensor) -> Tensor:
    out = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group_named(group))
    return out


@_plan_exchange.register_fake
def _(ends: Tensor, rows: int, group: str) -> tuple[Tensor, ...]:
    ranks, count = group_named(group).size(), torch.library.get_ctx().new_dynamic_size()
    empty = partial(ends.new_empty, dtype=torch.int64)
    return empty(2, ranks, device="cpu"), empty(count), empty(count), ends.new_empty(len(ends) // ranks)


@_to_experts.register_fake
def _(tensors: list[Tensor], route: list[Tensor], group: str) -> list[Tensor]:
    _, by_expert, *_ = route
    return [each.new_empty(by_expert.shape[0], each.shape[1]) for each in tensors]


@_from_experts.register_fake
def _(tensors: list[Tensor], route: list[Tensor], group: str) -> list[Tensor]:
    (x, *others), (*_, pairs, rows, _) = tensors, route
    return [x.new_empty(len(rows), x.shape[1]), *(each.new_empty(len(pairs), 1) for each in others)]


def _keep_route(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    # Not as saved tensors, or recomputation would go on until it had sent the results back again.
    _, ctx.route, ctx.group = inputs


def _backward(opposite: Any, ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    return opposite(gradients, ctx.route, ctx.group), [None] * len(ctx.route), None


_to_experts.register_autograd(partial(_backward, _from_experts), setup_context=_keep_route)
_from_experts.register_autograd(partial(_backward, _to_experts), setup_context=_keep_route)
