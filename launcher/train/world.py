"""This rank's device and its connection to the others: NCCL on GPUs, gloo on CPUs."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from launcher import heartbeat
from launcher.driver import Driver, cure, has_kernels, needs, read_driver
from launcher.errors import InputError, MissingGpu, SettingError
from launcher.ranks import Ranks, this_host
from launcher.recipe.schema import Train
from launcher.train.affinity import near_gpu
from launcher.train.onednn import prefer_onednn

# Compiling, loading and saving can each keep one rank busy for long while the others wait.
_LEAST_TIMEOUT_S = 3600
_meetings = itertools.count()
_LEAST_CAPABILITY = {"bf16": (8, 0), "fp8": (8, 9)}


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    host_group: dist.ProcessGroup | None
    """gloo, for the training thread's small agreements."""
    saver_group: dist.ProcessGroup | None
    """gloo, for the checkpoint writer's thread alone."""

    @classmethod
    def alone(cls, device: torch.device) -> "World":
        """One process that has joined no group."""
        return cls(0, 1, device, None, None)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start copying a tensor from the host to this rank's device."""
        if self.device.type == "cpu":
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def report_progress(self) -> None:
        """Tell the watchdog when the device has done the work queued so far. This does not wait for it."""
        if self.device.type == "cpu":
            heartbeat.advance()
            return
        event = torch.cuda.Event()
        event.record()
        heartbeat.advance_when(partial(_is_done, event, self.device))


def _is_done(event: torch.cuda.Event, device: torch.device) -> bool:
    try:
        # The current device is per thread. Left at 0, every rank could open a context on the first GPU.
        torch.cuda.set_device(device)
        return bool(event.query())
    except RuntimeError:
        return False  # The device has failed, which the training thread reports.


def choose_device(train: Train, ranks: Ranks) -> torch.device:
    if train.device == "cpu":
        return torch.device("cpu")
    if not _cuda_starts():
        driver = read_driver()
        # NVML, by which torch counts them, lists GPUs whatever the driver's age.
        has_gpus = _gpus_granted() or torch.cuda.device_count() or (driver and driver.cards)
        if train.device == "auto" and not has_gpus:
            return torch.device("cpu")
        raise _why_no_gpu(
            "train.device is cuda" if train.device == "cuda" else "This job was given GPUs", driver
        )
    if ranks.local_size > torch.cuda.device_count():
        raise MissingGpu(
            f"{ranks.local_size} ranks were started on a node with {torch.cuda.device_count()} visible GPUs. "
            "Start one rank per GPU, and let each see all of the node's GPUs. "
            "If one has gone missing, check nvidia-smi."
        )
    device = torch.device("cuda", ranks.local_rank)
    capability = torch.cuda.get_device_capability(device)
    if torch.version.cuda and not has_kernels(torch.cuda.get_arch_list(), capability):
        problem = (
            f"{_this_torch()} has no kernels for the {torch.cuda.get_device_name(device)} on {this_host()}"
        )
        raise InputError(f"{problem}. {cure(read_driver(), torch.__version__)}")
    if capability < _LEAST_CAPABILITY.get(train.precision, (0, 0)):
        name, instead = torch.cuda.get_device_name(device), "bf16" if capability >= (8, 0) else "fp16"
        raise SettingError(
            "train.precision", f"train.precision is {train.precision}, which a {name} lacks. Use {instead}."
        )
    return device


def _cuda_starts() -> bool:
    """Under DeepSpeed's launcher, `is_available` asks only NVML, which lists GPUs that CUDA cannot use."""
    if (available := torch.cuda.is_available()) and torch.backends.cuda.is_built():
        try:
            torch.cuda.init()
        except RuntimeError:
            return False
    return available


def _why_no_gpu(asked: str, driver: Driver | None) -> InputError:
    """Only MissingGpu makes a supervisor turn to other nodes, which have the same software."""
    build, problem = torch.version.cuda, f"{asked}, but {_this_torch()} cannot use any"
    instead = "To train without GPUs, set train.device: cpu."
    if build is None and not torch.version.hip:
        return SettingError("train.device", f"{problem}. {cure(driver, torch.__version__)} {instead}")
    if build and driver and driver.is_too_old_for(build):
        has = f"that of {this_host()} supports only CUDA {driver.cuda[0]}.{driver.cuda[1]}"
        return InputError(f"{problem}: it needs {needs(build)}, and {has}. {cure(driver, torch.__version__)}")
    if driver is None and _has_device_files():
        return InputError(
            f"{problem}: the driver's libcuda.so.1 is missing, or a stub hides it. Take any `stubs` "
            "folder out of LD_LIBRARY_PATH, and give a container the driver (`--nv`, `--gpus all`)."
        )
    # One card that has fallen off the bus can keep CUDA from starting at all.
    return MissingGpu(f"{problem}. Check nvidia-smi on {this_host()}. {instead}")


def _this_torch() -> str:
    other = "built for ROCm" if torch.version.hip else "a CPU build"
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else other
    return f"torch {torch.__version__} ({build})"


def _has_device_files() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _gpus_granted() -> bool:
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" or os.environ.get("SLURM_JOB_GPUS"):
        return True
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # DeepSpeed's launcher, known by CROSS_RANK, sets this variable on machines without GPUs too.
    if visible is None or "CROSS_RANK" in os.environ:
        return _has_device_files()
    return visible not in ("", "-1")


def configure_torch(device: torch.device, ranks: Ranks, *, deterministic: bool) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        # Otherwise every rank would start a thread for each of the machine's cores.
        cores = min(torch.get_num_threads(), psutil.cpu_count() or 1)
        torch.set_num_threads(max(1, cores // ranks.local_size))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        prefer_onednn()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


@cache
def _store(ranks: Ranks, timeout: timedelta) -> Any:
    """Returns once every rank has arrived."""
    if ranks.size == 1:
        return dist.HashStore()  # type: ignore[attr-defined]
    store, _, _ = next(rendezvous("env://", ranks.rank, ranks.size, timeout=timeout))
    store.set_timeout(timeout)
    if store.add("arrived", 1) >= ranks.size:
        store.set("all arrived", "")
    store.wait(["all arrived"], timeout)
    return store


@contextmanager
def _default_timeout(timeout: timedelta) -> Iterator[None]:
    """Meshes and DeepSpeed make groups of their own, which would get NCCL's ten minutes.

    These names are private; tests/engines/test_tensor_and_context.py fails if they lose their effect.
    """
    defaults = vars(dist.distributed_c10d)
    before = {name: defaults[name] for name in ("default_pg_timeout", "default_pg_nccl_timeout")}
    defaults.update(dict.fromkeys(before, timeout))
    try:
        yield
    finally:
        defaults.update(before)


@contextmanager
def joined(
    device: torch.device, ranks: Ranks, timeout_s: float, all_arrived: Callable[[], None] = lambda: None
) -> Iterator[World]:
    """`all_arrived` is called before the ranks connect. From then on, none waits for another's slow start."""
    timeout = timedelta(seconds=max(timeout_s, _LEAST_TIMEOUT_S))
    on_gpu = device.type == "cuda"
    # A script may train several times, and gloo would take up the addresses that it left before.
    store = dist.PrefixStore(f"meeting-{next(_meetings)}", _store(ranks, timeout))  # type: ignore[attr-defined]
    all_arrived()
    with near_gpu(device, ranks):  # First, since NCCL's threads and buffers stay where they are made.
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=ranks.rank,
            world_size=ranks.size,
            timeout=timeout,
            device_id=device if on_gpu else None,
        )
        if on_gpu:
            # torch fills these in only for a process's first world, and crashes as it splits a later one.
            nccl: Any = dist.group.WORLD._get_backend(device)  # type: ignore[union-attr]
            nccl.options.global_ranks_in_group = list(range(ranks.size))
        host, saver = (dist.new_group(backend="gloo", timeout=timeout) for _ in range(2))
        with _default_timeout(timeout):
            yield World(ranks.rank, ranks.size, device, host, saver)
        # Not after an error: other ranks may be inside a collective, and tearing down would wait for them.
        dist.barrier(host)
        dist.destroy_process_group()
