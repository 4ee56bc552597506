"""Nodes with their own network stacks and host names, between which loopback leads nowhere."""

import signal

import pytest

from tests.launch.jobs import BIN, ENDLESS, PRETRAIN, RUN_PY
from tests.launch.machines import network
from tests.support.runs import assert_identical
from tests.support.system import tool

pytestmark = pytest.mark.slow

QUICK_TO_NOTICE = "recovery.hang_timeout_s=15"


@pytest.fixture
def net(tmp_path):
    with network(tmp_path / "net", ["node1", "node2", "node3"]) as net:
        yield net


def log_in(job, net, hosts, *command):
    (hostfile := job.run.with_name("hosts")).write_text("".join(f"{host} slots=1\n" for host in hosts))
    job.env |= net.ssh.env
    return job.start(*net.inside("login"), *(str(word).format(hostfile=hostfile) for word in command))


def run(job, runs, net, *words):
    command = [*PRETRAIN, "run", "--hostfile={hostfile}", *runs.arguments("run", QUICK_TO_NOTICE, *words)]
    return log_in(job, net, ["node1", "node2", "node3"], *command)


def test_two_nodes_train_and_a_spare_takes_over_when_one_is_unplugged(new_job, runs, net):
    job, words = new_job(scripted=False), ["model.dropout=0.1", "checkpoint.every=2"]
    halfway = job.order("block", "step", rank=1, step=6)
    run(job, runs, net, "recovery.spare_nodes=1", *words).reach(halfway)
    net.unplug("node2")
    halfway.unlink()
    job.wait(0).assert_none_left()
    assert job.story() == ["launch", "fault", "restart", "finish"]
    assert job.events("restart")[0]["step"] in (2, 4) and job.err.count("Node node2 is lost") == 1

    runs.start("calm", *words, ranks=2)
    assert_identical(runs, "run", "calm")


@pytest.mark.extended
def test_without_a_spare_the_run_shrinks_to_what_divides_the_batch(job, runs, net):
    run(job, runs, net, ENDLESS, "recovery.min_nodes=1", "train.global_batch=9").next_step()
    assert len(job.team()) == 3
    daemon = job.daemon("node3")
    job.process.send_signal(signal.SIGSTOP)  # or it could reach the node again before that is unplugged
    daemon.kill()
    net.unplug("node3")
    job.process.send_signal(signal.SIGCONT)
    job.recovered(1)
    assert [rank["host"] for rank in job.team()] == ["node1"]  # Two ranks cannot split nine sequences.
    assert "Going on with 1 of 3 nodes" in job.finish().wait(0).err


def test_torchrun_on_each_node_meets_by_a_name_that_is_loopback_on_the_first(new_job, runs, net):
    jobs = [new_job(), new_job()]
    for rank, job in enumerate(jobs):
        flags = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=node1", "--master-port=29500"]
        job.start(*net.inside(f"node{rank + 1}"), BIN / "torchrun", *flags, RUN_PY, *runs.arguments("run"))
    assert "is finished, at step 12" in jobs[0].wait(0).out
    assert not jobs[1].wait(0).out


def test_deepspeeds_own_launcher_trains_across_a_host_file(new_job, runs, net):
    tool("pdsh")
    job, words = new_job(scripted=False), ["parallel.engine=deepspeed", "train.steps=3"]
    # Only ever killed: given INT or TERM, this launcher would end processes by name.
    log_in(
        job,
        net,
        ["node1", "node2"],
        BIN / "deepspeed",
        "--hostfile={hostfile}",
        RUN_PY,
        *runs.arguments("run", *words),
    )
    assert "is finished, at step 3" in job.wait(0).out and "on 2 x cpu" in job.err
    runs.start("calm", *words, ranks=2)
    assert_identical(runs, "run", "calm")
