"""A rank's link to the outside: requests to stop come in, and signs of life go out. Imports no torch."""

from typing import Literal, Protocol

Phase = Literal["prepare", "start", "connect", "compile", "step", "evaluate", "save", "export"]
"""`connect` lasts from when all ranks have arrived until a collective has worked.
`compile` is the first step of a start."""


class Supervision(Protocol):
    """`launcher.launch.watch.Watch` is the one that workers use."""

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has been asked to save and stop. The other ranks may not have been."""

    def begin(self, phase: Phase, step: int | None = None) -> None:
        """Every rank announces each phase. One in which `launcher.heartbeat` stands still is a hang."""
