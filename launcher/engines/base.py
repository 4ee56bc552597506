"""The interface of an engine, and what both need to take a model off the meta device."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.core.slices import Shape, Slice
from launcher.model.parts import ModelParts
from launcher.parallel.mesh import Meshes

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""Of the working weights. fp8 casts bf16 tensors as it goes."""


class Engine(Protocol):
    """Shards a model and its optimizer. Every method but `replicas` and `slices` is collective."""

    model: ModelParts
    meshes: Meshes
    streams: bool
    """Whether a slice's data lasts only until the next slice is asked for."""

    def replicas(self, name: str) -> tuple[int, int]:
        """This rank's index among those that hold the same slices of a parameter, and their number."""

    def forward_backward(self, *inputs: Any, last: bool) -> Tensor:
        """Run a micro-batch and return its loss. Add its gradient, averaged over ranks, in fp32."""

    def optimizer_step(
        self, lr: float, clip: float | None, loss_scale: float, skip_above: float = math.inf
    ) -> Tensor:
        """Unscale and clip the gradient, step, and return the gradient's norm before clipping.

        The norm is the same on every rank. The step is skipped unless it is below `skip_above`.
        """

    def evaluating(self) -> AbstractContextManager[Callable[..., Tensor]]:
        """The model, with no dropout and no gradients. All ranks must call it equally often."""

    def slices(self) -> Iterator[Slice]:
        """This rank's part of the fp32 master weights and of the optimizer's state, to read."""

    def fill(self, fill: Callable[[Slice], None], optimizer_steps: int) -> None:
        """Let `fill` overwrite each slice, then refresh the working weights from the masters."""

    def close(self) -> None:
        """Remove what the engine keeps outside the process."""


def materialise(
    model: nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    then: Callable[[nn.Module], object] | None = None,
) -> None:
    """Tied weights stay tied. `then` gets each module that has parameters, after those inside it."""
    real: dict[nn.Parameter, nn.Parameter] = {}

    def visit(module: nn.Module) -> None:
        own = list(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, meta in own:
            if meta not in real:
                real[meta] = nn.Parameter(
                    torch.zeros(meta.shape, dtype=dtype, device=device), meta.requires_grad
                )
                real[real[meta]] = real[meta]
            setattr(module, name, real[meta])
        if own and then:
            then(module)

    model.apply(visit)


@contextmanager
def keeping_buffers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """`to_empty` would wipe them, and DeepSpeed would round RoPE's frequencies to 16 bits."""
    kept = [
        (module, name, buffer.to(device, copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    yield
    for module, name, buffer in kept:
        setattr(module, name, buffer)


def local_rows(parameter: Tensor) -> tuple[Shape, Tensor]:
    """Where this rank's rows of a parameter begin, and a plain view of them."""
    if not isinstance(parameter, DTensor):
        return (0,) * parameter.ndim, parameter.detach()
    mesh = parameter.device_mesh
    shard, shards = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
    with torch.no_grad():
        # FSDP2 deals out rows as torch.chunk does, so the last ranks may get fewer, or none.
        return (
            shard * -(-len(parameter) // shards),
            *(0,) * (parameter.ndim - 1),
        ), parameter.to_local().detach()
