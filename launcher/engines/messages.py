"""Several tensors in one collective, which runs beside the kernels that are queued after it.

Every buffer is allocated on the computing stream, and is held until that stream has been told to wait
for the collective. So its memory is then free for the very next kernel, however far the host has run
ahead. Memory that two streams share is not: the allocator keeps it until the device has caught up.

torch's `_chunk_cat` and `_foreach_copy_` are private. FSDP2 packs its own messages with them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNED_ELEMENTS = 128
"""cuBLAS's fastest kernels need a matrix to start at a multiple of 256 bytes."""


class Gather:
    """Flat tensors, from the equal shard that each rank has of them.

    The shards are of one type, and may be in pinned memory.
    """

    def __init__(self, shards: Sequence[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
        self._shares = [len(shard) for shard in shards]
        self._rows = torch.empty(group.size(), sum(self._shares), dtype=shards[0].dtype, device=device)
        self._backend, self._stream = torch.get_device_module(device), _side_stream(device, "gather")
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
        # In one allocation: many small ones would cut up the blocks that activations have left.
        ranks = len(self._rows)
        rooms = [-(-ranks * share // _ALIGNED_ELEMENTS) * _ALIGNED_ELEMENTS for share in self._shares]
        parts = self._rows.new_empty(sum(rooms)).split(rooms)
        wholes = [part[: ranks * share] for part, share in zip(parts, self._shares, strict=True)]
        torch.split_with_sizes_copy(
            self._rows, self._shares, 1, out=[each.view(ranks, -1) for each in wholes]
        )
        return wholes


class ReduceScatter:
    """Gives `take` this rank's shard of each gradient's mean over the ranks, summed in fp32.

    The shards are padded with zeros. On a GPU, what `take` queues runs beside the kernels too.
    """

    def __init__(
        self, gradients: Sequence[Tensor], group: dist.ProcessGroup, take: Callable[[Sequence[Tensor]], None]
    ) -> None:
        self._ranks, self._take, device = group.size(), take, gradients[0].device
        self._backend, self._stream = torch.get_device_module(device), _side_stream(device, "reduce")
        flats = [each.reshape(-1) for each in gradients]
        if self._ranks == 1:
            self._work, self._shards = None, flats
        else:
            rows = _rows_by_rank(flats, self._ranks)
            self._own = rows[group.rank()]
            self._shards = self._own.split([-(-len(each) // self._ranks) for each in flats])
            self._work = dist.reduce_scatter_tensor(self._own, rows.view(-1), group=group, async_op=True)
        self._is_queued = device.type == "cuda"
        if self._is_queued:
            self._stream.wait_stream(self._backend.current_stream())
            with self._backend.stream(self._stream):
                self._finish()

    def wait(self) -> None:
        """On a GPU it is the computing stream that waits, and not the host."""
        if self._is_queued:
            self._backend.current_stream().wait_stream(self._stream)
        else:
            self._finish()

    def _finish(self) -> None:
        if self._work:
            self._work.wait()
            self._own.div_(self._ranks)
        self._take(self._shards)


def _rows_by_rank(flats: list[Tensor], ranks: int) -> Tensor:
    """One pass pads the tensors, orders them by rank and casts them to fp32."""
    rows = flats[0].new_empty(ranks, sum(-(-len(each) // ranks) for each in flats), dtype=torch.float32)
    if len({each.dtype for each in flats}) > 1:  # Some of transformers' models keep a few weights in fp32.
        flats = [each.float() for each in flats]
    torch._chunk_cat(flats, 0, ranks, out=rows)
    return rows


@cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    """Copies from and to the host run here, beside the kernels."""
    return torch.get_device_module(device).Stream()
