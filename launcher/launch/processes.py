"""Ending processes, and tying their lives to one another."""

import ctypes
import os
import resource
import signal
import sys
import time
from contextlib import suppress

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1


class Stopwatch:
    """Counts only time in which it was read often. Ctrl-Z or a suspended job must not look like a hang."""

    _LONGEST_TICK_S = 2.0

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._read_at, self._elapsed_s = time.monotonic(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._elapsed_s += min(now - self._read_at, self._LONGEST_TICK_S)
        self._read_at = now
        return self._elapsed_s


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    parent = os.getppid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def raise_file_limit() -> None:
    """A rank has sockets to every other, and a supervisor pipes to every node. The usual 1,024 run out."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def in_group(group: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                members.append(psutil.Process(pid))
    return members


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def is_alive(process: psutil.Process) -> bool:
    """A process is a zombie once its first thread has ended, but keeps locks and memory until the last."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def is_frozen(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def launchers() -> list[psutil.Process] | None:
    """The processes of torchrun or deepspeed that this rank must not outlive. None if one is gone already."""
    if "TORCHELASTIC_RUN_ID" not in os.environ and "CROSS_RANK" not in os.environ:
        return []
    chain: list[psutil.Process] = []
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            chain.append(process)
            words = " ".join(process.cmdline())
            # Above DeepSpeed's launcher of one node is `deepspeed` itself, or the sshd that pdsh talks to.
            if "deepspeed.launcher.launch" not in words:
                adopted = process.pid == 1 and len(chain) > 1 and "deepspeed" not in words
                return None if adopted else chain
    return chain
