"""What engines and objectives need of a model, whoever wrote it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from launcher.core.slices import Shape
from launcher.parallel.mesh import Meshes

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
    """Called with tokens, a readout and, in training, the weight of their mean and `HostTokens`."""
    blocks: Sequence[nn.Module]
    """Each is recomputed, compiled and gathered as a whole."""
    lone_modules: Sequence[nn.Module] = ()
    """Others whose weights are needed only while they run."""
    split: Meshes = field(default_factory=Meshes)
    offsets: Mapping[str, Shape] = field(default_factory=dict)
    """Of the parameters that tensor parallelism has cut: where this rank's box begins."""
    unused: Sequence[str] = ()
    """Parameters that text never reaches, such as those of an image encoder."""
    is_ours: bool = True
    inspect: Callable[[Callable[..., Tensor], bool], None] = lambda model, may_fuse: None
    """For when the weights are filled: with the model as an engine evaluates it, and whether to fuse."""
