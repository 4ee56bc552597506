"""Triton's kernels: in its interpreter on a CPU, and for real on a GPU."""

import ast
import os
import subprocess
import sys

import pytest

from tests.kernels import triton_checks as checks
from tests.support.system import require_module

pytestmark = [pytest.mark.slow, pytest.mark.device, pytest.mark.extended]


@pytest.fixture(autouse=True)
def _needs_triton():
    require_module("triton")


@pytest.fixture(scope="module")
def results():
    script = (
        "from tests.kernels.triton_checks import *\n"
        "print([errors_of_layers(), errors_of_layers(True), errors_of_losses(), far_rows_equal_near_ones()])"
    )
    return dict(zip(("layers", "compiled", "losses", "far"), run(script, checks.ENV), strict=True))


def run(script, env):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return ast.literal_eval(done.stdout.splitlines()[-1].replace("nan", "1e9"))


@pytest.mark.parametrize("what", ["layers", "compiled", "losses"])
def test_results_and_gradients_match_float64_on_awkward_shapes(results, what):
    assert results[what] and max(results[what]) < 1


def test_rows_past_two_to_the_31_elements_are_reached(results):
    assert results["far"] == [True] * 6


def test_every_kernel_compiles_for_ampere_and_hopper():
    for sizes in run(
        "from tests.kernels.triton_checks import *; print([compile_for(80), compile_for(90)])", {}
    ):
        assert len(sizes) == 7 and min(sizes.values()) > 1000
