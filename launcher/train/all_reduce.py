"""Timing one collective, which shows that the ranks can reach each other, and how fast."""

import time

import torch
import torch.distributed as dist

from launcher.plan.bandwidth import AllReduce

_REPEATS = 4
_ELEMENTS = {"cuda": 2**26, "cpu": 2**18}
"""On a GPU, 256 MiB: about what the engines send for one block."""


def time_all_reduce(device: torch.device, group: dist.ProcessGroup | None) -> tuple[AllReduce, bool]:
    """The fastest of a few, since the first also connects the ranks, and whether each sum was right."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    values = torch.empty(_ELEMENTS[device.type], device=device)
    fastest_s, right = float("inf"), True
    for _ in range(_REPEATS):
        values.fill_(rank % 2 + 1)  # So that fp32 holds the sum of any number of ranks exactly.
        _finish(device)
        started = time.perf_counter()
        dist.all_reduce(values, group=group)
        _finish(device)
        fastest_s = min(fastest_s, time.perf_counter() - started)
        right &= bool((values == size + size // 2).all())
    measured = AllReduce(size, values.nbytes, fastest_s)
    del values
    torch.cuda.empty_cache()  # The model's tensors would be carved out of this block, and keep it.
    return measured, right


def checked_all_reduce(device: torch.device) -> AllReduce:
    """Over all ranks, before a run. One that cannot add up would train on wrong gradients."""
    measured, is_right = time_all_reduce(device, None)
    if not is_right:
        raise RuntimeError(
            f"An all-reduce gave rank {dist.get_rank()} wrong sums, so a GPU or a link is faulty. "
            "`pretrain doctor` checks them."
        )
    return measured


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
