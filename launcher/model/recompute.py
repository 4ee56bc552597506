"""Activation checkpointing, applied to whole blocks from outside."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.attention.varlen  # Registers its operation.
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten._scaled_mm.default}
_ATTENTION = {
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.torch_attn._varlen_attn.default,
}


def recompute(blocks: Sequence[nn.Module], mode: str | float, *, keep_last_product: bool = True) -> None:
    """`mode` is `none`, `selective`, `full`, or the share of the blocks to recompute in full.

    Recomputing ends before a decoder block's last product, unless that is a custom autograd function, as
    under ZeRO-3. Tensor parallelism does not keep it, since it has the whole sequence there.
    """
    if mode == "selective":
        for block in blocks:
            products = sum(isinstance(module, nn.Linear) for module in block.modules())
            contexts = partial(_selective_contexts, None if keep_last_product else products)
            block.forward = _checkpointed(block.forward, context_fn=contexts)
        return
    share = {"none": 0.0, "full": 1.0}[mode] if isinstance(mode, str) else mode
    # The first blocks: they are recomputed last, when the others' activations have been freed.
    for block in blocks[: round(share * len(blocks))]:
        block.forward = _checkpointed(block.forward)


def _checkpointed(forward: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    def run(*inputs: Any, **named: Any) -> Tensor:
        # torch replays dropout's random numbers only on the devices of the tensors that it is passed.
        tensors = [value for value in named.values() if isinstance(value, Tensor)]

        def call(*given: Any) -> Tensor:
            return forward(*given[: len(inputs)], **named)

        out: Tensor = checkpoint(call, *inputs, *tensors, use_reentrant=False, **options)
        return out

    return run


def _selective_contexts(spared: int | None) -> Any:
    return create_selective_checkpoint_contexts(partial(_keep_or_recompute, {True: 0, False: 0}, spared))


def _keep_or_recompute(
    products: dict[bool, int], spared: int | None, ctx: Any, op: Any, *_: Any, **__: Any
) -> CheckpointPolicy:
    """Keep attention's output and every second matrix product but `spared`. `products` counts each pass's."""
    keep = op in _ATTENTION
    if op in _PRODUCTS:
        products[ctx.is_recompute] += 1
        keep = products[ctx.is_recompute] % 2 == 1 and products[ctx.is_recompute] != spared
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE
