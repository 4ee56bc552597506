"""A model that is only ever run: a teacher, or a checkpoint that is being judged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from launcher import heartbeat
from launcher.engines.materialise import keeping_buffers, local_rows, materialise
from launcher.model.network import Network
from launcher.slices import WEIGHT, Slice

_PASSES_REMEMBERED = 1000


class Frozen:
    def __init__(
        self,
        network: Network,
        fill: Callable[[Slice], None],
        dtype: torch.dtype,
        device: torch.device,
        shards: int = 1,
    ) -> None:
        """With `shards`, groups of that many ranks share the blocks, and all must call it equally often.

        FSDP2 shards it beside either engine: it has no optimizer, which is all that tells the engines apart.
        """
        self.module = module = network.module.eval().requires_grad_(False)
        self._passes = 0
        with keeping_buffers(module, device):
            if shards > 1:
                materialise(module, dtype, torch.device("meta"))
                sizes = (dist.get_world_size() // shards, shards)
                mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicate", "shard"))["shard"]
                for unit in (*network.lone_modules, *network.blocks):
                    fully_shard(unit, mesh=mesh, reshard_after_forward=True)
                # The head stays gathered, because the fused loss uses it after this model has returned.
                fully_shard(module, mesh=mesh, reshard_after_forward=False)
                module.to_empty(device=device)
            else:
                materialise(module, dtype, device)
        for name, parameter in module.named_parameters():
            _fill(name, parameter, fill)
        with self.evaluating() as model:
            network.inspect(lambda tokens, readout: model(tokens.to(device), readout), True)

    def __call__(self, *inputs: Any) -> Any:
        self._passes += 1
        # FSDP2 lists each block that it runs until a backward pass, and none comes. Old ones lack the reset.
        if self._passes % _PASSES_REMEMBERED == 0 and (
            reset := getattr(self.module, "reset_iter_state", None)
        ):
            reset()
        with torch.no_grad():
            return self.module(*inputs)

    @contextmanager
    def evaluating(self) -> Iterator[Callable[..., Tensor]]:
        yield self


def _fill(name: str, parameter: nn.Parameter, fill: Callable[[Slice], None]) -> None:
    offset, rows = local_rows(parameter)
    if rows.numel():
        # Slices are fp32.
        values = torch.empty(rows.shape, dtype=torch.float32)
        fill(Slice(name, WEIGHT, offset, values))
        rows.copy_(values)
        heartbeat.advance()
