"""Training processes that take turns, a step each, so that all meet the same load on a shared machine."""

import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.launch.processes import descendants
from launcher.monitor.timeline import read_lines

WARM_UP_STEPS = 4


class Contender:
    """A command that logs its steps in `run`. Between its turns it is suspended, and its clock stops."""

    def __init__(self, command: list[str], env: dict[str, str], run: Path, steps: int) -> None:
        self.run, self._command, self._env, self._steps = run, command, env, steps
        self._process: subprocess.Popen | None = None
        self._turns: list[tuple[float, float]] = []
        self.resident_bytes = 0
        """The peak of the largest process after the warm-up. Only Linux tells."""

    @property
    def output(self) -> Path:
        return self.run.with_suffix(".log")

    @property
    def has_ended(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def step_times(self) -> list[float]:
        """Those after the warm-up, or none if it failed."""
        ends = self._step_ends()
        if len(ends) < self._steps:
            return []
        return [
            sum(max(0, min(end, paused) - max(start, resumed)) for resumed, paused in self._turns)
            for start, end in zip(ends[WARM_UP_STEPS - 1 :], ends[WARM_UP_STEPS:], strict=False)
        ]

    def take_turn(self, steps: int = 1) -> None:
        """The first turn is the warm-up. The last is the last step, and goes on until the process ends."""
        resumed, is_first, done = time.time(), self._process is None, len(self._step_ends())
        goal = WARM_UP_STEPS if is_first else max(done + 1, min(done + steps, self._steps - 1))
        if is_first:
            with self.output.open("w") as output:
                self._process = subprocess.Popen(
                    self._command, stdout=output, stderr=output, env=self._env, cwd=Path(__file__).parents[1]
                )
        self._signal("resume")
        while not self.has_ended and len(self._step_ends()) < goal:
            time.sleep(0.05)
        if len(self._step_ends()) >= self._steps and self._process is not None:
            self._process.wait()
        self._signal("suspend")
        self._turns.append((resumed, time.time()))
        for member in self._family():
            with suppress(OSError):
                if is_first:
                    Path(f"/proc/{member.pid}/clear_refs").write_text("5")
                elif found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text()):
                    self.resident_bytes = max(self.resident_bytes, int(found[1]) * 1024)

    def kill(self) -> None:
        self._signal("kill")

    def _step_ends(self) -> list[float]:
        return [line["time"] for line in read_lines(self.run / "metrics.jsonl") if "loss" in line]

    def _family(self) -> list[psutil.Process]:
        if self._process is not None and not self.has_ended:
            with suppress(psutil.Error):
                return [psutil.Process(self._process.pid), *descendants(self._process.pid)]
        return []

    def _signal(self, method: str) -> None:
        for member in self._family():
            with suppress(psutil.Error):
                getattr(member, method)()
