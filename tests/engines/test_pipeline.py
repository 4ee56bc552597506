"""A pipeline trains like transformers in a plain loop, beside every other kind of parallelism."""

import pytest

from tests.engines.test_agreement import assert_matches_reference, layout, train, train_compiled
from tests.engines.test_experts import GLM, MUON, QWEN, assert_balances_like_reference, on_four
from tests.support.layouts import assemble
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

TIED, UNTIED = {"layers": 5}, {"layers": 5, "tie_embeddings": False}
WINDOWS = {"layers": 5, "sliding_window": 5, "full_attention_every": 3}


def staged(ranks, stage=3, chunks=1, model=TIED, micro_batch=3, train=(), **sections):
    parallel = {"pipeline": ranks, "pipeline_chunks": chunks} | sections.pop("parallel", {})
    train = {"micro_batch": micro_batch, "steps": 3} | dict(train)
    return layout("fsdp", stage, 1, model=model, train=train, parallel=parallel, **sections)


def check(ranks, recipes):
    for recipe, curve in zip(recipes, train(ranks, recipes), strict=True):
        (assert_balances_like_reference if recipe.model.moe else assert_matches_reference)(recipe, curve)


def test_two_stages_plain_and_interleaved():
    check(
        2,
        [
            staged(2),
            staged(2, chunks=2, micro_batch=9),
            staged(2, 1, chunks=2, model=UNTIED, micro_batch=6, train={"activation_checkpointing": "full"}),
            staged(
                2, model=WINDOWS, train={"z_loss": 0.01, "loss": "plain", "activation_checkpointing": 0.5}
            ),
            staged(2, model={}, train={"precision": "fp16"}),
        ],
    )


def test_three_stages_with_a_middle_one():
    check(3, [staged(3), staged(3, chunks=2, model={"layers": 7, "mup_base_hidden": 8}, optimizer=MUON)])


def test_beside_every_kind_of_sharding():
    check(
        4,
        [
            on_four(TIED, pipeline=4),
            on_four(TIED, pipeline=2, pipeline_chunks=2),
            on_four(TIED, 0, pipeline=2, pipeline_chunks=2, optimizer=MUON),
            on_four(TIED, 1, pipeline=2, optimizer=MUON),
            on_four(TIED, 2, pipeline=2, pipeline_chunks=2, offload="all"),
        ],
    )


def test_beside_tensor_context_and_expert_parallelism():
    selective = {"activation_checkpointing": "selective"}
    check(
        4,
        [
            on_four(TIED, micro_batch=4, pipeline=2, pipeline_chunks=2, tensor=2, train=selective),
            on_four(TIED, micro_batch=4, pipeline=2, context=2),
            on_four(GLM | {"layers": 4}, pipeline=2, pipeline_chunks=2, expert=2, optimizer=MUON),
            # The first stage has no experts.
            on_four(QWEN | {"moe": QWEN["moe"] | {"dense_layers": 1}}, 0, pipeline=2, expert=2),
        ],
    )


def test_a_stages_blocks_compile_once():
    recipe = staged(2, chunks=2, train={"compile": True})
    per_rank = [curves[0] for curves in on_ranks(2, train_compiled, [recipe])]
    curve = per_rank[0][0]
    curve.state = assemble(recipe, [each.state for each, *_ in per_rank])
    assert_matches_reference(recipe, curve)
    assert [(graphs, breaks) for _, graphs, breaks in per_rank] == [(1, {}), (1, {})]
