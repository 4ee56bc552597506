"""Taking a model off the meta device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.slices import Shape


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
