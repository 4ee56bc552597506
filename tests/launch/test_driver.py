"""The build of torch for a driver. The driver is a small library that answers as NVIDIA's does."""

import os
import subprocess
import sys

import pytest
import torch

from launcher.core.errors import InputError
from launcher.core.ranks import Ranks
from launcher.driver import Driver, has_kernels
from launcher.launch.policy import FOLDER_VARIABLE, Kind, outcome_of
from launcher.recipe.load import load_recipe
from launcher.train import device
from tests.launch.jobs import ROOT, RUN_PY
from tests.support.system import tool

LIBCUDA = """
#include <stdlib.h>
static int number(const char *name) { return atoi(getenv(name)); }
int cuDriverGetVersion(int *version) { *version = number("DRIVER_CUDA"); return *version ? 0 : 34; }
int cuInit(unsigned flags) { return number("DRIVER_SM") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? number("DRIVER_SM") / 10 : attribute == 76 ? number("DRIVER_SM") % 10 : -1;
    return 0;
}
"""
AS_BUILT_FOR_13 = """
import sys

class Finder:
    def find_spec(self, name, *_):
        if name == "launcher.train.device":
            import torch
            torch.__version__, torch.version.cuda = type(torch.__version__)("2.13.0+cu130"), "13.0"
            torch.cuda.is_available = lambda: False

sys.meta_path.insert(0, Finder())
"""
CU126 = "torch==2.13.0+cu126 --extra-index-url=https://download.pytorch.org/whl/cu126"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    compiler = [tool("g++"), "-x", "c", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(compiler, input=LIBCUDA, text=True, check=True)
    return lambda cuda, sm: {"LD_LIBRARY_PATH": str(folder), "DRIVER_CUDA": str(cuda), "DRIVER_SM": str(sm)}


@pytest.mark.parametrize(
    ("cuda", "sm", "installed", "wanted"),
    [
        (13000, 90, "nothing", "torch===2.13.0"),
        (13010, 90, None, "torch===2.13.0"),
        (13000, 90, "12.6", None),
        (12080, 90, "nothing", CU126),
        (12020, 80, "13.0", CU126),
        (12080, 0, "13.0", CU126),  # a login node, with the driver and no GPU
        (13000, 70, "13.0", CU126),
        (12080, 100, "12.6", CU126.replace("126", "129")),
        (11080, 80, "nothing", None),
        (0, 0, "nothing", None),  # a toolkit's stub
    ],
)
def test_the_build_that_fits_is_installed_unless_one_is(driver, tmp_path, cuda, sm, installed, wanted):
    (tmp_path / "pip.py").write_text("import sys; print('pip', *sys.argv[1:])")
    if installed != "nothing":
        (tmp_path / "torch-2.13.0.dist-info").mkdir()
        (tmp_path / "torch-2.13.0.dist-info/METADATA").write_text("Name: torch\n")
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/version.py").write_text(f"cuda = {installed!r}")
    # -S: as in a new environment, there is only the standard library.
    command = [sys.executable, "-S", "-m", "launcher.driver", "2.13.0"]
    env = os.environ | driver(cuda, sm) | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    calls = [line for line in done.stdout.splitlines() if line.startswith("pip")]
    assert calls == ([f"pip install {wanted} --quiet"] if wanted else [])
    assert ("driver 525" in done.stderr) == (cuda == 11080)


def test_make_fits_the_pinned_torch_before_pip_chooses_one_and_again_later():
    def commands(*flags):
        make = [tool("make"), "--dry-run", "--no-print-directory", *flags, "install"]
        return subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()

    (pin,) = (line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))
    fit = f".venv/bin/python -m launcher.driver {pin.removeprefix('torch==')}"
    anew = commands("--always-make")
    assert anew.index(fit) < next(index for index, line in enumerate(anew) if "pip install" in line)
    assert commands("--old-file=.venv/.installed") == [fit]


def test_each_build_has_kernels_for_the_cards_that_it_is_chosen_for():
    if not (published := getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {})).keys() >= {"12.9", "13.0"}:
        pytest.skip("this torch does not list the builds of the pinned one")
    for cuda in ((12, 0), (13, 0)):
        for card in ((6, 0), (7, 0), (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)):
            build = Driver(cuda, (card,)).best_build
            assert has_kernels([f"sm_{sm}" for sm in published[build]["x86_64"]], card), (build, card)


def test_kernels_run_within_their_generation_and_ptx_on_any_later_card():
    assert has_kernels(["sm_80", "sm_90a"], (8, 9)) and has_kernels(["compute_90"], (12, 0))
    assert not has_kernels(["sm_86", "compute_90"], (8, 0)) and not has_kernels(["sm_90"], (10, 0))


def refusal(monkeypatch, driver, build):
    """Of a supervised rank with `device: auto`."""
    monkeypatch.setenv(FOLDER_VARIABLE, "folder")
    monkeypatch.setattr(device, "read_driver", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch, "__version__", "2.13.0+local")
    with pytest.raises(InputError) as caught:
        device.choose_device(load_recipe("tiny", ["train.device=auto"]).recipe.train, Ranks())
    return outcome_of(caught.value, 0)


@pytest.mark.parametrize(
    ("driver", "build", "kind", "said"),
    [
        (Driver((12, 8), ((9, 0),)), "13.0", Kind.REFUSED, CU126),
        (Driver((12, 8), ((9, 0),)), None, Kind.REFUSED, CU126),
        (Driver((13, 0), ((9, 0),)), None, Kind.REFUSED, "pip install torch===2.13.0`"),
        (Driver((11, 8), ((8, 0),)), "12.6", Kind.REFUSED, "needs driver 525"),
        (None, "13.0", Kind.REFUSED, "libcuda.so.1 is missing"),
        (Driver((13, 0)), "13.0", Kind.UNFIT, "Check nvidia-smi"),
    ],
)
def test_only_a_fitting_torch_that_finds_no_gpu_blames_the_node(monkeypatch, driver, build, kind, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "_has_device_files", lambda: not (driver and driver.cards))
    outcome = refusal(monkeypatch, driver, build)
    assert outcome.kind == kind and said in outcome.message


def test_a_card_that_the_build_has_no_kernels_for_is_refused(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0)}
    answers |= {"get_device_name": "Tesla V100", "get_arch_list": ["sm_75", "sm_90"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    outcome = refusal(monkeypatch, Driver((13, 0), ((7, 0),)), "13.0")
    assert outcome.kind == Kind.REFUSED and "Tesla V100" in outcome.message and CU126 in outcome.message


@pytest.fixture
def old_node(new_job, driver, tmp_path):
    """A job whose torch says that it was built for CUDA 13, on H100s with driver 570."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(AS_BUILT_FOR_13)
    job = new_job(scripted=False, env=driver(12080, 90))
    job.env["PYTHONPATH"] = os.pathsep.join([str(site), job.env["PYTHONPATH"]])
    return job


@pytest.mark.slow
def test_an_old_driver_ends_a_slurm_job_at_once_and_no_node_is_blamed(cluster, old_node, runs):
    flags = ["--nodes=2", "--gpus-per-node=1", "--cpus-per-task=2"]
    number = cluster.sbatch(old_node, flags, runs.arguments("run"))
    assert cluster.wait_until_over(number, old_node) == ("FAILED", 2), old_node.output()
    assert old_node.story() == ["launch", "give_up"] and cluster.field(number, "ExcNodeList") == "(null)"
    assert "needs driver 580" in old_node.output() and old_node.output().count(CU126) == 1


@pytest.mark.slow
def test_a_rank_under_another_launcher_does_not_fall_back_to_the_cpu(old_node, runs):
    # DeepSpeed's launcher is known by CROSS_RANK, and sets the other on any machine.
    old_node.env |= {"CROSS_RANK": "0", "CUDA_VISIBLE_DEVICES": "0"}
    assert CU126 in old_node.start(sys.executable, RUN_PY, *runs.arguments("run")).wait(2).err
    assert not old_node.run.exists()
