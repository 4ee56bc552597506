"""The `Engine` interface, and helpers that take a model off the meta device."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.core.slices import WEIGHT, Shape, Slice
from launcher.model.parts import ModelParts
from launcher.optim.build import ShardedOptimizer
from launcher.parallel.mesh import Meshes

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""The dtype of the working weights for each precision. fp8 casts bf16 tensors on the fly."""
MUON_DTYPES = DTYPES | {"fp16": torch.bfloat16}
"""The dtype in which Muon iterates. A raw gradient's squares would underflow fp16."""
Observer = Callable[[str, Tensor, Tensor | None], None]
"""Takes a parameter's name, a shard of its master weight, and that shard's loss-scaled gradient."""


class Engine(Protocol):
    """Shards a model and its optimizer. Every method but `replicas` and `slices` is collective."""

    model: ModelParts
    meshes: Meshes
    optimizer: ShardedOptimizer
    slices_are_transient: bool
    """Whether a slice's data is valid only until the next slice is requested."""

    def replicas(self, name: str) -> tuple[int, int]:
        """Return this rank's index among the replicas of its shard of a parameter, and their count."""

    def forward_backward(self, *inputs: Any, last: bool) -> Tensor:
        """Run a micro-batch and return its loss. Add its gradient, averaged over ranks, in fp32.

        A pipeline runs them all with the `last`, and returns the sum then.
        """

    def optimizer_step(
        self,
        lr: float,
        clip: float | None,
        loss_scale: float,
        skip_above: float = math.inf,
        observe: Observer | None = None,
    ) -> Tensor:
        """Unscale and clip the gradient, step, and return the gradient's norm before clipping.

        The norm is the same on every rank. The step is skipped unless it is below `skip_above`.
        `observe` sees this rank's shards first. DeepSpeed shows none if the gradient is not finite.
        """

    def evaluating(self) -> AbstractContextManager[Callable[..., Tensor]]:
        """Yield the model in eval mode, without gradients. All ranks must call it equally often."""

    def slices(self) -> Iterator[Slice]:
        """Yield this rank's fp32 master weights, optimizer state and routers' biases, read-only."""

    def fill(self, fill: Callable[[Slice], None], optimizer_steps: int) -> None:
        """Let `fill` overwrite each slice, then refresh the working weights from the masters."""

    def close(self) -> None:
        """Release what the engine holds outside the process, such as NVMe swap files."""


def bias_slices(model: ModelParts) -> Iterator[Slice]:
    for name in model.biases:
        yield Slice(name, WEIGHT, (0,), model.module.get_buffer(name))


def materialise(
    model: nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    then: Callable[[nn.Module], object] | None = None,
) -> None:
    """Replace meta parameters with zeros on `device`. Tied weights stay tied.

    `then` is called with each module that has parameters, children first.
    """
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
    """Restore the buffers on exit.

    `to_empty` wipes them, and DeepSpeed rounds RoPE's frequencies to 16 bits.
    """
    kept = [
        (module, name, buffer.to(device, copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    yield
    for module, name, buffer in kept:
        setattr(module, name, buffer)


def local_rows(parameter: Tensor) -> tuple[Shape, Tensor]:
    """Return the offset of this rank's shard of a parameter, and the shard as a plain tensor."""
    if not isinstance(parameter, DTensor):
        return (0,) * parameter.ndim, parameter.detach()
    mesh = parameter.device_mesh
    shard, shards = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
    with torch.no_grad():
        # FSDP2 splits rows as torch.chunk does, so the last ranks may get fewer, or none.
        first_row = shard * -(-len(parameter) // shards)
        return (first_row, *(0,) * (parameter.ndim - 1)), parameter.to_local().detach()
