"""Wait for the next batch. With data in a bucket the ranks wait together, and so can stop in an outage."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from launcher.core.errors import TransientError
from launcher.data import read_ahead
from launcher.data.loader import Batch
from launcher.parallel.mesh import DistributedContext

POLL_S = 1.0
"""How often a rank that lacks its batch votes."""
_GRACE_S = 60.0
"""Lets a read that gives up on an outage name its cause first."""


class StoppedWaiting(Exception):
    """The run was asked to stop before every rank had its next batch."""


class BatchWait:
    def __init__(
        self, world: DistributedContext, may_stop: Callable[[], bool], timeout_s: float, *, together: bool
    ) -> None:
        self._world, self._may_stop, self._together = world, may_stop, together
        self._timeout_s = max(timeout_s, read_ahead.PATIENCE_S + _GRACE_S)

    def take(self, loader: Iterator[Batch | None]) -> tuple[Batch, float]:
        """Return the next batch, and how long this rank waited for its own part of it."""
        started, batch = time.perf_counter(), None
        while True:
            if batch is None:
                batch, waited_s = next(loader), time.perf_counter() - started
            is_any_missing = self._together and self._vote(batch is None, waited_s)
            if batch is not None and not is_any_missing:
                return batch, waited_s

    def _vote(self, is_missing: bool, waited_s: float) -> bool:
        """Return whether any rank still lacks its batch. All ranks raise alike."""
        # A rank whose read hangs still votes, so no collective would ever time out.
        is_stuck = is_missing and waited_s > self._timeout_s
        votes = self._world.put(torch.tensor([is_missing, is_stuck, self._may_stop()], dtype=torch.int32))
        dist.all_reduce(votes)
        waiting, stuck, stopping = votes.tolist()
        if waiting and stopping:
            raise StoppedWaiting
        if stuck:
            raise TransientError(
                f"{stuck} rank(s) got no batch in {self._timeout_s:.0f} s. Check their access to the data."
            )
        return bool(waiting)
