import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from launcher.plan.estimate import Plan
from launcher.plan.layouts import changed
from tests.cuda.standin import install, subject


@dataclass(frozen=True)
class Step:
    counts: dict
    """README.md describes the keys."""
    plan: Plan
    """For the layout that the step ran in."""


@pytest.fixture(scope="session")
def on_standin():
    """Runs a command on the stand-in, from the project's root, and expects an exit status."""

    def run(*command, status=0, env=None):
        variables = install.environment() | (env or {})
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
def step(on_standin, tmp_path_factory):
    """`step("7b", 64, "model.layers=2")` counts a step of rank 0. Tests that ask alike share one process."""
    known = {}

    def count(recipe, ranks, *overrides, traffic=False, env=None):
        words = (recipe, ranks, *overrides, *["--traffic"] * traffic)
        if (key := (words, str(env))) not in known:
            counts = json.loads(on_standin(sys.executable, "-m", "tests.cuda.step", *words, env=env).stdout)
            intent = subject.intent_of(recipe, overrides, tmp_path_factory.mktemp("subject"))
            plan = subject.plan_of(changed(intent.recipe, counts["layout"]), intent.shape, ranks)
            known[key] = Step(counts, plan)
        return known[key]

    return count
