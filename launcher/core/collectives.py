"""Exchange small values and errors between ranks as JSON. torch's object collectives would use pickle."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from launcher.core import errors
from launcher.core.errors import DamagedCheckpoint, PretrainError, SettingError, TransientError

log = logging.getLogger(__name__)

_ERRORS: dict[str, type[PretrainError]] = {
    kind.__name__: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, PretrainError)
}
"""The classes that an error keeps on its way to other ranks. A subclass arrives as the nearest of these."""


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def all_gather_json(value: Any, group: ProcessGroup | None) -> list[Any]:
    """Return every rank's value, in rank order. No group means that this process is alone."""
    payload = json.dumps(value).encode()
    if group is None:
        return [json.loads(payload)]
    longest = torch.tensor([len(payload)], device=_device_of(group))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
    mine = _padded(payload, int(longest), group)
    gathered = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(gathered, mine, group=group)
    return [json.loads(theirs.cpu().numpy().tobytes()) for theirs in gathered]


def on_all_ranks(action: Callable[[], Any], group: ProcessGroup | None) -> list[Any]:
    """Run `action` everywhere and gather the results. If it fails anywhere, all raise the same error."""
    cause = None
    try:
        outcome = {"result": action()}
    except Exception as error:
        cause = error
        outcome = _describe(error, rank_in(group))
    outcomes = all_gather_json(outcome, group)
    if failures := [_rebuild(**theirs) for theirs in outcomes if "error" in theirs]:
        # Damage lets a resume go on to an older checkpoint, so any other failure comes first.
        raise min(failures, key=lambda error: isinstance(error, DamagedCheckpoint)) from cause
    return [theirs["result"] for theirs in outcomes]


def on_rank_zero(action: Callable[[], Any], group: ProcessGroup | None) -> Any:
    """Run `action` on rank 0. Every rank gets its result, or its error."""
    payload = bytearray()

    def run() -> int:
        if rank_in(group) == 0:
            payload.extend(json.dumps(action()).encode())
        return len(payload)

    # Only the size is gathered. A gather pads all values to the longest, so a list of 4,096 shards' names
    # would take 600 MB on each rank.
    size = on_all_ranks(run, group)[0]
    if group is None:
        return json.loads(payload)
    shared = _padded(payload, size, group)
    dist.broadcast(shared, group=group, group_src=0)
    return json.loads(shared.cpu().numpy().tobytes())


def _device_of(group: ProcessGroup) -> str:
    return "cuda" if dist.get_backend(group) == "nccl" else "cpu"


def _padded(payload: bytes | bytearray, size: int, group: ProcessGroup) -> torch.Tensor:
    """JSON ignores the spaces that bring every rank's payload to one size."""
    return torch.frombuffer(bytearray(payload.ljust(size)), dtype=torch.uint8).to(_device_of(group))


def _describe(error: Exception, rank: int) -> dict[str, Any]:
    if isinstance(error, DamagedCheckpoint | SettingError):
        arguments = [str(argument) for argument in error.args]
    elif isinstance(error, PretrainError):
        arguments = [str(error)]
    else:
        log.error("Unexpected error on rank %d", rank, exc_info=error)
        # A crash, which a supervisor restarts as it would if the exception had ended the rank.
        return {"error": TransientError.__name__, "arguments": [f"Rank {rank} failed: {error!r}"]}
    nearest = next(kind for kind in type(error).__mro__ if kind in _ERRORS.values())
    return {"error": nearest.__name__, "arguments": arguments}


def _rebuild(error: str, arguments: list[str]) -> PretrainError:
    if error == DamagedCheckpoint.__name__:
        return DamagedCheckpoint(Path(arguments[0]), arguments[1])
    return _ERRORS[error](*arguments)
