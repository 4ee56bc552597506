"""Ranks that another launcher started have no supervisor, and must still end well and in time."""

import socket
import sys

import pytest

from launcher.core.errors import InputError
from launcher.core.ranks import Ranks
from launcher.launch.processes import prepare_rendezvous
from tests.launch.jobs import BIN, ENDLESS, RUN_PY

HOST = socket.gethostname()


def torchrun(job, runs, *words):
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return job.start(BIN / "torchrun", *flags, RUN_PY, *runs.arguments("run", ENDLESS, *words))


@pytest.mark.slow
def test_ranks_whose_launcher_is_killed_save_and_leave(job, runs):
    torchrun(job, runs).next_step()
    job.process.kill()
    job.assert_none_left()
    assert f"saved at step {job.saved()[0]}." in job.out


@pytest.mark.slow
def test_a_rank_that_raises_ends_the_job_with_its_error(job, runs):
    job.order("raise", "step", rank=1, step=3)
    torchrun(job, runs).wait(1).assert_none_left()
    assert job.err.count(f"Rank 1 on {HOST} failed") == job.err.count("ordered by the test\n") == 1


@pytest.mark.slow
def test_a_hung_rank_ends_the_job_with_its_stacks(job, runs):
    job.order("block", "step", rank=0, step=3)
    job.start(sys.executable, RUN_PY, *runs.arguments("run", "recovery.hang_timeout_s=3"))
    job.wait(1).assert_none_left()
    assert f"Rank 0 on {HOST} hung: it was in step 3" in job.err
    assert "in obey" in (job.run / "logs/stacks-00000.txt").read_text()


@pytest.mark.slow
def test_a_rank_that_blocks_at_exit_is_ended_and_keeps_its_status(new_job, runs):
    job = new_job(env={"PRETRAIN_TEST_EXIT_LIMIT_S": "2"})
    job.order("never exit", "start", rank=0)
    job.start(sys.executable, RUN_PY, *runs.arguments("run", "--stop-after=2")).wait(75).assert_none_left()
    assert f"Rank 0 on {HOST} did not exit within 2 s" in job.err


def test_a_taken_port_is_named_with_its_host(new_job, runs):
    with socket.create_server(("127.0.0.1", 0)) as other_job:
        port = other_job.getsockname()[1]
        job = new_job(
            env={"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        )
        job.start(sys.executable, RUN_PY, *runs.arguments("run")).wait(2)
    assert f"Port {port} on {HOST}, where the ranks meet, is taken" in job.err


def test_a_first_node_whose_name_is_unknown_is_named(monkeypatch):
    def unknown(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("MASTER_ADDR", "gpu07")
    monkeypatch.setenv("MASTER_PORT", "29500")
    with pytest.raises(InputError, match="cannot find gpu07"):
        prepare_rendezvous(Ranks(rank=1, size=2))
