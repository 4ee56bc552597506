import os

import pytest

from launcher.core import slurm
from tests.launch.cluster import slurm_cluster
from tests.launch.jobs import Job
from tests.launch.stand_in import StandIn


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs, and ends whatever they leave. By default their ranks are scripted."""
    jobs = []

    def make(name="run", *, scripted=True, env=None):
        jobs.append(Job(tmp_path / name, env).rig(scripted=scripted))
        return jobs[-1]

    yield make
    for job in jobs:
        job.end()


@pytest.fixture
def job(new_job):
    return new_job()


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


@pytest.fixture(scope="session")
def _slurm():
    with slurm_cluster(nodes=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(_slurm):
    _slurm.wait_until_idle()
    yield _slurm
    _slurm.call("scancel", "--me")
