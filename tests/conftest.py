import gc
import os
import secrets
import shlex
import shutil

import pytest

from launcher.core.bucket import _store
from tests.launch.cluster import slurm_cluster
from tests.launch.jobs import Job
from tests.support import bucket

# Tests run beside their own child processes, and idle OpenMP threads spin on the cores that those need.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# They download torch's CUDA build, so they run only when named, as `make test-cuda` does.
collect_ignore = ["cuda"]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked `extended`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("extended")])
        items[:] = [item for item in items if not item.get_closest_marker("extended")]
    # A file's tests go to one worker. So do all that share the Slurm cluster, and all that start nodes.
    for item in items:
        folder, file = item.path.parent.name, item.path.stem
        if "cluster" in item.fixturenames:
            group = "slurm"
        elif folder in ("launch", "doctor"):
            group = "nodes"
        else:
            group = f"{folder}-{file}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_configure():
    gc.set_threshold(100_000)  # With torch imported, the default spends a tenth of the time collecting.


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
def _no_site_slurm(tmp_path_factory):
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


@pytest.fixture(autouse=True, scope="session")
def _no_real_bucket():
    """Without `s3`, a bucket's client finds a closed port. It would look for a cloud's hosts."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
            patch.delenv(name)
        for name, value in bucket.environment("http://127.0.0.1:1").items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    with bucket.minio(tmp_path_factory.mktemp("minio") / "data") as port:
        yield port


@pytest.fixture
def s3(_minio, monkeypatch):
    """A proxy for the S3 server, which the environment names. `s3.url` is an empty prefix of its bucket."""
    with bucket.Proxy(_minio) as proxy:
        proxy.url = f"s3://{bucket.BUCKET}/{secrets.token_hex(4)}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
    _store.cache_clear()  # A later proxy may get this port, and the client its patched retries.


@pytest.fixture
def runs(tmp_path):
    from tests.support.runs import Runs

    return Runs(tmp_path)


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs, and ends whatever they leave. By default their ranks are scripted."""
    jobs = []

    def make(name="run", *, scripted=True, env=None):
        jobs.append(Job(tmp_path / name, env).rig(scripted=scripted))
        return jobs[-1]

    yield make
    for job in jobs:
        job.end()


@pytest.fixture
def job(new_job):
    return new_job()


@pytest.fixture(scope="session")
def _slurm():
    with slurm_cluster(nodes=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(_slurm):
    _slurm.wait_until_idle()
    yield _slurm
    _slurm.call("scancel", "--me")
