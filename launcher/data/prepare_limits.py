"""Limit how much a process prepares, choose its share of the work, and report its progress."""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from launcher.core.errors import InputError, SettingError

_INTERVAL_S = 5.0
_held_locks: list[Path] = []
# Hashing or scanning a file is at least this much faster than tokenising it.
_READING_SPEEDUP = 20
# Slurm numbers its special steps, such as the shell of salloc, from just under 2³² down.
_SPECIAL_STEPS = 0xFFFFFFF0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def heartbeat_on(lock: Path) -> Iterator[None]:
    """Make progress reports touch `lock`, so that waiting processes can tell slow from stuck."""
    _held_locks.append(lock)
    try:
        touch_locks()
        yield
    finally:
        _held_locks.remove(lock)


def touch_locks() -> None:
    for lock in _held_locks:
        with suppress(OSError):
            os.utime(lock)


class Progress:
    def __init__(self, label: str, unit: str, total: int | None = None, done: int = 0) -> None:
        self._label, self._unit, self._total = label, unit, total
        self._about = ""
        self._done = self._done_before = done
        self._started = self._shown = time.monotonic()

    def expect(self, total: int | None) -> None:
        """Set a total that is only an estimate."""
        self._total, self._about = total, "about "

    def add(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._shown < _INTERVAL_S:
            return
        self._shown = now
        touch_locks()
        rate = (self._done - self._done_before) / (now - self._started)
        total = left = ""
        if self._total and self._total > self._done and rate:
            total = f" of {self._about}{self._total:,}"
            left = f", {timedelta(seconds=round((self._total - self._done) / rate))} left"
        say(f"{self._label}: {self._done:,}{total} {self._unit}, {rate:,.0f} a second{left}")


@dataclass(frozen=True)
class PrepareLimits:
    limit_bytes: int | None = None
    command: str = "pretrain prepare"
    """The command that error messages suggest for preparing the data."""
    workers: int | None = None
    """Processes that tokenise, or threads that check files. None: one for each core."""
    ignore_room: bool = False
    reads_any_size: bool = False
    """Warn instead of refusing to check large files. A `chmod` or `touch` must not end a started run."""

    def check_tokenising(self, label: str, size_bytes: int | None) -> None:
        if self.limit_bytes is None:
            return
        if size_bytes is None:
            raise self._refusal(f"{label} is not in the token cache, and its size is unknown")
        if size_bytes > self.limit_bytes:
            raise self._refusal(f"About {show_bytes(size_bytes)} of text in {label} must be tokenised")

    def check_reading(self, label: str, size_bytes: int, what: str = "files") -> None:
        if self.limit_bytes is None or size_bytes <= _READING_SPEEDUP * self.limit_bytes:
            return
        problem = f"{label} has {show_bytes(size_bytes)} of {what} that must be checked once"
        if not self.reads_any_size:
            raise self._refusal(problem)
        say(
            f"warning: {problem}, because they were copied or touched. This job's GPUs stand idle meanwhile. "
            f"`{self.command}` does the same without GPUs, and shares the work if it runs now."
        )

    def check_room(self, label: str, folder: Path, needed_bytes: int) -> None:
        if not self.ignore_room and needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
            raise SettingError(
                "data.cache",
                f"The tokens of {label} need about {show_bytes(needed_bytes)}, but the disk of {folder} has "
                f"{show_bytes(free_bytes)} free. Set data.cache to a larger disk, or set max_tokens."
                f"\nThe figure is an estimate. To try all the same, run `{self.command} --force`.",
            )

    def _refusal(self, problem: str) -> SettingError:
        return SettingError(
            "data.prepare_limit_bytes",
            f"{problem}, and this job's GPUs would stand idle meanwhile. Run this first, without GPUs:\n"
            f"  {self.command}\nTo prepare here all the same, add --set data.prepare_limit_bytes=null.",
        )


UNLIMITED = PrepareLimits()


def show_bytes(size_bytes: int) -> str:
    size = float(size_bytes)
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


@dataclass(frozen=True)
class Task:
    index: int = 0
    count: int = 1


ONLY_TASK = Task()


def choose_task(index: int | None, count: int | None, env: Mapping[str, str]) -> Task:
    """Choose this process's share from --task and --tasks, or else from the Slurm array and srun step."""
    if index is None and count is None:
        try:
            array, step = _of_array(env), _of_step(env)
        except ValueError as error:
            raise InputError(
                f"Slurm's variables cannot be read ({error}). Give --task and --tasks."
            ) from None
        return Task(array.index * step.count + step.index, array.count * step.count)
    if count == 1 and index is None:
        return ONLY_TASK
    if index is None or count is None:
        raise InputError("--task and --tasks go together, as in --task 0 --tasks 4.")
    if not 0 <= index < count:
        raise InputError(f"--task is {index}, but {count} tasks are numbered from 0 to {count - 1}.")
    return Task(index, count)


def _of_array(env: Mapping[str, str]) -> Task:
    if "SLURM_ARRAY_TASK_ID" not in env or "SLURM_ARRAY_TASK_COUNT" not in env:
        return ONLY_TASK
    own, count = int(env["SLURM_ARRAY_TASK_ID"]), int(env["SLURM_ARRAY_TASK_COUNT"])
    first = int(env.get("SLURM_ARRAY_TASK_MIN", 0))
    stride = max(int(env.get("SLURM_ARRAY_TASK_STEP", 1)), 1)
    ids = range(first, first + count * stride, stride)
    if own not in ids or int(env.get("SLURM_ARRAY_TASK_MAX", ids[-1])) != ids[-1]:
        raise InputError(
            "This Slurm array's ids are not evenly spaced, so they do not say which share is this task's. "
            f"Submit it as --array=0-{count - 1}, which skips finished work, or give --task and --tasks."
        )
    return Task(ids.index(own), count)


def _of_step(env: Mapping[str, str]) -> Task:
    if "SLURM_PROCID" not in env or "SLURM_NTASKS" not in env:
        return ONLY_TASK
    # A batch script and an interactive shell have both variables too, but run only once.
    in_script = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env
    if in_script or "SLURM_PTY_PORT" in env or not 0 <= int(env.get("SLURM_STEP_ID", 0)) < _SPECIAL_STEPS:
        return ONLY_TASK
    index, count = int(env["SLURM_PROCID"]), int(env.get("SLURM_STEP_NUM_TASKS", env["SLURM_NTASKS"]))
    if not 0 <= index < count:
        raise ValueError(f"SLURM_PROCID is {index} among {count} tasks")
    return Task(index, count)
