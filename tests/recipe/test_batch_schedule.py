import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.core.errors import InputError, SettingError
from launcher.recipe.layout import BatchSchedule, ParallelDims, allowed_micro_batches, check_layout
from launcher.recipe.sections import Train


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 9), st.integers(1, 7), st.integers(10, 40), st.integers(1, 3000), st.integers(0, 30))
def test_closed_forms_agree_with_taking_the_steps(start, increment, full, ramp_tokens, first):
    ramp = {"start": start, "increment": increment, "tokens": ramp_tokens}
    batch_schedule = BatchSchedule.of(Train(global_batch=full, batch_ramp=ramp), 7)
    tokens = [0]
    for _ in range(80):
        tokens.append(tokens[-1] + 7 * batch_schedule.batch(tokens[-1]))
    sizes = [batch_schedule.batch(each) for each in tokens]
    assert sizes == sorted(sizes) and sizes[0] == start
    assert all((size == full) == (at >= ramp_tokens) for size, at in zip(sizes, tokens, strict=True))
    for step in range(first + 1, 81):
        assert batch_schedule.tokens_after(tokens[first], step - first) == tokens[step]
        for target in (tokens[step - 1] + 1, tokens[step]):
            assert batch_schedule.steps_to_reach(target, tokens[first]) == step - first
            assert batch_schedule.steps_to_reach(target, tokens[step]) == 0


def test_the_smaller_batches_share_the_ramps_tokens_equally():
    batch_schedule = BatchSchedule.of(Train(global_batch=14, batch_ramp={"start": 4, "tokens": 300}), 1)
    assert [batch_schedule.batch(at) for at in (0, 99, 100, 199, 200, 299, 300)] == [4, 4, 8, 8, 12, 12, 14]


def test_auto_chooses_among_micro_batches_that_split_every_batch(load):
    recipe = load(
        "train: {global_batch: 96, micro_batch: auto, batch_ramp: {start: 24, increment: 12, tokens: 1M}}"
    )
    assert allowed_micro_batches(recipe.train, ParallelDims(dp_shard=2)) == [1, 2, 3, 6]
    with pytest.raises(SettingError, match="a batch of 36, which 8 ranks cannot split"):
        check_layout(recipe, 8)


def test_every_batch_of_the_ramp_is_checked_against_the_layout(load):
    recipe = load("train: {global_batch: 96, micro_batch: 4, batch_ramp: {start: 12, tokens: 1M}}")
    check_layout(recipe, 3)
    with pytest.raises(SettingError, match=r"(?s)a batch of 12, .* multiples of 8, or lower"):
        check_layout(recipe, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {global_batch: 8, batch_ramp: {start: 8, tokens: 1M}}", "Start lower"),
        ("train: {batch_ramp: {start: 2}}", "batch_ramp.tokens is missing"),
        ("data: {sources: {a: x}, stages: [{after: 1B, weights: {b: 1}}]}", "gives a weight to b"),
        ("data: {sources: {a: x}, stages: [{after: 1B, weights: {a: 0}}]}", "no weight above 0"),
        (
            "data: {sources: {a: x}, stages: [{after: 1B, weight: {a: 1}}]}",
            "Did you mean data.stages.weights",
        ),
        ("data: {sources: {a: x}, stages: [{after: 120%, weights: {a: 1}}]}", "a share of the run"),
        (
            "data: {sources: {a: x}, stages: [{after: 2B, weights: {a: 1}}, {after: 1B, weights: {a: 1}}]}",
            "Stage 2 .* does not begin later",
        ),
    ],
)
def test_a_wrong_ramp_or_stage_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)
