"""Each shipped recipe at full size, as rank 0 of the cluster that it asks for."""

import pytest

from launcher.recipe.load import load_recipe
from launcher.recipe.lookup import shipped_names
from tests.cuda import checks

# `tiny` and its kin are for a laptop's CPU, and alone train in fp32.
RECIPES = [
    pytest.param(name, marks=() if name in ("125m", "7b") else pytest.mark.extended)
    for name in shipped_names()
    if load_recipe(name).recipe.train.precision != "fp32"
]


@pytest.mark.parametrize("check", checks.OF_A_TRACED_STEP)
@pytest.mark.parametrize("name", RECIPES)
def test_a_shipped_recipe(step, name, check):
    slurm = load_recipe(name).recipe.slurm
    counted = step(name, slurm.nodes * slurm.gpus_per_node)
    check(counted.counts, counted.plan)
