"""Each shipped recipe at full size, as rank 0 of the cluster that it asks for, and as its last stage."""

import pytest

from launcher.plan.speed import traffic_bytes
from launcher.recipe.load import load_recipe, shipped_names
from tests.cuda import checks

# `tiny` and its kin are for a laptop's CPU, and alone train in fp32.
RECIPES = [
    pytest.param(
        (name, place), id=f"{name}-{place}", marks=() if name in ("125m", "7b") else pytest.mark.extended
    )
    for name in shipped_names()
    if (recipe := load_recipe(name).recipe).train.precision != "fp32"
    for place in sorted({0, recipe.parallel.pipeline - 1})
]


@pytest.fixture(params=RECIPES)
def counted(request, step):
    name, place = request.param
    recipe = load_recipe(name).recipe
    ranks = recipe.slurm.nodes * recipe.slurm.gpus_per_node
    return step(name, ranks, traffic=True, rank=place * ranks // recipe.parallel.pipeline)


@pytest.mark.parametrize("check", checks.OF_A_TRACED_STEP)
def test_a_shipped_recipe(counted, check):
    check(counted.counts, counted.plan)


def test_the_plan_fits_and_wastes_little(counted):
    """Only at full depth: the room that a plan leaves for idle blocks is as large for two layers."""
    assert counted.plan.fits
    assert counted.counts["so_far"]["reserved_bytes"] >= 0.8 * counted.plan.memory.reserved_bytes


def test_the_plan_has_all_the_memory_traffic(counted):
    """It also has what test_loss.py adds to this count: a second read of the logits, and the head's sum."""
    work, traffic = counted.plan.work, counted.counts["traffic"]
    if work.teacher:
        pytest.skip("the plan has the teacher's traffic apart")
    moved = sum(each["bytes"] for kind, each in traffic.items() if kind not in ("matmul", "attention"))
    # The plan lacks this: compiled tensor parallelism joins the weights that share a gathered input.
    inward = work.shape.over_blocks(lambda each: each.numel if each.tp_dim == 0 else 0) / work.dims.tp
    joined = 2 * inward * work.width * work.accumulation if work.dims.tp > 1 else 0
    assert 0.97 * (moved - joined) <= traffic_bytes(work) * work.accumulation <= 1.1 * moved
