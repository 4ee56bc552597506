"""The one command for a GPU machine, rehearsed so that it works the first time."""

import json
import subprocess
import sys

import pytest

from benchmarks import gpu


@pytest.mark.slow
@pytest.mark.extended
def test_a_rehearsal_runs_every_part_into_one_file(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", f"--out={tmp_path / 'gpu.json'}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=gpu.ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert list(report["tests"]["results"].values()) == ["passed"]
    assert all(case["measured_bytes"] > 0 for case in report["memory"]["results"].values())
    assert report["kernels"]["results"]["distillation"]["fused"]["seconds"] > 0
    contenders = report["throughput"]["results"]["tiny"]["contenders"]
    assert contenders["pretrain, FSDP2 stage 3"]["tokens_per_s"] > 0
    assert ("skipped" in contenders["litgpt"]) == (report["versions"]["litgpt"] is None)


def test_a_part_that_overruns_or_lacks_a_package_is_named(monkeypatch):
    assert "ran out of" in gpu.run_part("kernels", 0.01, rehearsal=True)["failed"]
    monkeypatch.setitem(gpu.PARTS, "kernels", (gpu.kernels, 1, ("no_such_package",)))
    assert gpu.run_part("kernels", 1, rehearsal=True) == {"skipped": "no_such_package not installed"}
