"""What the training loop asks of an engine."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from launcher.model.network import Network
from launcher.slices import Slice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""Of the working weights. fp8 casts bf16 tensors as it goes."""


class Engine(Protocol):
    """Shards a model and its optimizer. Every method but `slices` is collective."""

    network: Network
    replica: tuple[int, int]
    """This rank's index among those that hold the same slices, and how many they are."""
    streams: bool
    """Whether a slice's data lasts only until the next slice is asked for."""

    def accumulate(self, *inputs: Any, last: bool) -> Tensor:
        """Run the model, which returns a loss, and add its gradient, averaged over ranks, in fp32."""

    def update(self, lr: float, clip: float | None, loss_scale: float, spike: float = math.inf) -> Tensor:
        """Unscale and clip the gradient, step, and return the gradient's norm before clipping.

        The norm is the same on every rank. Unless it is below `spike`, weights and optimizer are untouched.
        """

    def evaluating(self) -> AbstractContextManager[Callable[..., Tensor]]:
        """The model, with no dropout and no gradients. All ranks must call it equally often."""

    def slices(self) -> Iterator[Slice]:
        """This rank's part of the fp32 master weights and of the optimizer's state, to read."""

    def fill(self, fill: Callable[[Slice], None], optimizer_steps: int) -> None:
        """Let `fill` overwrite each slice, then refresh the working weights from the masters."""

    def close(self) -> None:
        """Remove what the engine keeps outside the process."""
