"""Carry progress and stall records between the watchdogs of nodes that may share no folder.

A watchdog writes them into its node's folder. The daemon sends them to the supervisor, which sends those of
all nodes back to every daemon.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from launcher.launch.policy import node_folder
from launcher.launch.stalls import StallRecord

RELAY_FOLDER = "relay"


class Signs(BaseModel):
    """From a daemon: what its ranks have shown since its last message. To a daemon: the same for all."""

    type: Literal["signs"] = "signs"
    advanced: bool = False
    stalls: list[StallRecord] | None = None
    """All current records, or None if they have not changed."""


class Relay:
    """The files of one attempt on one node. Errors are ignored, since a full disk must not end a run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._all_stalls = folder, folder / "all-stalls"
        self.own_progress, self.any_progress = folder / "own-progress", folder / "any-progress"
        self._sent_ns, self._sent_stalls = 0, list[StallRecord]()

    @classmethod
    def of_rank(cls) -> "Relay | None":
        """Return None if this rank's peers are known to see the run's folder."""
        folder = node_folder()
        return cls(folder / RELAY_FOLDER) if folder and (folder / RELAY_FOLDER).is_dir() else None

    def publish(self, stall: StallRecord) -> None:
        self._write(self._folder / f"rank-{stall.rank}", stall)

    def withdraw(self, rank: int) -> None:
        with suppress(OSError):
            (self._folder / f"rank-{rank}").unlink()

    def all_stalls(self) -> list[StallRecord]:
        with suppress(OSError, ValidationError):
            stalls = Signs.model_validate_json(self._all_stalls.read_bytes()).stalls or []
            return sorted(stalls, key=lambda each: each.rank)
        return []

    def collect(self) -> Signs | None:
        """Return what is new from this node's watchdogs. The daemon calls this."""
        modified_ns, stalls = self._sent_ns, []
        with suppress(OSError):
            modified_ns = self.own_progress.stat().st_mtime_ns
        for path in sorted(self._folder.glob("rank-*")):
            with suppress(OSError, ValidationError):
                stalls.append(StallRecord.model_validate_json(path.read_bytes()))
        signs = Signs(
            advanced=modified_ns != self._sent_ns, stalls=None if stalls == self._sent_stalls else stalls
        )
        self._sent_ns, self._sent_stalls = modified_ns, stalls
        return None if signs == Signs() else signs

    def deliver(self, signs: Signs) -> None:
        """Show the supervisor's message to this node's watchdogs."""
        if signs.advanced:
            with suppress(OSError):
                self.any_progress.touch()
        if signs.stalls is not None:
            self._write(self._all_stalls, signs)

    def _write(self, path: Path, content: BaseModel) -> None:
        with suppress(OSError):
            draft = self._folder / f".{os.getpid()}.tmp"
            draft.write_text(content.model_dump_json(), encoding="utf-8")
            draft.replace(path)
