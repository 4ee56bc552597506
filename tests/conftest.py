import os
import shlex
import shutil

import pytest

# Tests run beside their own child processes, and idle OpenMP threads spin on the cores that those need.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# They download torch's CUDA build, so they run only when named, as `make test-cuda` does.
collect_ignore = ["cuda"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests go to one worker. So do all that share the Slurm cluster, and all that start nodes."""
    for item in items:
        folder, file = item.path.parent.name, item.path.stem
        if "cluster" in item.fixturenames:
            group = "slurm"
        elif folder in ("launch", "sweep"):
            group = "nodes"
        else:
            group = f"{folder}-{file}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True, scope="session")
def _own_token_cache(tmp_path_factory):
    """Keep tests out of the user's token cache, but let them share downloads and DeepSpeed's builds."""
    with pytest.MonkeyPatch.context() as patch:
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        for variable, folder in (("HF_HOME", "huggingface"), ("TORCH_EXTENSIONS_DIR", "torch_extensions")):
            patch.setenv(variable, os.environ.get(variable, f"{user_cache}/{folder}"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_foreign_slurm(tmp_path_factory):
    """Slurm's commands fail unless a test names its own cluster. They would look for the site's."""
    folder = tmp_path_factory.mktemp("slurm-clients")
    for name in ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
        if real := shutil.which(name):
            (folder / name).write_text(f'#!/bin/sh\n[ -n "$SLURM_CONF" ] && exec {shlex.quote(real)} "$@"\n')
            (folder / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        yield


@pytest.fixture
def runs(tmp_path):
    from tests.support.runs import Runs

    return Runs(tmp_path)
