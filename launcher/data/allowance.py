"""How much preparing a process may do: while GPUs stand idle, and with the room that is left."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.data.progress import say
from launcher.errors import SettingError

# Hashing or scanning a file is at least this much faster than tokenising it.
_READING_SPEEDUP = 20


@dataclass(frozen=True)
class Allowance:
    limit_bytes: int | None = None
    command: str = "pretrain prepare"
    """What prepares the data instead."""
    workers: int | None = None
    """Processes that tokenise, or threads that check files. None: one for each core."""
    ignore_room: bool = False
    reads_any_size: bool = False
    """For a run under way, which a `chmod` or `touch` of its data must not end."""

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


UNLIMITED = Allowance()


def show_bytes(size_bytes: int) -> str:
    size = float(size_bytes)
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
