"""The interface through which engines and losses use a built model, built-in or external."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from launcher.core.slices import Shape
from launcher.recipe.shape import ParameterSpec

HeadFn = Callable[[Tensor, Tensor | None], Tensor]
"""Maps the last hidden states and the head's weight to a loss, scores or logits.

A model whose logits are more than that matmul passes the logits, and None.
"""
HostTokens = NDArray[np.int64] | None
"""A host copy of the tokens, in which to find documents without a device sync.

It is not a tensor, because FSDP2 moves every tensor input to the device.
"""


def logits_of(hidden: Tensor, weight: Tensor | None) -> Tensor:
    return hidden if weight is None else F.linear(hidden, weight)


@dataclass(frozen=True)
class ModelParts:
    module: nn.Module
    """Takes tokens, a `HeadFn` and, in training, the scale of any auxiliary loss and `HostTokens`."""
    blocks: Sequence[nn.Module]
    """The transformer blocks. Each is recomputed, compiled and gathered as a whole."""
    extra_units: Sequence[nn.Module] = ()
    """Other modules to shard separately, because their weights are needed only while they run."""
    offsets: Mapping[str, Shape] = field(default_factory=dict)
    """The offset of this rank's part of each parameter that tensor or expert parallelism splits."""
    experts: Collection[str] = ()
    """The stacks of experts, if they are sharded over other ranks than the rest."""
    biases: Collection[str] = ()
    """The buffers that are part of the training state. They are fp32, and equal on all ranks."""
    stages: Sequence[nn.Module] = ()
    """In a pipeline, this rank's stages. `blocks`, `extra_units` and `biases` are then only theirs."""
    is_decoder: bool = True
    """Whether it is the built-in decoder."""
    inspect: Callable[[Callable[..., Tensor], bool], None] = lambda model, may_fuse: None
    """Checks the model once its weights are filled.

    Takes it in eval mode, and whether to try a fused loss.
    """


def describe_parameters(
    module: nn.Module, unused: Container[str] = (), blocks: Sequence[nn.Module] = ()
) -> dict[str, ParameterSpec]:
    """Describe an external model's parameters. Only `ndim` tells a weight from a norm or a bias."""
    projections = {id(each) for block in blocks for each in _projections(block)}
    return {
        name: ParameterSpec(
            tuple(each.shape),
            "hidden" if id(each) in projections else "other" if each.ndim > 1 else "norm",
            "own",
            is_used=name not in unused,
        )
        for name, each in module.named_parameters()
    }


def _projections(block: nn.Module) -> Iterator[Tensor]:
    """Yield the weights of a block's linear layers and its stacks of experts, but not those of routers."""
    for name, parameter in block.named_parameters():
        path = name.rpartition(".")[0]
        owner, parent = block.get_submodule(path), block.get_submodule(path.rpartition(".")[0])
        if parameter.ndim == 3:
            is_projection = not isinstance(owner, nn.Conv1d) and min(parameter.shape) > 1
        else:  # GPT-2's Conv1D is a linear layer.
            is_linear = (
                isinstance(owner, nn.Linear | nn.MultiheadAttention) or type(owner).__name__ == "Conv1D"
            )
            is_router = "router" in name or len(parameter) in _router_widths(parent)
            is_projection = parameter.ndim == 2 and is_linear and not is_router
        if is_projection:
            yield parameter


def _router_widths(parent: nn.Module) -> set[int]:
    """Return the output widths of a layer that scores the experts beside it, or gates a shared one."""
    if not isinstance(experts := getattr(parent, "experts", None), nn.Module):
        return set()
    stacked = (len(each) for each in experts.parameters() if each.ndim == 3)
    return {1, next(stacked, len(list(experts.children())))}
