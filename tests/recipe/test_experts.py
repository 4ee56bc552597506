"""`model.moe` and `parallel.expert`: defaults, refusals, and what a resume may change."""

import pytest

from launcher.core.errors import InputError
from launcher.recipe.changes import Effect, differences
from launcher.recipe.hf_config import config_from_shape, shape_from_config
from launcher.recipe.layout import check_layout
from launcher.recipe.load import load_recipe
from launcher.recipe.sections import Model
from launcher.recipe.shape import resolve_shape, with_shape

MOE = ["model.vocab=257", "model.moe={experts: 12, active: 2, ffn: 16}"]
SIGMOID, FSDP = "model.moe.router=sigmoid", "parallel.engine=fsdp"


def test_each_router_has_its_defaults_and_a_resolved_recipe_loads_again(load):
    for words, expected in (([], (0.01, None)), ([SIGMOID], (1e-4, 1e-3))):
        recipe = load("", *MOE, "model.ffn=null", *words)
        shape = resolve_shape(recipe.model)
        assert (shape.moe.balance_loss, shape.moe.bias_rate) == expected
        resolved = with_shape(recipe, shape)
        assert resolve_shape(type(recipe).model_validate(resolved.model_dump()).model) == shape


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["model.moe.active=13"], "there are 12 experts. Use 1 to 12"),
        (["model.moe.ffn=null"], "model.moe lacks model.moe.ffn"),
        (["model.moe.experts=1"], "model.moe.experts"),
        (["model.moe.dense_layers=2", SIGMOID], "Use 0 to 1"),
        (["model.moe.dense_layers=1", SIGMOID, "model.ffn=null"], "lacks model.ffn"),
        (["model.moe.dense_layers=1"], "Set model.qk_norm: true, or use router: sigmoid"),
        (["model.moe.renormalize=false"], "Set model.qk_norm: true"),
        (["model.moe.shared=1"], "Use router: sigmoid, or shared: 0"),
        (["model.moe.bias_rate=0.1"], "a softmax router has no bias"),
        (["model.qkv_bias=true"], "could not be exported"),
        (["model.sliding_window=8", SIGMOID], "Remove model.sliding_window"),
        (["model.sliding_window=8", "model.full_attention_every=2"], "a window on only some blocks"),
        (["parallel.expert=2"], "applies only to fsdp"),
        ([FSDP, "parallel.expert=5"], "Use one of 1, 2, 3, 4, 6, 12"),
        ([FSDP, "parallel.expert=2", "model.moe=null"], "this model has none"),
        ([FSDP, "parallel.tensor=2", SIGMOID, "model.moe.shared=1", "model.moe.ffn=15"], "a multiple of 2"),
        (["model.moe.top_k=2"], "Did you mean model.moe.active?"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(refusal, words, said):
    assert said in refusal("", *MOE, *words)


def test_the_degree_must_divide_the_ranks(load):
    with pytest.raises(InputError, match="Use one of 1, 2, or run on 8 or 12 ranks"):
        check_layout(load("", *MOE, FSDP, "parallel.expert=4"), 10)


def test_a_resume_may_change_the_degree_and_with_consent_the_balancing(load):
    before = load("", *MOE, SIGMOID, FSDP)
    for word, effect in {
        "parallel.expert=2": Effect.HARMLESS,
        "model.moe.balance_loss=0": Effect.TRAINING,
        "model.moe.bias_rate=0": Effect.TRAINING,
        "model.moe.active=3": Effect.IDENTITY,
        "model.moe=null": Effect.IDENTITY,
    }.items():
        assert [each.effect for each in differences(before, load("", *MOE, SIGMOID, FSDP, word))] == [effect]


def test_30b_a3b_has_the_published_counts_with_qwens_vocabulary():
    shape = resolve_shape(load_recipe("30b-a3b", ["model.vocab=151936"]).recipe.model)
    assert shape.parameter_count == 30_532_122_624
    assert round(shape.active_parameter_count, -8) == 3.4e9
    norms = 48 * (2 * 2048 + 2 * 128) + 2048
    assert shape.flops_per_token(4096, 0) == 6 * (shape.active_parameter_count - 151936 * 2048 - norms)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "glm4_moe"])
def test_a_config_that_leaves_keys_out_means_what_it_does_in_transformers(family):
    from transformers import AutoConfig

    given = {"partial_rotary_factor": 1.0} if family == "glm4_moe" else {}
    spelled_out = AutoConfig.for_model(family, **given).to_dict()
    assert shape_from_config({"model_type": family} | given, "it") == shape_from_config(spelled_out, "it")


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("glm4_moe", {"partial_rotary_factor": 0.5}),
        ("glm4_moe", {"n_group": 2}),
        ("glm4_moe", {"routed_scaling_factor": 2.5}),
        ("glm4_moe", {"attention_bias": True}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"mlp_only_layers": [1]}),
    ],
)
def test_a_config_that_computes_something_else_is_refused_by_its_key(family, keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        shape_from_config({"model_type": family, "partial_rotary_factor": 1} | keys, "it")


def test_init_from_takes_balancing_beside_it_but_no_other_experts(load):
    base = shape_from_config(config_from_shape(resolve_shape(load("", *MOE).model), 64), "it")

    def over(**moe):
        return resolve_shape(Model.model_validate({"init_from": "it", "moe": moe}), base).moe

    assert (over(balance_loss=0).balance_loss, over(balance_loss=0).experts) == (0, 12)
    with pytest.raises(InputError, match="experts is 8, but it has 12"):
        over(experts=8)


def test_another_router_drops_an_inherited_bias_rate(load):
    parent = "model: {moe: {experts: 4, active: 2, ffn: 16, router: sigmoid, bias_rate: 0.01}}"
    recipe = load(parent, "model.moe.router=softmax")
    assert recipe.model.moe.bias_rate is None


def test_a_mixtrals_recipe_starts_from_its_own_export(load):
    model = load("", *MOE).model
    shape = resolve_shape(model)
    exported = shape_from_config(config_from_shape(shape, 16), "final")
    assert exported.ffn != shape.ffn
    assert resolve_shape(model, exported).block == shape.block
