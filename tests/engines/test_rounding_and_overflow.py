"""The traps of 16-bit training, at every stage of both engines."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from launcher.model.decoder import DenseBlock
from launcher.model.parts import ModelParts
from tests.support.layouts import (
    STAGES,
    engine_around,
    own_state,
    own_world,
    recipe_for,
    take_step,
    trainer_for,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

LAYOUTS = [(*stage, "none") for stage in STAGES]
LAYOUTS += [("deepspeed", stage, "optimizer") for stage in (1, 2, 3)] + [("fsdp", 3, "all")]


class Sum(nn.Module):
    """Each of its 16 weights gets the gradient `size`."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, 4, device="meta"))

    def forward(self, size):
        return self.weight.float().sum() * size


def accumulate_small_gradients(recipes):
    sizes, sums = [1.0] + [1 / 1024] * 256, []
    with own_world() as world:
        for recipe in recipes:
            engine = engine_around(ModelParts(Sum(), []), recipe, world.device, accumulation=257)
            engine.fill(lambda piece: piece.data.zero_(), 0)
            for number, size in enumerate(sizes, start=1):
                engine.forward_backward(size, last=number == len(sizes))
            sums.append(engine.optimizer_step(1e-3, None, 1.0).item() / 4)
    return sums


def test_gradients_accumulate_in_fp32():
    layouts = [layout for layout in LAYOUTS if layout[:2] != ("deepspeed", 0)]
    recipes = [recipe_for(e, s, train={"precision": "bf16"}, parallel={"offload": o}) for e, s, o in layouts]
    sums = on_ranks(2, accumulate_small_gradients, recipes)[0]
    assert dict(zip(layouts, sums, strict=True)) == dict.fromkeys(layouts, 1.25)


def train_around_an_overflow(recipe, world, poison):
    trainer = trainer_for(recipe, world)
    results = [take_step(trainer, recipe, 0)]
    if poison is not None:

        def spoil(module, inputs, output):
            output.register_hook(lambda gradient: gradient * (poison if world.rank == 1 else 1))

        with trainer.engine.model.module.layers[0].register_forward_hook(spoil):
            results.append(take_step(trainer, recipe, 7))
    results.append(take_step(trainer, recipe, 1))
    return results, own_state(trainer.engine)


def overflow_on_one_rank(recipes):
    with own_world() as world:
        return [[train_around_an_overflow(r, world, poison) for poison in (None, math.inf)] for r in recipes]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_an_inf_on_one_rank_makes_all_skip_and_leaves_no_trace(precision):
    recipes = [
        recipe_for(
            e,
            s,
            train={"precision": precision, "global_batch": 12, "micro_batch": 3 if s else 6},
            parallel={"offload": o},
        )
        for e, s, o in LAYOUTS
    ]
    for on_rank in on_ranks(2, overflow_on_one_rank, recipes):
        for layout, ((clean, clean_state), (hit, hit_state)) in zip(LAYOUTS, on_rank, strict=True):
            assert [result.skipped for result in hit] == [False, True, False], layout
            assert hit[2] == clean[1], layout
            assert all(np.array_equal(a[3], b[3]) for a, b in zip(clean_state, hit_state, strict=True)), (
                layout
            )


def tables_seen_by_blocks(recipes):
    seen = []
    with own_world() as world:
        for recipe in recipes:
            trainer = trainer_for(recipe, world)
            block = trainer.engine.model.module.layers[1]

            def spy(x, cos, sin, documents, block=block):
                seen.append((cos.dtype, cos.float().numpy(), sin.float().numpy()))
                return DenseBlock.forward(block, x, cos, sin, documents)

            block.forward = spy
            take_step(trainer, recipe, 0)
    return seen


def test_rope_tables_reach_the_blocks_in_fp32():
    recipes = [recipe_for(*stage, train={"precision": "bf16", "micro_batch": 9}) for stage in STAGES]
    angles = np.arange(16)[:, None, None] * 500_000.0 ** (-np.arange(0, 8, 2) / 8)
    seen = on_ranks(2, tables_seen_by_blocks, recipes)[1]
    assert len(seen) == len(recipes)
    for dtype, cos, sin in seen:
        assert dtype == torch.float32
        np.testing.assert_allclose([cos, sin], [np.cos(angles), np.sin(angles)], atol=1e-6)
