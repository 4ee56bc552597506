"""What is read from Slurm's variables where its commands are missing, as in many containers."""

import os
import queue
import time

import pytest

from launcher.launch.allocation import allocated_hosts
from launcher.launch.outcomes import Reason
from launcher.launch.stops import listen_for_stops, request_stop
from launcher.ranks import Ranks, claim_rank
from launcher.slurm import job_deadline, node_names


@pytest.fixture
def env(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "SLURM_JOB_ID": "7"})
    return os.environ


def test_node_lists_are_expanded():
    assert node_names("gpu[08-10,15],login,r[1-2]n[1,3]") == [
        *("gpu08", "gpu09", "gpu10", "gpu15", "login"),
        *("r1n1", "r1n3", "r2n1", "r2n3"),
    ]


def test_without_scontrol_nodes_meet_at_the_first_ones_name_and_never_on_loopback(env):
    env.update(SLURM_JOB_NODELIST="gpu[08-10]", SLURM_STEP_NODELIST="gpu[08-10]", SLURM_STEP_ID="0")
    env.update(SLURM_STEP_NUM_TASKS="20", SLURM_STEP_TASKS_PER_NODE="8(x2),4")
    env.update(SLURM_PROCID="17", SLURM_LOCALID="1", SLURM_NODEID="2")
    assert claim_rank() == Ranks(rank=17, size=20, local_rank=1, local_size=4)
    assert env["MASTER_ADDR"] == "gpu08"
    assert [host.address for host in allocated_hosts("train")] == ["gpu08", "gpu09", "gpu10"]


def test_the_jobs_binding_of_gpus_does_not_reach_a_nodes_step(env):
    env.update(
        SLURM_JOB_NODELIST="a", SLURM_TRES_PER_TASK="gres/gpu:1", SLURM_TRES_BIND="x", SLURM_GPU_BIND="x"
    )
    allocated_hosts("train")
    assert {name for name in env if "SLURM" in name} == {"SLURM_JOB_ID", "SLURM_JOB_NODELIST"}


@pytest.mark.parametrize(("length_s", "margin_s"), [(86400, 300), (600, 200)])
def test_the_margin_is_at_most_a_third_of_the_job(env, length_s, margin_s):
    env.update(SLURM_JOB_START_TIME="1000", SLURM_JOB_END_TIME=str(1000 + length_s))
    assert job_deadline(300).save_at == 1000 + length_s - margin_s


def test_the_deadline_is_the_jobs_however_late_the_process_started(env, tmp_path):
    now, heard = int(time.time()), queue.Queue()
    env.update(SLURM_JOB_START_TIME=str(now - 3400), SLURM_JOB_END_TIME=str(now + 200))
    listen_for_stops(tmp_path, 300, heard.put)
    assert heard.get(timeout=60) == Reason.TIME_LIMIT
    request_stop(tmp_path)  # which also ends the listener
    while heard.get(timeout=60) != Reason.REQUEST:
        pass
