"""Setting the stand-in up in the user's cache, and the environment in which a process runs on it."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
TORCH = importlib.metadata.version("torch").partition("+")[0]

# Read on import, since the tests then point XDG_CACHE_HOME elsewhere.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_DEFAULT_HOME = _USER_CACHE / f"pretrain-cuda-standin/torch-{TORCH}-{sys.implementation.cache_tag}"
HOME = Path(os.environ.get("STANDIN_HOME") or _DEFAULT_HOME)
_VENV = HOME / "venv"
_PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": str(_VENV)}))


def environment(compiled: Path = HOME / "compiled") -> dict[str, str]:
    """This process's, changed so that Python finds torch's CUDA build, and that finds the stand-in."""
    libraries = install()
    return {
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN has no stand-in.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool costs more to start than two cores gain by it.
        "HF_HOME": str(_USER_CACHE / "huggingface"),
        **os.environ,
        "PYTHONPATH": _before("PYTHONPATH", HERE / "startup", ROOT, ROOT / "kernels", _PACKAGES),
        "LD_PRELOAD": _before("LD_PRELOAD", libraries / "libcuda.so.1"),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", libraries),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "STANDIN_HOME": str(HOME),
        # What is autotuned here is chosen blindly, and must never reach the caches of a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor"),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "XDG_CACHE_HOME": str(compiled / "user"),
    }


def _before(variable: str, *paths: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


@cache
def install() -> Path:
    """Returns the folder of the libraries. It is named for their sources, so checkouts can share the rest."""
    _check_machine()
    sources = [Path(__file__), *sorted((HERE / "c").iterdir())]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    libraries = HOME / "libraries" / digest[:16]
    libraries.parent.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_VENV / "installed").exists():
            _install_torch()
        if not libraries.exists():
            with tempfile.TemporaryDirectory(dir=libraries.parent) as draft:
                _build(Path(draft))
                Path(draft, "out").rename(libraries)
    return libraries


def _check_machine() -> None:
    if (machine := f"{platform.machine()} {platform.system()}") != "x86_64 Linux":
        sys.exit(f"The CUDA stand-in needs x86_64 Linux, and this is {machine}. `make test` runs without it.")
    if missing := [tool for tool in ("cc", "nm") if not shutil.which(tool)]:
        sys.exit(f"The CUDA stand-in needs {' and '.join(missing)}. Install gcc and binutils.")


def _install_torch() -> None:
    print(f"Installing the CUDA build of torch {TORCH}, about 5 GB, into {_VENV}.", file=sys.stderr)
    _run(sys.executable, "-m", "venv", "--clear", _VENV)
    pip = (_VENV / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check")
    with tempfile.TemporaryDirectory(dir=HOME) as wheels:
        # `===` and the platform pass over a CPU build, should the index have one.
        only_cuda = ("--only-binary=:all:", "--platform=manylinux_2_28_x86_64", f"torch==={TORCH}")
        _run(*pip, "download", "--no-deps", f"--dest={wheels}", *only_cuda)
        # These packages come first on the path, so those that the project has too keep their versions.
        pins = Path(wheels, "pins.txt")
        pins.write_text(re.sub(r"(?m)^torch==.*", "", (ROOT / "constraints.txt").read_text()))
        _run(*pip, "install", f"--constraint={pins}", *Path(wheels).glob("*.whl"))
    (_VENV / "installed").touch()


def _build(folder: Path) -> None:
    """One library answers for the driver, the runtime, cuBLAS, NCCL and NVML."""
    triton = _PACKAGES / "triton/backends/nvidia"
    headers = [
        *_PACKAGES.glob("nvidia/cu[0-9]*/include"),
        _PACKAGES / "nvidia/nccl/include",
        triton / "include",
    ]
    (folder / "nv").mkdir()
    (folder / "nv/target").touch()  # cuda_fp16.h includes it, for C++ alone. No wheel of torch's brings it.
    flags = ("-I.", "-O1", "-fPIC", "-Wall", "-Werror", *(f"-isystem{each}" for each in headers))
    _run("cc", "-c", *flags, *sorted((HERE / "c").glob("*.c")), cwd=folder)
    objects = sorted(folder.glob("*.o"))

    torch = [_PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    torch.append(_PACKAGES / "torch/lib/libcaffe2_nvrtc.so")
    wanted = {"cuInit", *_symbols("--dynamic", "--undefined-only", *torch)}
    wanted |= set(re.findall(r"\bcu[A-Z]\w+", (triton / "driver.c").read_text()))
    wanted |= set(re.findall(r'"(nvml\w+)"', Path(importlib.util.find_spec("pynvml").origin).read_text()))
    missing = sorted(wanted - _symbols("--defined-only", *objects))
    stubs = ["void count(double, const char *, ...);", *filter(None, map(_stub, missing))]
    (folder / "stubs.c").write_text("\n".join(stubs))

    (folder / "out").mkdir()
    library = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "out/libcuda.so.1")
    _run("cc", *library, *objects, "stubs.c", "-ldl", "-lpthread", cwd=folder)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / "out" / alias).symlink_to("libcuda.so.1")


def _stub(name: str) -> str | None:
    """For an entry point that the C files lack. A call is counted, so that no work can hide in one."""
    if name.startswith("nvml"):
        return f"int {name}() {{ return 3; }}"  # NVML_ERROR_NOT_SUPPORTED
    if name.startswith("__cuda"):  # They register thousands of kernels while torch loads.
        return f"int {name}() {{ return 0; }}"
    if re.match(r"cuda[A-Z]|cu(?!File)[A-Z]|cublas|nccl", name):
        return f'int {name}() {{ count(1, "ignored_calls/{name}"); return 0; }}'
    return None


def _symbols(*arguments: str | Path) -> set[str]:
    lines = subprocess.check_output(["nm", "--portability", *arguments], text=True).splitlines()
    return {re.split("[ @]", line)[0] for line in lines}


def _run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, check=True, cwd=cwd, stdout=sys.stderr)
