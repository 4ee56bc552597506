"""Where trials run: on this machine, or as Slurm jobs."""

import getpass
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from launcher.checkpoint.files import writing
from launcher.launch.frozen import latest_job
from launcher.launch.frozen_code import on_copy
from launcher.launch.processes import die_with_parent
from launcher.launch.submission import Submission
from launcher.monitor.liveness import is_running
from launcher.recipe.schema import Recipe
from launcher.slurm import ask

LOG = "logs/sweep.out"
_LONGEST_PAUSE_S = 30.0


class Place(Protocol):
    at_once: int
    outlives_sweep: bool

    def check(self, recipe: Path, overrides: Sequence[str]) -> None:
        """Raises InputError if that is no recipe, or cannot run or fit here."""

    def start(self, run: Path, recipe: Path, overrides: Sequence[str], code: Path) -> None:
        """Also resumes. `code` is the copy of the code to run."""

    def is_active(self, run: Path) -> bool: ...

    def stop(self, run: Path) -> None:
        """Ask it to save and end."""


class ThisMachine:
    at_once = 1
    outlives_sweep = False

    def __init__(self, nproc: int, check: Callable[[Path, Sequence[str]], object]) -> None:
        self._nproc, self._check = nproc, check
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}

    def check(self, recipe: Path, overrides: Sequence[str]) -> None:
        self._check(recipe, overrides)

    def start(self, run: Path, recipe: Path, overrides: Sequence[str], code: Path) -> None:
        command = [
            sys.executable,
            "-P",
            "-m",
            "launcher",
            "run",
            f"--recipe={recipe}",
            f"--nproc={self._nproc}",
        ]
        with writing(run):
            (run / LOG).parent.mkdir(parents=True, exist_ok=True)
            log = (run / LOG).open("ab")
        with log:
            self._processes[run] = subprocess.Popen(
                on_copy(code, [*command, *(f"--set={override}" for override in overrides)]),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the sweep, which must not take it for a trial's end.
                preexec_fn=die_with_parent,
            )

    def is_active(self, run: Path) -> bool:
        # The ranks of a killed sweep's trial take a moment to follow it.
        return self._processes[run].poll() is None if run in self._processes else is_running(run)

    def stop(self, run: Path) -> None:
        if run in self._processes:
            self._processes[run].terminate()


class SlurmJobs:
    outlives_sweep = True

    def __init__(
        self,
        at_once: int,
        submission: Callable[[Path, Sequence[str]], Submission],
        download: Callable[[Recipe], None],
    ) -> None:
        self.at_once, self._submission, self._download = at_once, submission, download
        self._queued: set[str] | None = None
        self._asked_at = self._changed_at = time.monotonic()

    def check(self, recipe: Path, overrides: Sequence[str]) -> None:
        self._submission(recipe, overrides)

    def start(self, run: Path, recipe: Path, overrides: Sequence[str], code: Path) -> None:
        submission = self._submission(recipe, overrides)
        self._download(submission.recipe)
        submission.queue(code)
        self._queued, self._changed_at = None, time.monotonic()

    def is_active(self, run: Path) -> bool:
        # From the submission's own record, which also a sweep that was killed just then has left.
        if (latest := latest_job(run)) is None:
            return False
        now = time.monotonic()
        # Ever more rarely, since a sweep may wait for days on a scheduler that everyone shares.
        if self._queued is None or now - self._asked_at > min(
            (now - self._changed_at) / 20, _LONGEST_PAUSE_S
        ):
            listed = ask("squeue", "--noheader", "--all", "--format=%i", f"--user={getpass.getuser()}")
            if listed is None:
                return True  # A scheduler that does not answer has not ended the job.
            self._queued, self._asked_at = set(listed.split()), now
        return latest[0] in self._queued

    def stop(self, run: Path) -> None:
        if latest := latest_job(run):
            ask("scancel", latest[0])
            self._changed_at = time.monotonic()
