"""A built model as engines and losses see it, whoever wrote it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from launcher.core.slices import Shape
from launcher.recipe.shape import ParameterSpec

HeadFn = Callable[[Tensor, Tensor | None], Tensor]
"""Turns the last hidden states and the head's weight into a loss, scores or logits.

A model whose logits are more than that product passes the logits, and None.
"""
HostTokens = NDArray[np.int64] | None
"""A copy of the tokens, in which to find documents without waiting for the device.

It is no tensor, because FSDP2 moves every tensor among the inputs to the device.
"""


def logits_of(hidden: Tensor, weight: Tensor | None) -> Tensor:
    return hidden if weight is None else F.linear(hidden, weight)


@dataclass(frozen=True)
class ModelParts:
    module: nn.Module
    """Called with tokens, a `HeadFn` and, in training, the weight of their mean and `HostTokens`."""
    blocks: Sequence[nn.Module]
    """Each is recomputed, compiled and gathered as a whole."""
    lone_modules: Sequence[nn.Module] = ()
    """Others whose weights are needed only while they run."""
    offsets: Mapping[str, Shape] = field(default_factory=dict)
    """Of the parameters that tensor parallelism has cut: where this rank's box begins."""
    is_decoder: bool = True
    """Whether it is our own decoder."""
    inspect: Callable[[Callable[..., Tensor], bool], None] = lambda model, may_fuse: None
    """For when the weights are filled: with the model as an engine evaluates it, and whether to fuse."""


def describe_parameters(module: nn.Module, unused: Container[str] = ()) -> dict[str, ParameterSpec]:
    """For another author's module, where only the number of dimensions tells a weight from a norm or bias."""
    return {
        name: ParameterSpec(
            tuple(each.shape), "hidden" if each.ndim > 1 else "norm", "own", is_used=name not in unused
        )
        for name, each in module.named_parameters()
    }
