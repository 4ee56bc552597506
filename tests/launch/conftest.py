import os

import pytest

from launcher.core import slurm
from tests.launch.stand_in import StandIn


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Its commands all fail, until a test says otherwise."""
    commands = StandIn(tmp_path / "stand-in")
    for name in ("sacct", "scontrol", "sinfo", "squeue"):
        commands.command(name, "exit 1")
    monkeypatch.setenv("PATH", f"{commands.folder}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_RETRY_PAUSES_S", (0, 0))
    slurm.release.cache_clear()
    yield commands
    slurm.release.cache_clear()
