"""`pretrain doctor`. GPUs are a stand-in for NVML's answers; the rest is real."""

import re
import resource
import shlex
import shutil
import subprocess
from types import SimpleNamespace

import pynvml
import pytest

from launcher.doctor.findings import Finding, RankReport, check_data, check_output, merge_reports
from launcher.doctor.rank import check_open_files, gpu_health
from launcher.recipe.load import load_recipe
from tests.launch.jobs import PRETRAIN
from tests.launch.machines import network

HEALTHY = {
    "nvmlInit": None,
    "nvmlShutdown": None,
    "nvmlDeviceGetHandleByUUID": "handle",
    "nvmlDeviceGetName": "NVIDIA H100",
    "nvmlSystemGetDriverVersion": "570.86",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=2**30, total=80 * 2**30),
    "nvmlDeviceGetTotalEccErrors": 0,
    "nvmlDeviceGetRemappedRows": (2, 0, 0, 0),
    "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "nvmlDeviceGetCurrPcieLinkWidth": 16,
    "nvmlDeviceGetMaxPcieLinkWidth": 16,
}


@pytest.mark.parametrize(
    ("query", "answer", "level", "detail"),
    [
        ("nvmlInit", None, "ok", "NVIDIA H100, 80 GiB, driver 570.86"),
        ("nvmlDeviceGetTotalEccErrors", pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED), "ok", "H100"),
        ("nvmlDeviceGetTotalEccErrors", 3, "FAIL", "3 uncorrected memory errors"),
        ("nvmlDeviceGetRemappedRows", (0, 1, 1, 0), "FAIL", "wait for a reset"),
        (
            "nvmlDeviceGetCurrentClocksThrottleReasons",
            pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
            "FAIL",
            "heat",
        ),
        ("nvmlDeviceGetCurrPcieLinkWidth", 8, "warn", "8 of 16 lanes"),
        ("nvmlDeviceGetMemoryInfo", SimpleNamespace(used=2**35, total=2**36), "warn", "32 GiB"),
        (
            "nvmlDeviceGetMemoryInfo",
            pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "ok",
            "unified memory",
        ),
        ("nvmlDeviceGetMemoryInfo", pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST), "FAIL", "lost"),
        ("nvmlInit", pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND), "warn", "cannot be read"),
    ],
)
def test_a_gpus_ailments_come_with_a_remedy(monkeypatch, query, answer, level, detail):
    def answering(value):
        def ask(*arguments):
            if isinstance(value, Exception):
                raise value
            return value

        return ask

    for name, value in (HEALTHY | {query: answer}).items():
        monkeypatch.setattr(pynvml, name, answering(value))
    (finding,) = gpu_health("GPU-0a", 0)
    assert finding.level == level and detail in finding.detail and bool(finding.remedy) == (level != "ok")


def test_among_a_thousand_ranks_the_slow_one_and_the_odd_node_stand_out():
    reports = [
        RankReport(
            rank=rank,
            host=f"n{rank // 8}",
            device="H100",
            on_gpu=True,
            matmul_flops=3e14 if rank == 77 else 6e14,
            findings=[Finding.ok("output", "fine")],
            must_match={"versions": "old" if rank // 8 == 5 else "new"},
        )
        for rank in range(1024)
    ]
    findings = merge_reports(reports)
    versions, matmul = (finding.detail for finding in findings if finding.level == "FAIL")
    assert "old on n5" in versions and "rank 77 on n9" in matmul and "50% of the median" in matmul
    assert len(findings) == 4


def test_a_disk_too_small_for_the_checkpoints_fails(tmp_path):
    huge = ["model.layers=4096", "model.hidden=32768", "model.ffn=131072", f"output={tmp_path}/a/b"]
    (finding,) = check_output(load_recipe("tiny", huge).recipe, marker=None)
    assert finding.level == "FAIL" and "checkpoint.keep_last" in finding.remedy
    assert not list(tmp_path.iterdir())


def test_checkpoints_kept_for_good_and_the_token_cache_need_room_too(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**10))
    with (tmp_path / "a.txt").open("w") as text:
        text.truncate(10**11)
    words = [f"output={tmp_path}/run", f"data.cache={tmp_path}/cache", "train.tokens=1T"]
    recipe = load_recipe("tiny", words).recipe
    assert next(check_output(recipe, None)).level == check_data(recipe)[0][-1].level == "ok"
    recipe = load_recipe(
        "tiny", [*words, "checkpoint.keep_every=1000", f"data.sources.more={tmp_path}/a.txt"]
    ).recipe
    assert next(check_output(recipe, None)).level == check_data(recipe)[0][-1].level == "FAIL"


def test_too_few_open_files_for_the_ranks_fail(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (1024, 1024))
    assert [check_open_files(ranks).level for ranks in (8, 1024)] == ["ok", "FAIL"]


@pytest.mark.slow
def test_a_healthy_machine_passes(new_job, runs):
    job = new_job(scripted=False)
    out = job.start(*PRETRAIN, "doctor", "--nproc=2", *runs.arguments("run")).wait(0).out
    for line in (
        r"versions .*torch \d",
        r"all-reduce .* GB/s over 2 ranks",
        r"open files .* 2 rank",
        r"data.sources.main .*3,330 bytes",
    ):
        assert re.search(f"^ok +{line}", out, re.MULTILINE), out
    assert out.count("TFLOP/s") == 2 and not job.run.exists()


@pytest.mark.slow
def test_a_node_that_lacks_the_data_and_one_that_is_away_are_named(new_job, runs, tmp_path):
    job, shared = new_job(scripted=False), tmp_path / "shared"
    shared.mkdir()
    (tmp_path / "tokens.npy").rename(shared / "tokens.npy")
    (tmp_path / "hosts").write_text("node1\nnode2\nnode3\n")
    words = [f"data.sources.main={shared}/tokens.npy", f"output={shared}/run", f"--hostfile={tmp_path}/hosts"]
    with network(tmp_path / "net", ["node1", "node2", "node3"]) as net:
        subprocess.run([*net.inside("node2"), "mount", "-t", "tmpfs", "its-own-disk", shared], check=True)
        net.unplug("node3")
        job.env |= net.ssh.env
        out = job.start(*net.inside("login"), *PRETRAIN, "doctor", *runs.arguments("run", *words)).wait(1).out
    failures = re.findall(r"^FAIL +(\S+) +(.*)\n {8,}\S", out, re.MULTILINE)
    assert [subject for subject, _ in failures] == ["node", "data.sources.main", "output"], out
    assert "node3" in failures[0][1] and all(detail.endswith("(node2)") for _, detail in failures[1:])


@pytest.mark.slow
def test_in_an_allocation_every_node_is_examined_and_granted_gpus_must_work(cluster, new_job):
    job = new_job(scripted=False, env=cluster.env | {"CUDA_VISIBLE_DEVICES": ""})
    flags = ["--nodes=2", "--gpus-per-node=1", f"--output={job.slurm_log}"]
    job.start("sbatch", "--parsable", *flags, f"--wrap={shlex.join([*PRETRAIN, 'doctor'])}")
    assert cluster.wait_until_over(job.wait(0).out.strip(), job) == ("FAILED", 1), job.output()
    assert re.search(r"FAIL +device .*given GPUs.*\(node1, node2\)\n +Install a torch", job.output()), (
        job.output()
    )
    assert "over 2 ranks" in job.output()
