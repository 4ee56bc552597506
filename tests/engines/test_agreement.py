"""Every engine, stage and world size trains the same model as transformers in a plain loop."""

from functools import cache

import pytest
import torch

from tests.support.layouts import (
    BATCH,
    STAGES,
    assemble,
    initial_weights,
    own_world,
    recipe_for,
    train_each,
    train_one,
)
from tests.support.ranks import on_ranks
from tests.support.system import require_libaio

pytestmark = pytest.mark.slow

# The largest error in the loss, and relative error in the gradient's norm. See docs/reference/layouts.md.
BOUNDS = {"fp32": (1e-5, 1e-5), "bf16": (5e-3, 1e-2), "fp16": (1e-3, 1e-3)}
STATE_BOUNDS = {"fp32": 1e-4, "bf16": 0.035, "fp16": 0.008}
"""Of a tensor's relative error. In 16 bits, about twice the worst that is seen."""


def layout(engine, stage, ranks, precision="fp32", train=(), **sections):
    whole_share = (engine, stage) == ("deepspeed", 0) and precision != "fp32"
    own = {
        "precision": precision,
        "micro_batch": BATCH // ranks if whole_share else {1: 6, 2: 3, 3: 2}[ranks],
    }
    return recipe_for(engine, stage, train=own | dict(train), **sections)


def train(ranks, recipes):
    per_rank = on_ranks(ranks, train_each, recipes)
    for number, recipe in enumerate(recipes):
        curves = [curves[number] for curves in per_rank]
        assert all((c.losses, c.norms) == (curves[0].losses, curves[0].norms) for c in curves)
        curves[0].state = assemble(recipe, [curve.state for curve in curves])
    return per_rank[0]


_references = {}


def reference(recipe):
    # Imported here, so that the ranks, which import this module, need not import transformers.
    from tests.support.reference import reference_curve

    layout_keys = {"micro_batch", "precision", "activation_checkpointing", "compile", "loss", "kernels"}
    training = recipe.model_dump_json(exclude={"parallel": True, "train": layout_keys})
    if training not in _references:
        _references[training] = reference_curve(recipe)
    return _references[training]


def assert_matches_reference(recipe, curve):
    expected = reference(recipe)
    loss_bound, norm_bound = BOUNDS[recipe.train.precision]
    assert curve.losses == pytest.approx(expected.losses, abs=loss_bound, rel=0), recipe.parallel
    assert curve.norms == pytest.approx(expected.norms, rel=norm_bound), recipe.parallel
    assert curve.z_losses == pytest.approx(expected.z_losses, rel=norm_bound), recipe.parallel
    assert curve.state.keys() == expected.state.keys()
    for (name, kind), value in expected.state.items():
        error = (curve.state[name, kind] - value).norm() / value.norm()
        assert error < STATE_BOUNDS[recipe.train.precision], (recipe.parallel, name, kind)


@cache
def every_stage(ranks, precision):
    recipes = [layout(*stage, ranks, precision) for stage in STAGES]
    return dict(zip(STAGES, zip(recipes, train(ranks, recipes), strict=True), strict=True))


@pytest.mark.parametrize(("engine", "stage"), STAGES)
@pytest.mark.parametrize(
    ("ranks", "precision"), [(1, "fp32"), (2, "fp32"), (3, "fp32"), (1, "bf16"), (3, "bf16"), (2, "fp16")]
)
def test_losses_norms_weights_and_moments_match_transformers(ranks, precision, engine, stage):
    assert_matches_reference(*every_stage(ranks, precision)[engine, stage])


def check(ranks, recipes):
    for recipe, curve in zip(recipes, train(ranks, recipes), strict=True):
        assert_matches_reference(recipe, curve)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offloading_changes_nothing(precision):
    offloads = [("fsdp", 1, "optimizer"), ("fsdp", 3, "all"), ("deepspeed", 3, "all")]
    offloads += [("deepspeed", stage, "optimizer") for stage in (1, 2, 3)]
    check(3, [layout(e, s, 3, precision, parallel={"offload": offload}) for e, s, offload in offloads])


@pytest.mark.extended
def test_nvme_offload_changes_nothing_and_leaves_nothing(tmp_path):
    require_libaio()
    # DeepSpeed swaps only sub-groups of at least 1 MiB, so this model is wider.
    wide = {"hidden": 256, "ffn": 700, "init_std": 0.02}
    parallel = {"offload": "nvme", "nvme_path": str(tmp_path)}
    check(
        2,
        [
            layout("deepspeed", 3, 2, p, model=wide, optimizer={"lr": 1e-4}, parallel=parallel)
            for p in ("fp32", "bf16")
        ],
    )
    assert not list(tmp_path.iterdir())


def test_hybrid_sharding_changes_nothing():
    train = {"global_batch": 24, "micro_batch": 2}
    sizes = [(1, 2), (2, 2), (3, 2), (3, 1)]
    check(4, [recipe_for("fsdp", stage, train=train, parallel={"shard_size": size}) for stage, size in sizes])


def test_any_split_of_the_batch_gives_the_same_gradient():
    check(
        1, [layout(e, 2, 1, train={"micro_batch": size}) for e in ("fsdp", "deepspeed") for size in (1, 18)]
    )


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_recomputation_and_the_plain_loss_change_nothing(engine):
    settings = [{"activation_checkpointing": mode} for mode in ("elementwise", "selective", "full", 0.5)]
    settings.append({"loss": "plain"})
    # With biases, which ZeRO-3's own linear layer would add in place to a saved product. And with SGD,
    # since Adam magnifies the rounding of the key bias's gradient, which is nearly 0.
    sections = {"model": {"qkv_bias": True}, "optimizer": {"name": "sgd", "momentum": 0.9}}
    check(2, [layout(engine, 3, 2, train=train, **sections) for train in settings])


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_other_models_and_optimizers_match(engine):
    check(
        3,
        [
            layout(engine, 3, 3, model={"tie_embeddings": False, "qk_norm": True, "head_dim": 2}),
            layout(engine, 2, 3, model={"tie_embeddings": False}, optimizer={"name": "adam", "clip": None}),
            layout(engine, 3, 3, model={"qkv_bias": True}, optimizer={"name": "sgd", "momentum": 0.9}),
            layout(engine, 1, 3, optimizer={"name": "sgd", "lr": 0.1}),
        ],
    )


def test_initial_weights_are_identical_in_every_layout():
    recipes = [layout(*stage, 3, "bf16") for stage in STAGES]
    untrained = [r.model_copy(update={"train": r.train.model_copy(update={"steps": 0})}) for r in recipes]
    for curve in train(3, untrained):
        for name, weight in initial_weights(recipes[0]).items():
            assert torch.equal(curve.state[name, "weight"], weight)


def test_updates_far_below_bf16_resolution_reach_the_masters():
    recipes = [layout(*stage, 2, "bf16", optimizer={"lr": 1e-6}) for stage in STAGES]
    start, expected = initial_weights(recipes[0]), reference(recipes[0]).state
    for curve in train(2, recipes):
        for name, weight in start.items():
            moved, should_move = curve.state[name, "weight"] - weight, expected[name, "weight"] - weight
            assert (moved - should_move).norm() < 0.2 * should_move.norm()


def train_compiled(recipes):
    from torch._dynamo.utils import counters

    results = []
    with own_world() as world:
        for recipe in recipes:
            torch.compiler.reset()
            counters.clear()
            curve = train_one(recipe, world)
            results.append((curve, counters["stats"]["unique_graphs"], dict(counters["graph_break"])))
    return results


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_blocks_compile_into_one_graph(engine):
    modes = ("none", "elementwise", "selective", "full")
    recipes = [layout(engine, 3, 2, train={"compile": True, "activation_checkpointing": m}) for m in modes]
    for recipe, *per_rank in zip(recipes, *on_ranks(2, train_compiled, recipes), strict=True):
        curve, graphs, breaks = per_rank[0]
        curve.state = assemble(recipe, [each.state for each, *_ in per_rank])
        assert_matches_reference(recipe, curve)
        assert (graphs, breaks) == (1, {}), recipe.train.activation_checkpointing
