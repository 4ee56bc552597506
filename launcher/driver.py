"""Read NVIDIA's driver version, and choose the build of torch that runs on it.

`make install` runs this as `python -m launcher.driver VERSION`, when there is only the standard library.
"""

import ctypes
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

_BUILDS = {"13.0": ((7, 5), (12, 9)), "12.6": ((5, 0), (9, 0)), "12.9": ((7, 5), (12, 9))}
"""torch's CUDA builds, the preferred first, with the oldest and newest card that each has kernels for."""
_ON_PYPI = "13.0"
_LEAST_DRIVER = {12: 525, 13: 580}
"""A build runs on any driver of its major CUDA version, or of a later one."""
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)")
_CAPABILITY_ATTRIBUTES = (75, 76)
"""CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR."""


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]
    """The newest CUDA that it supports."""
    cards: tuple[tuple[int, int], ...] = ()
    """The compute capability of each visible GPU."""

    def is_too_old_for(self, build: str) -> bool:
        return self.cuda[0] < _major(build)

    def runs(self, build: str | None) -> bool:
        """`build` is torch's CUDA version, and None for a CPU build."""
        if build is None or self.is_too_old_for(build):
            return False
        return build not in _BUILDS or all(_BUILDS[build][0] <= cc <= _BUILDS[build][1] for cc in self.cards)

    @property
    def best_build(self) -> str | None:
        return next(filter(self.runs, _BUILDS), None)


def read_driver() -> Driver | None:
    """Ask libcuda, which torch loads. Unlike NVML, it knows of NVIDIA's forward-compatibility package.

    This starts CUDA, which a forked child could then not use.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(query: str, *arguments: int) -> int:
        answer, function = ctypes.c_int(), getattr(cuda, query, None)
        return answer.value if function and function(ctypes.byref(answer), *arguments) == 0 else 0

    if not (version := ask("cuDriverGetVersion")):
        return None  # A toolkit's stub, which is there to link against.
    count = 0 if cuda.cuInit(0) else ask("cuDeviceGetCount")
    cards = []
    for device in (ask("cuDeviceGet", index) for index in range(count)):
        major, minor = (ask("cuDeviceGetAttribute", each, device) for each in _CAPABILITY_ATTRIBUTES)
        cards.append((major, minor))
    return Driver((version // 1000, version % 1000 // 10), tuple(cards))


def has_kernels(architectures: Sequence[str], card: tuple[int, int]) -> bool:
    """Whether torch's architectures cover a card: `sm_80` runs on 8.x, `compute_80` on any later one too."""
    listed = [
        (kind, divmod(int(number), 10)) for kind, number in _ARCHITECTURE.findall(" ".join(architectures))
    ]
    return not listed or any(own <= card and (kind == "compute" or own[0] == card[0]) for kind, own in listed)


def needs(build: str) -> str:
    return f"driver {least} or later" if (least := _LEAST_DRIVER.get(_major(build))) else "a newer driver"


def cure(driver: Driver | None, torch_version: str) -> str:
    """Say what to do about a build of torch that cannot use this node's GPUs."""
    if (build := driver.best_build if driver else _ON_PYPI) is None:
        return f"No build of torch runs on this driver and GPU: CUDA 12 needs {needs('12')}, and sm_50."
    command = shlex.join(_install_command(build, torch_version))
    return f"Install a torch that matches the driver and the GPU, with `{command}`."


def _major(build: str) -> int:
    return int(build.partition(".")[0])


def _install_command(build: str, torch_version: str) -> list[str]:
    """Name one build exactly, so that pip replaces another build of the same version."""
    pip, version = [sys.executable, "-m", "pip", "install"], torch_version.partition("+")[0]
    if build == _ON_PYPI:
        return [*pip, f"torch==={version}"]
    tag = "cu" + build.replace(".", "")
    return [*pip, f"torch=={version}+{tag}", f"--extra-index-url=https://download.pytorch.org/whl/{tag}"]


def _installed_build() -> str | None:
    """Return the installed torch's CUDA version, without the seconds that importing it takes."""
    try:
        path = metadata.distribution("torch").locate_file("torch/version.py")
    except metadata.PackageNotFoundError:
        return None
    build: str | None = runpy.run_path(str(path))["cuda"]
    return build


def install_fitting_build(torch_version: str) -> int:
    """Install the torch that fits the driver, if there is one and it is needed. Return pip's status."""
    driver = read_driver()
    if driver is None or driver.runs(_installed_build()):
        return 0
    if driver.best_build is None:
        print(f"{cure(driver, torch_version)} Only the CPU can be used.", file=sys.stderr)
        return 0
    print(f"Installing torch for CUDA {driver.best_build}, which fits this machine's driver.", flush=True)
    return subprocess.call([*_install_command(driver.best_build, torch_version), "--quiet"])


if __name__ == "__main__":
    sys.exit(install_fitting_build(sys.argv[1]))
