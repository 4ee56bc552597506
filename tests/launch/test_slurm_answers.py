"""What is read from Slurm's variables where its commands are missing, as in many containers."""

import os
import time

import pytest

from launcher.core.ranks import Ranks, claim_rank
from launcher.core.slurm import ask, job_deadline, job_id, node_names
from launcher.launch.hosts import allocated_hosts
from launcher.launch.policy import Reason
from launcher.launch.slurm import job_details
from launcher.launch.watch import StopRequests, request_stop
from tests.launch.jobs import wait_for


@pytest.fixture
def env(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "SLURM_JOB_ID": "7"})
    return os.environ


def test_node_lists_are_expanded():
    assert node_names("gpu[08-10,15],login,r[1-2]n[1,3]") == [
        *("gpu08", "gpu09", "gpu10", "gpu15", "login"),
        *("r1n1", "r1n3", "r2n1", "r2n3"),
    ]


def test_an_answer_names_a_folder_that_is_not_utf_8_as_a_path_does():
    folder = os.fsdecode(b"/runs/caf\xe9")
    assert ask("printf", folder) == folder


def test_without_scontrol_nodes_meet_at_the_first_ones_name_and_never_on_loopback(env):
    env.update(SLURM_JOB_NODELIST="gpu[08-10]", SLURM_STEP_NODELIST="gpu[08-10]", SLURM_STEP_ID="0")
    env.update(SLURM_STEP_NUM_TASKS="20", SLURM_STEP_TASKS_PER_NODE="8(x2),4")
    env.update(SLURM_PROCID="17", SLURM_LOCALID="1", SLURM_NODEID="2")
    assert claim_rank() == Ranks(rank=17, size=20, local_rank=1, local_size=4)
    assert env["MASTER_ADDR"] == "gpu08"
    assert [host.address for host in allocated_hosts("train", None)] == ["gpu08", "gpu09", "gpu10"]


def test_what_describes_one_task_or_the_whole_job_does_not_reach_a_nodes_step(env):
    names = ["TRES_PER_TASK", "TRES_BIND", "GPU_BIND", "GPUS", "GPUS_PER_TASK", "NTASKS_PER_NODE", "CPU_BIND"]
    names += ["CPUS_PER_TASK", "CPUS_PER_GPU", "MEM_PER_CPU", "MEM_PER_NODE"]
    env.update({f"SLURM_{name}": "1" for name in names}, SRUN_CPUS_PER_TASK="1", SRUN_OUTPUT="log")
    env.update(SLURM_JOB_NODELIST="a", SLURM_GPUS_ON_NODE="4")
    (host,) = allocated_hosts("train", None)
    assert env.keys() - {"PYTEST_CURRENT_TEST"} == {
        "PATH",
        "SLURM_JOB_ID",
        "SLURM_JOB_NODELIST",
        "SLURM_GPUS_ON_NODE",
    }
    assert host.slots == 4


@pytest.mark.parametrize(
    ("release", "tres", "asked"),
    [
        ("22.05.8", "gres:gpu:3,gres:nic:1", ["--gpus=3", "--gres=nic:1"]),
        ("24.11.5", "gres/gpu:3,gres/nic:1", ["--gres=gpu:3,nic:1"]),
    ],
)
def test_a_step_asks_for_its_nodes_gpus_and_keeps_its_other_devices(
    stand_in, monkeypatch, release, tres, asked
):
    shown = (
        "  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:1g.10gb:6(IDX:0-3,5,7),gpu:2g.20gb:2(IDX:8-9),nic:1(IDX:0)\n"
        f"  Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu(CNT:3),nic:1(IDX:0)\n  TresPerNode={tres}"
    )
    stand_in.command("scontrol", f"[ $1 = --version ] && echo slurm {release} || echo '{shown}'")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    hosts = allocated_hosts("train", job_details("7"))
    assert [host.slots for host in hosts] == [8, 8, 3]
    assert [word for word in hosts[2].command if word.startswith("--g")] == asked


@pytest.mark.parametrize(("array", "named"), [("7", "7_3"), ("5", "7")])
def test_only_the_task_that_has_its_arrays_id_is_named_by_its_index(env, array, named):
    """The variables may also be those of an array from which this job was queued."""
    env.update(SLURM_ARRAY_JOB_ID=array, SLURM_ARRAY_TASK_ID="3")
    assert job_id() == named


@pytest.mark.parametrize(("length_s", "margin_s"), [(86400, 300), (600, 200)])
def test_the_margin_is_at_most_a_third_of_the_job(env, length_s, margin_s):
    env.update(SLURM_JOB_START_TIME="1000", SLURM_JOB_END_TIME=str(1000 + length_s))
    assert job_deadline(300).save_at == 1000 + length_s - margin_s


def test_the_deadline_is_the_jobs_however_late_the_process_started(env, tmp_path):
    now, requests = int(time.time()), StopRequests()
    env.update(SLURM_JOB_START_TIME=str(now - 3400), SLURM_JOB_END_TIME=str(now + 200))
    requests.listen(tmp_path, 300)
    assert wait_for(lambda: requests.reason, "a reason") == Reason.TIME_LIMIT and not requests.out_of_time
    request_stop(tmp_path)  # which also ends the listener
    wait_for(lambda: requests.reason == Reason.REQUEST, "the request")
