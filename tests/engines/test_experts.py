"""A mixture of experts trains like transformers' in a plain loop, balancing included, in every layout."""

import pytest
import torch

from launcher.optim import rounds
from tests.engines.test_agreement import (
    BOUNDS,
    assert_matches_reference,
    layout,
    reference,
    train,
    train_compiled,
)
from tests.support.layouts import (
    STAGES,
    assemble,
    own_state,
    own_world,
    recipe_for,
    take_step,
    train_each,
    trainer_for,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

# The balance losses and the bias's rate are large, so that a fault in them shows.
QWEN = {"qk_norm": True, "moe": {"experts": 8, "active": 3, "ffn": 24, "balance_loss": 0.3}}
MIXTRAL = {"moe": {"experts": 4, "active": 2, "ffn": 10, "balance_loss": 0.3}, "sliding_window": 5}
GLM = {
    "layers": 3,
    "tie_embeddings": False,
    "moe": {"experts": 12, "active": 2, "ffn": 16, "router": "sigmoid", "shared": 2, "dense_layers": 1}
    | {"balance_loss": 0.3, "bias_rate": 0.02},
}
MUON = {"name": "muon"}


def with_moe(model, **keys):
    return model | {"moe": model["moe"] | keys}


def on_four(model, stage=3, micro_batch=2, train=(), optimizer=(), **parallel):
    train = {"global_batch": 16, "micro_batch": micro_batch, "steps": 3} | dict(train)
    return recipe_for("fsdp", stage, model=model, train=train, optimizer=optimizer, parallel=parallel)


def assert_balances_like_reference(recipe, curve):
    assert_matches_reference(recipe, curve)
    expected = reference(recipe)
    assert curve.balance_losses == pytest.approx(expected.balance_losses, rel=1e-5)
    assert curve.loads == expected.loads


def check(ranks, recipes):
    for recipe, curve in zip(recipes, train(ranks, recipes), strict=True):
        assert_balances_like_reference(recipe, curve)


def test_each_family_on_one_rank_with_any_micro_batch():
    models = [QWEN, MIXTRAL, GLM, with_moe(QWEN, renormalize=False, dense_layers=1, balance_loss=0)]
    models.append(with_moe(GLM, shared=0, active=1, renormalize=False) | {"qk_norm": True})
    sizes = (1, 18, 6, 9, 3)
    check(
        1,
        [layout("fsdp", 2, 1, model=m, train={"micro_batch": n}) for m, n in zip(models, sizes, strict=True)],
    )


def test_both_engines_at_every_stage():
    models = [GLM, QWEN, GLM, MIXTRAL, GLM, MIXTRAL, QWEN, GLM]
    check(3, [layout(*stage, 3, model=model) for stage, model in zip(STAGES, models, strict=True)])


def test_recomputation_counts_each_token_once():
    modes = [{"activation_checkpointing": mode} for mode in ("elementwise", "selective", "full", 0.7)]
    recipes = [layout("deepspeed", 3, 2, model=GLM, train=mode) for mode in modes]
    check(2, recipes + [layout("fsdp", 3, 2, model=GLM, train=m, parallel={"expert": 2}) for m in modes])


def test_expert_parallelism_beside_every_kind_of_sharding():
    check(
        4,
        [
            on_four(QWEN, expert=4),
            on_four(GLM, expert=2),
            on_four(MIXTRAL, 0, expert=2),
            on_four(GLM, 1, expert=4, shard_size=2),
            on_four(QWEN, 2, expert=2, shard_size=2),
            on_four(GLM, expert=2, offload="all"),
        ],
    )


def test_tensor_and_context_ranks_sum_a_sequences_counts():
    check(
        4,
        [
            on_four(GLM, tensor=2),
            on_four(QWEN, micro_batch=1, context=2),
            on_four(GLM, expert=2, tensor=2, train={"activation_checkpointing": "selective"}),
            on_four(MIXTRAL, expert=4, context=2),
            on_four(GLM, expert=4, tensor=2, context=2, train={"activation_checkpointing": "full"}),
        ],
    )


def train_in_small_rounds(recipes):
    rounds._ROUND_ELEMENTS = 2600  # Five of GLM's experts, so that each stack goes to several ranks.
    return train_each(recipes)


def test_muon_takes_each_expert_apart_and_mup_scales_the_router():
    mup = GLM | {"mup_base_hidden": 8}
    recipes = [
        on_four(mup, expert=2, optimizer=MUON),
        on_four(GLM, 0, expert=2, optimizer=MUON),
        on_four(GLM, tensor=2, optimizer=MUON),
        on_four(mup, expert=4),
        *(recipe_for("deepspeed", n, model=GLM, optimizer=MUON, train={"global_batch": 12}) for n in (1, 3)),
    ]
    for recipe, *curves in zip(recipes, *on_ranks(4, train_in_small_rounds, recipes), strict=True):
        curves[0].state = assemble(recipe, [curve.state for curve in curves])
        assert_balances_like_reference(recipe, curves[0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_near_fp32(precision):
    """Rounding sends a few tokens to other experts, so only step 1 keeps to a dense model's bounds."""
    recipes = [
        layout("deepspeed", 3, 2, precision, model=GLM),
        layout("deepspeed", 1, 2, precision, model=QWEN),
    ]
    recipes.append(layout("fsdp", 3, 2, precision, model=GLM, parallel={"expert": 2}))
    for recipe, curve in zip(recipes, train(2, recipes), strict=True):
        expected = reference(recipe)
        for steps, (loss_bound, norm_bound) in ((1, BOUNDS[precision]), (4, (0.01, 0.02))):
            assert curve.losses[:steps] == pytest.approx(expected.losses[:steps], abs=loss_bound, rel=0)
            assert curve.norms[:steps] == pytest.approx(expected.norms[:steps], rel=norm_bound)
            assert curve.balance_losses[:steps] == pytest.approx(
                expected.balance_losses[:steps], rel=norm_bound
            )


@pytest.mark.extended
def test_a_block_compiles_once_whatever_the_loads():
    model = with_moe(GLM, dense_layers=0) | {"layers": 2}
    recipes = [
        layout(
            "deepspeed", 3, 2, model=model, train={"compile": True, "activation_checkpointing": "selective"}
        ),
        layout("fsdp", 3, 2, model=model, train={"compile": True}, parallel={"expert": 2}),
    ]
    for recipe, *per_rank in zip(recipes, *on_ranks(2, train_compiled, recipes), strict=True):
        curve, graphs, breaks = per_rank[0]
        curve.state = assemble(recipe, [each.state for each, *_ in per_rank])
        assert_balances_like_reference(recipe, curve)
        assert (graphs, breaks) == (1, {})


def steps_from_a_bias(recipes, bias, loss_scale):
    found = []
    with own_world() as world:
        for recipe in recipes:
            trainer = trainer_for(recipe, world)
            for name in trainer.engine.model.biases:
                trainer.engine.model.module.get_buffer(name).copy_(bias)
            results = [take_step(trainer, recipe, step, loss_scale) for step in range(2)]
            found.append((results, own_state(trainer.engine)))
    return found


def test_a_rank_that_gets_no_tokens_hangs_nothing():
    recipes = [
        layout("fsdp", 3, 2, model=GLM, train={"activation_checkpointing": mode}, parallel={"expert": degree})
        for mode, degree in (("none", 1), ("none", 2), ("full", 2))
    ]
    bias = torch.tensor([9.0] * 3 + [0] * 9)
    (expected, _), *others = on_ranks(2, steps_from_a_bias, recipes, bias, 1.0)[0]
    for results, _ in others:
        for ours, theirs in zip(results, expected, strict=True):
            assert not any(sum(load[3:]) for load in ours.expert_loads)
            assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-5)


def test_a_skipped_step_leaves_the_bias_alone():
    recipes = [layout(engine, 2, 1, "fp16", model=GLM) for engine in ("fsdp", "deepspeed")]
    bias = torch.linspace(0, 0.1, 12)
    for recipe, (results, state) in zip(
        recipes, on_ranks(1, steps_from_a_bias, recipes, bias, 1e30)[0], strict=True
    ):
        assert all(result.skipped for result in results)
        saved = assemble(recipe, [state])["layers.2.mlp.gate.e_score_correction_bias", "weight"]
        assert torch.equal(saved, bias)
