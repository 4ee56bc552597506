"""Triton's kernels and fp8, under both engines and with recomputation."""

import pytest
import torch

from launcher.core.errors import SettingError
from tests.engines.test_agreement import assert_matches_reference, reference
from tests.kernels.triton_checks import ENV
from tests.support.device import DEVICE
from tests.support.layouts import assemble, engine_for, recipe_for, train_each
from tests.support.ranks import most_ranks, on_ranks
from tests.support.system import require_module

pytestmark = [pytest.mark.slow, pytest.mark.device]


@pytest.mark.extended
def test_triton_kernels_train_the_same_model():
    require_module("triton")
    train = {"kernels": "triton", "steps": 2, "global_batch": 6}
    small = {"model": {"qk_norm": True, "layers": 1, "heads": 2, "kv_heads": 1}, "data": {"seq_len": 3}}
    recipes = [
        recipe_for("fsdp", 3, train=train | {"activation_checkpointing": "selective"}, **small),
        recipe_for("deepspeed", 3, train=train | {"activation_checkpointing": "full"}, **small),
    ]
    per_rank = on_ranks(most_ranks(2), train_each, recipes, env=ENV)
    for number, recipe in enumerate(recipes):
        per_rank[0][number].state = assemble(recipe, [curves[number].state for curves in per_rank])
        assert_matches_reference(recipe, per_rank[0][number])


def test_fp8_follows_fp32_less_closely_than_bf16_does():
    require_module("torchao")
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    layouts = [
        ("fsdp", 3, "none"),
        ("fsdp", 1, "selective"),
        ("deepspeed", 2, "none"),
        ("deepspeed", 3, "full"),
    ]
    recipes = [
        recipe_for(
            engine, stage, model={"ffn": 64}, train={"precision": "fp8", "activation_checkpointing": mode}
        )
        for engine, stage, mode in layouts
    ]
    recipes.append(recipe_for(model={"ffn": 64}, train={"precision": "bf16"}))
    *curves, bf16 = on_ranks(most_ranks(2), train_each, recipes)[0]
    expected = reference(recipes[0])
    for curve in curves:
        assert curve.losses == pytest.approx(expected.losses, abs=0.05) and curve.losses[0] != bf16.losses[0]
        assert curve.norms == pytest.approx(expected.norms, rel=0.1)


@pytest.mark.parametrize(
    ("train", "said"),
    [({"precision": "fp8"}, "multiples of 16. One is 50"), ({"kernels": "triton"}, "has no GPU")],
)
def test_what_the_kernels_cannot_do_is_refused(train, said):
    require_module("torchao" if "precision" in train else "triton")
    recipe = recipe_for(train=train)
    with pytest.raises(SettingError, match=said):
        engine_for(recipe, torch.device("cpu"), ranks=1)
