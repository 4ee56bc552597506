"""Several tensors in one collective, which runs beside the kernels that are queued after it.

Every buffer is allocated on the computing stream, and is held until that stream has been told to wait
for the collective. So its memory is then free for the very next kernel, however far the host has run
ahead. Memory that two streams share is not: the allocator keeps it until the device has caught up.

torch's `_chunk_cat` and `_foreach_copy_` are private. FSDP2 packs its own messages with them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Gather:
    """Flat tensors, from the equal shard that each rank has of them. The shards may be in pinned memory."""

    def __init__(self, shards: Sequence[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
        self._shares = [len(shard) for shard in shards]
        self._rows = torch.empty(group.size(), sum(self._shares), dtype=shards[0].dtype, device=device)
        self._backend, self._stream = torch.get_device_module(device), _packing_stream(device)
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            own = self._rows[group.rank()]
            torch._foreach_copy_(own.split(self._shares), list(shards), non_blocking=True)
            self._work = None
            if group.size() > 1:
                self._work = dist.all_gather_into_tensor(self._rows.view(-1), own, group, async_op=True)

    def wait(self) -> None:
        """On a GPU it is the computing stream that waits, and not the host."""
        if self._work:
            self._work.wait()
        self._backend.current_stream().wait_stream(self._stream)

    def unpacked(self) -> list[Tensor]:
        """After `wait`. Each ends with its last shard's padding."""
        if len(self._shares) == 1:
            return [self._rows.view(-1)]
        wholes = [self._rows.new_empty(len(self._rows), share) for share in self._shares]
        torch.split_with_sizes_copy(self._rows, self._shares, dim=1, out=wholes)
        return [whole.view(-1) for whole in wholes]


class ReduceScatter:
    """This rank's shard of each gradient's mean over the ranks, summed in fp32."""

    def __init__(self, gradients: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        self._ranks = group.size()
        self._shares = [-(-gradient.numel() // self._ranks) for gradient in gradients]
        # One pass pads the gradients, orders them by rank and casts them.
        self._rows = gradients[0].new_empty(self._ranks, sum(self._shares), dtype=torch.float32)
        torch._chunk_cat([each.reshape(-1) for each in gradients], 0, self._ranks, out=self._rows)
        self._own = self._rows[group.rank()]
        self._work = dist.reduce_scatter_tensor(self._own, self._rows.view(-1), group=group, async_op=True)

    def shards(self) -> Sequence[Tensor]:
        """They are padded with zeros. On a GPU it is the computing stream that waits, and not the host."""
        self._work.wait()
        shards: Sequence[Tensor] = self._own.div_(self._ranks).split(self._shares)
        return shards


@cache
def _packing_stream(device: torch.device) -> Any:
    """Copies from the host run here, beside the kernels."""
    return torch.get_device_module(device).Stream()
