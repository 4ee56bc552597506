"""Keeping a rank on the cores of its GPU's socket, and with them its pinned memory.

torchrun's `numa_options` would serve one launcher only, needs numactl, and binds to however few of that
socket's cores a job was given.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from launcher.ranks import Ranks

SYSFS = Path("/sys")
CPUS_PER_RANK = 4
"""For the training thread, autograd's, NCCL's proxy, and those that read batches and write checkpoints."""


@contextmanager
def near_gpu(device: torch.device, ranks: Ranks) -> Iterator[None]:
    """Afterwards the process has its cores back, for the export or for a script that goes on."""
    if device.type != "cuda":
        yield
        return
    # torch's stubs lack these three fields.
    cards: list[Any] = [torch.cuda.get_device_properties(index) for index in range(ranks.local_size)]
    addresses = [f"{c.pci_domain_id:04x}:{c.pci_bus_id:02x}:{c.pci_device_id:02x}.0" for c in cards]
    with on_socket(addresses, ranks.local_rank):
        yield


@contextmanager
def on_socket(pci_addresses: Sequence[str], local_rank: int) -> Iterator[None]:
    """The addresses are those of the GPUs of all of this node's ranks."""
    allowed, threads = os.sched_getaffinity(0), torch.get_num_threads()
    sockets = [socket_cpus(address) for address in pci_addresses]
    near = choose_cpus(sockets, local_rank, allowed)
    if near == allowed:
        yield
        return
    _move_threads(allowed, near)
    torch.set_num_threads(min(threads, max(1, len(near) // sockets.count(sockets[local_rank]))))
    try:
        yield
    finally:
        _move_threads(near, allowed)
        torch.set_num_threads(threads)


def socket_cpus(pci_address: str) -> set[int]:
    """Empty where the kernel does not say, as in some containers and virtual machines."""
    try:
        # A device is local to a NUMA node, which may be a half or a quarter of its socket.
        local = _read_cpus(SYSFS / "bus/pci/devices" / pci_address / "local_cpulist")
        siblings = (SYSFS / f"devices/system/cpu/cpu{cpu}/topology/core_siblings_list" for cpu in local)
        return set().union(*map(_read_cpus, siblings))
    except (OSError, ValueError):
        return set()


def choose_cpus(sockets: Sequence[set[int]], local_rank: int, allowed: set[int]) -> set[int]:
    """The socket's part of `allowed`, or all of it if that part would starve the ranks that share it."""
    near, sharing = sockets[local_rank] & allowed, sockets.count(sockets[local_rank])
    return near if len(near) / sharing >= min(CPUS_PER_RANK, len(allowed) / len(sockets)) else allowed


def _read_cpus(path: Path) -> set[int]:
    """Such as 0-47,96-143."""
    spans = (part.split("-") for part in path.read_text().split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _move_threads(source: set[int], target: set[int]) -> None:
    """Affinity belongs to each thread. One that a library has placed elsewhere stays there."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It may have ended.
            if os.sched_getaffinity(int(thread.name)) == source:
                os.sched_setaffinity(int(thread.name), target)
