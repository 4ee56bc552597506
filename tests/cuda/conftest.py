import fcntl
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from launcher.plan.estimate import Plan
from launcher.plan.layouts import changed
from tests.cuda.standin import install, subject

pytest.register_assert_rewrite("tests.cuda.checks")


@dataclass(frozen=True)
class Step:
    counts: dict
    """README.md describes the keys."""
    plan: Plan
    """For the layout that the step ran in. In a pipeline, its work and memory are the counted rank's."""


@pytest.fixture(scope="session")
def on_standin():
    """Runs a command on the stand-in, from the project's root, and expects an exit status."""

    def run(*command, status=0, env=None):
        variables = install.environment() | (env or {})
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
        done = subprocess.run(
            [*map(str, command)],
            env=variables,
            cwd=install.ROOT,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def step(on_standin, tmp_path_factory, worker_id):
    """`step("7b", 64, "model.layers=2")` counts a step of one rank. Tests that ask alike share a process."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent

    @cache
    def count(recipe, ranks, overrides, traffic, rank, env):
        words = (recipe, ranks, *overrides, *["--traffic"] * traffic, f"--rank={rank}")
        with (shared / f"step-{hashlib.sha256(repr((words, env)).encode()).hexdigest()}").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) == 0:
                print(*words, file=file)
                file.write(on_standin(sys.executable, "-m", "tests.cuda.step", *words, env=dict(env)).stdout)
            file.seek(0)
            file.readline()
            counts = json.loads(file.read() or pytest.fail("This step has failed in another test."))
        spec = subject.spec_of(recipe, overrides, tmp_path_factory.mktemp("subject"))
        settled = changed(spec.recipe, counts["layout"])
        return Step(counts, subject.plan_of(settled, spec.model.shape, ranks, rank))

    def ask(recipe, ranks, *overrides, traffic=False, rank=0, env=None):
        return count(recipe, ranks, overrides, traffic, rank, tuple(sorted((env or {}).items())))

    return ask
