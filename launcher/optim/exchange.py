"""Orthogonalise sharded matrices: each goes whole to one rank, and its result returns to every shard."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.core.slices import Shape
from launcher.core.torch_private import foreach_copy_
from launcher.optim.rounds import Round, stack_runs


@dataclass(frozen=True)
class Sharding:
    """How the ranks of one replica hold a matrix.

    Tensor or expert parallelism cuts it into panels. Rank `r` holds the next elements of the flattened panel
    `r % len(panels)`. Without either, the one panel is the matrix.
    """

    exchange: "Exchange"
    shape: Shape
    """That of a matrix, or of a stack of them."""
    counts: Sequence[int]
    """The number of elements on each rank."""
    panels: Sequence[int]
    """The panels' sizes along `dim`."""
    dim: int = 0
    at: int = 0
    """Where this rank's elements begin in its flattened master tensor."""

    def pieces(self, rank: int) -> list["Sharding"]:
        """Cut a large stack into runs of whole matrices, which can go to different ranks."""
        runs, step = stack_runs(self.shape), len(self.panels)
        if len(runs) == 1:
            return [self]
        size, firsts = math.prod(self.shape[1:]), [0, *itertools.accumulate(self.panels)]
        starts = [first * size for first in firsts[:-1]]  # Of each rank's elements, in the flattened stack.
        for count in self.counts[:-step]:
            starts.append(starts[-step] + count)

        def piece(run: range) -> Sharding:
            low, high, place = run.start * size, run.stop * size, rank % len(starts)
            counts = [_overlap(at, at + n, low, high) for at, n in zip(starts, self.counts, strict=True)]
            panels = [_overlap(*bounds, run.start, run.stop) for bounds in itertools.pairwise(firsts)]
            at = self.at + min(max(low - starts[place], 0), self.counts[place])
            return Sharding(self.exchange, (len(run), *self.shape[1:]), counts, panels, at=at)

        return list(map(piece, runs))

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].view(self.shape)
        shape, count = (*self.shape[: self.dim], -1, *self.shape[self.dim + 1 :]), len(self.panels)
        panels = [torch.cat(list(parts[first::count])).view(shape) for first in range(count)]
        return panels[0] if count == 1 else torch.cat(panels, self.dim)

    def split_into(self, parts: Sequence[Tensor], whole: Tensor) -> None:
        count = len(self.panels)
        for first, panel in enumerate(whole.split(list(self.panels), self.dim)):
            foreach_copy_(list(parts[first::count]), panel.reshape(-1).split(list(self.counts[first::count])))


def _overlap(start: int, stop: int, low: int, high: int) -> int:
    return max(0, min(stop, high) - max(start, low))


@dataclass(frozen=True)
class Exchange:
    """The ranks that share the work, and the type in which they do it. A replica's ranks are neighbours."""

    device: torch.device
    dtype: torch.dtype
    replicas: dist.ProcessGroup | None = None
    """The ranks that hold the same shards as this one. None if there are no others."""
    group: dist.ProcessGroup | None = None
    """All ranks that hold the matrices, if those are only a pipeline's stage."""

    def apply(
        self,
        function: Callable[[Tensor], Tensor],
        owned: Round,
        shardings: Sequence[Sharding],
        shards: Sequence[Tensor],
        then: Callable[[int, Tensor], None],
    ) -> None:
        """Call `then` with the index of each matrix in the round, and this rank's shard of its result."""
        size = len(owned) // (self.replicas.size() if self.replicas else 1)
        replica, place = divmod(dist.get_rank(self.group), size)
        by_replica = [
            [index for own in owned[first : first + size] for index in own]
            for first in range(0, len(owned), size)
        ]
        lengths = [[len(shards[index]) for index in indices] for indices in by_replica]
        # A row for each replica's matrices. This replica computes its own, and gathers the others.
        rows = torch.empty(len(lengths), max(map(sum, lengths)), dtype=self.dtype, device=self.device)
        sent = rows[replica, : sum(lengths[replica])]
        for part, index in zip(sent.split(lengths[replica]), by_replica[replica], strict=False):
            part.copy_(shards[index], non_blocking=True)

        mine = [shardings[index] for index in owned[dist.get_rank(self.group)]]
        sent_sizes, received_sizes = [0] * len(owned), [0] * len(owned)
        for other, rank in enumerate(range(replica * size, (replica + 1) * size)):
            sent_sizes[rank] = sum(
                sharding.counts[place] for sharding in map(shardings.__getitem__, owned[rank])
            )
            received_sizes[rank] = sum(sharding.counts[other] for sharding in mine)
        received = sent
        if size > 1:
            received = sent.new_empty(sum(math.prod(sharding.shape) for sharding in mine))
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.group)
        parts = received.split([sharding.counts[other] for other in range(size) for sharding in mine])
        for number, sharding in enumerate(mine):
            own = parts[number :: len(mine)]
            sharding.split_into(own, function(sharding.joined(own)))
        if size > 1:
            dist.all_to_all_single(sent, received, sent_sizes, received_sizes, self.group)
        if self.replicas and rows.numel():
            dist.all_gather_into_tensor(rows.view(-1), rows[replica], self.replicas)

        # With offloading, this is the round's one wait for the device.
        for row, indices, own_lengths in zip(rows.to(shards[0].device), by_replica, lengths, strict=True):
            for index, result in zip(indices, row[: sum(own_lengths)].split(own_lengths), strict=False):
                then(index, result)
