import pytest

from launcher.core.errors import SettingError
from launcher.recipe.layout import accumulation_steps, check_layout, micro_batches


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("train: {steps: 5, epochs: 1}", "train.steps and train.epochs"),
        ("train: {steps: null}", "no length"),
        ("model: {ffn: null}", "lacks model.ffn"),
        ("model: {kv_heads: 4}", "one of 1, 2, 3, 6"),
        ("model: {heads: 5}", "a multiple of 10"),
        ("model: {heads: 16}", "even width"),
        ("model: {head_dim: 7}", "even number"),
        ("model: {qk_norm: yes, qkv_bias: yes}", "no counterpart"),
        ("model: {hf: a, factory: 'b:c'}", "Keep one"),
        ("model: {rope_scaling: {type: yarn, factor: 2}}", "original_seq_len"),
        ("model: {rope_scaling: {type: linear, factor: 2, beta_fast: 9}}", "only to yarn"),
        (
            "model: {rope_scaling: {type: llama3, factor: 2, original_seq_len: 8, low_freq_factor: 4}}",
            "below",
        ),
        ("data: {sources: {}}", "is empty"),
        ("data: {sources: {web: {weight: null}}}", "data.sources.web has no weight"),
        ("data: {sources: {web: {weight: 0}, code: {weight: 0}}}", "Every weight"),
        ("data: {validation: {path: x, weight: 1}}", "Remove its weight"),
        ("optimizer: {momentum: 0.9}", "only to muon and sgd"),
        ("optimizer: {name: sgd, eps: 1e-6}", "only to adamw and adam"),
        ("schedule: {min_lr: 1}", "above optimizer.lr"),
        ("schedule: {decay_share: 0.2}", "only to wsd"),
        ("parallel: {shard_size: 2}", "only to fsdp"),
        ("parallel: {tensor: 2}", "only to fsdp"),
        ("parallel: {context: 2}", "only to fsdp"),
        ("parallel: {engine: fsdp, zero_stage: 0, shard_size: 2}", "shards nothing"),
        ("parallel: {offload: optimizer, zero_stage: 0}", "zero_stage to 1"),
        ("parallel: {offload: all, zero_stage: 2}", "zero_stage to 3"),
        ("parallel: {offload: nvme, nvme_path: x, zero_stage: 2}", "zero_stage to 3"),
        ("parallel: {offload: nvme}", "needs parallel.nvme_path"),
        ("parallel: {offload: nvme, nvme_path: x, engine: fsdp}", "fsdp cannot"),
    ],
)
def test_keys_that_disagree_are_refused_with_the_line(refusal, text, advice):
    message = refusal(text)
    assert message.startswith("child.yaml:2: ")
    assert advice in message


@pytest.mark.parametrize(
    "text",
    [
        "model: {heads: 5, head_dim: 8}",
        "model: {ffn: null, heads: 5, init_from: some/model}",
        "data: {sources: {web: {weight: 0}}}",
        "optimizer: {name: sgd, momentum: 0.9, betas: [0.9, 0.95]}",
        "parallel: {engine: fsdp, zero_stage: 0, offload: all}",
        "parallel: {offload: optimizer, zero_stage: 1}",
        "parallel: {offload: nvme, nvme_path: x, zero_stage: auto}",
    ],
)
def test_unusual_keys_that_agree_are_accepted(load, text):
    assert load(text) != load("")


@pytest.mark.parametrize("model", ["hf: gpt2", "factory: 'net.py:build'"])
def test_flash3_is_refused_for_an_external_model_when_the_recipe_is_loaded(refusal, model):
    message = refusal(f"train: {{attention: flash3}}\nmodel: {{{model}}}")
    assert message.startswith("child.yaml:2: train.attention is flash3")


def test_every_offered_micro_batch_consumes_exactly_the_global_batch():
    assert micro_batches(72, 2) == [1, 2, 3, 4, 6, 9, 12, 18, 36]
    assert [accumulation_steps(24, size, 3) for size in micro_batches(24, 3)] == [8, 4, 2, 1]


@pytest.mark.parametrize(
    ("global_batch", "advice"),
    [(104, "Use 96 or 128, or set micro_batch: auto."), (100, "Use 96 or 128."), (3, "Use 32.")],
)
def test_a_batch_that_cannot_be_split_gets_values_that_work(global_batch, advice):
    with pytest.raises(SettingError, match="8 ranks with micro_batch 4 cannot split") as caught:
        accumulation_steps(global_batch, 4, 8)
    assert str(caught.value).endswith(advice)


@pytest.mark.parametrize(
    ("text", "ranks", "key", "advice"),
    [
        ("", 8, "train.global_batch", "Use 96 or 104, or run on 5 ranks"),
        ("train: {micro_batch: 4}", 2, "train.global_batch", "micro_batch: auto"),
        ("parallel: {engine: fsdp, shard_size: 4}", 10, "parallel.shard_size", "1, 2, 5, 10"),
        ("parallel: {engine: fsdp, tensor: 2}", 5, "parallel.tensor", "4 or 6 ranks"),
        ("parallel: {zero_stage: 0}\ntrain: {micro_batch: 25}", 2, "parallel.zero_stage", "zero_stage: 1"),
    ],
)
def test_a_layout_is_refused_from_the_world_size_alone(load, text, ranks, key, advice):
    with pytest.raises(SettingError, match=advice) as caught:
        check_layout(load(text), ranks)
    assert caught.value.key == key


@pytest.mark.parametrize(
    "way_out",
    ["train.micro_batch=50", "train.micro_batch=auto", "train.precision=fp32", "parallel.engine=fsdp"],
)
def test_stage_0_is_refused_only_where_it_would_accumulate_in_16_bits(load, way_out):
    check_layout(load("parallel: {zero_stage: 0}\ntrain: {micro_batch: 25}", way_out), 2)


EAGER_FP8 = "train: {precision: fp8, compile: false}"


@pytest.mark.parametrize(
    "overrides",
    [(), ("train.activation_checkpointing=0.5",), ("parallel.zero_stage=auto", "parallel.offload=all")],
)
def test_eager_fp8_is_refused_at_deepspeeds_stage_3_before_any_rank_starts(load, overrides):
    with pytest.raises(SettingError, match="gathered weights") as caught:
        check_layout(load(EAGER_FP8, *overrides), 2)
    assert caught.value.key == "train.precision"


@pytest.mark.parametrize(
    "way_out",
    [
        *(f"train.activation_checkpointing={mode}" for mode in ("full", "1.0", "auto")),
        "train.compile=true",
        "parallel.zero_stage=auto",
        "parallel.engine=fsdp",
    ],
)
def test_eager_fp8_passes_where_some_layout_can_run_it(load, way_out):
    check_layout(load(EAGER_FP8, way_out), 2)
