import itertools
import os
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.core.errors import PretrainError, SettingError, TransientError
from launcher.core.position import Change, Position
from launcher.data.corpus import open_corpus
from launcher.data.loader import RunOrder, batches, epoch
from launcher.recipe.layout import BatchSchedule
from launcher.recipe.sections import Data

MILLION = 10**6
START = Position()


@pytest.fixture
def recipe(counting):
    """Sources a, b and c hold ids from one, two and three million on."""
    paths = {"a": counting(801, MILLION), "b": counting(300, 2 * MILLION), "c": counting(60, 3 * MILLION)}

    def recipe(seq_len=8, stages=(), **weights):
        sources = {name: {"path": paths[name], "weight": weight} for name, weight in weights.items()}
        return Data(seq_len=seq_len, validation=0, sources=sources, stages=stages)

    return recipe


def order_of(data, position=START, global_batch=6, seed=0, batch_schedule=None):
    corpus, batch_schedule = (
        open_corpus(data, None, 4 * MILLION),
        batch_schedule or BatchSchedule(data.seq_len, global_batch),
    )
    return RunOrder(corpus, data, seed=seed, batch_schedule=batch_schedule, position=position, run_tokens=800)


def train(data, steps, position=START, ranks=1, **settings):
    """The rows of some steps, gathered from all ranks, and the position after them."""
    order, parts = order_of(data, position, **settings), []
    for rank in range(ranks):
        with closing(batches(order, position, rank, ranks)) as loader:
            parts.append(list(itertools.islice(loader, steps)))
    assert all(part[-1].position == parts[0][-1].position for part in parts)
    ordered = [batch for step in zip(*parts, strict=True) for batch in step]
    assert all(np.array_equal(batch.inputs[:, 1:], batch.targets[:, :-1]) for batch in ordered)
    rows = np.concatenate([np.hstack([batch.inputs[:, :1], batch.targets]) for batch in ordered])
    return rows, Position.model_validate_json(parts[0][-1].position.model_dump_json())


def changed(position, key, before, after):
    at = position.model_dump(include={"step", "tokens", "samples"})
    return Position(**at, changes=(*position.changes, Change(**at, before={key: before}, after={key: after})))


def test_rows_are_the_samples_that_the_step_names(recipe):
    data = recipe(a=1, b=2)
    _, position = train(data, 3)
    rows, after = train(data, 1, position)
    pairs = order_of(data, position).samples(position)
    starts = [{"a": MILLION, "b": 2 * MILLION}[source] + 8 * index for source, index in pairs]
    assert rows.dtype == np.int64
    assert rows.tolist() == [list(range(start, start + 9)) for start in starts]
    assert after == Position(step=4, tokens=4 * 6 * 8, samples={"a": 8, "b": 16})


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_steps_hold_the_same_samples_on_any_number_of_ranks(recipe, ranks):
    data = recipe(a=0.5, b=0.3, c=0.4)
    assert np.array_equal(train(data, 12, ranks=ranks)[0], train(data, 12)[0])


def test_resuming_twice_across_an_epochs_end_changes_nothing(recipe):
    data = recipe(b=1, c=1)
    first, position = train(data, 4)
    second, position = train(data, 4, position, ranks=3)
    third, position = train(data, 4, position, ranks=2)
    whole, end = train(data, 12)
    assert np.array_equal(np.concatenate([first, second, third]), whole)
    assert position == end


def test_the_global_batch_only_cuts_one_order(recipe):
    data = recipe(a=0.5, b=0.3, c=0.2)
    first, position = train(data, 5, global_batch=7)
    second, _ = train(data, 5, changed(position, "train.global_batch", 7, 3), global_batch=3)
    assert np.array_equal(np.concatenate([first, second]), train(data, 1, global_batch=50)[0])


def test_the_seed_matters_and_the_order_of_sources_does_not(recipe):
    rows, _ = train(recipe(a=1, b=1, c=1), 9)
    assert np.array_equal(rows, train(recipe(c=1, a=1, b=1), 9)[0])
    assert not np.array_equal(rows, train(recipe(a=1, b=1, c=1), 9, seed=1)[0])


def test_without_weights_an_epoch_holds_each_sample_once(recipe):
    data = recipe(a=None, b=None, c=None)
    corpus = open_corpus(data, None, 4 * MILLION)
    assert corpus.samples == {"a": 100, "b": 37, "c": 7}
    assert corpus.epoch_samples == 144
    rows, position = train(data, 48, ranks=2)
    expected = [n * MILLION + 8 * index for n, size in [(1, 100), (2, 37), (3, 7)] for index in range(size)]
    assert sorted(rows[:144, 0]) == sorted(rows[144:, 0]) == expected
    assert epoch(corpus, position) == 2


def test_each_source_continues_through_new_weights_and_removal(recipe):
    mixtures = [{"a": 9, "b": 1}, {"a": 1, "b": 9}, {"b": 1, "c": 1}, {"a": 2, "b": 0, "c": 3}]
    position, parts = START, []
    for weights in mixtures:
        rows, position = train(recipe(**weights), 5, position)
        position = changed(position, "data.sources.a.weight", None, None)
        parts.append(rows[:, 0])
        for count in (10, 20, 30):
            drawn = Counter("_abc"[start // MILLION] for start in rows[:count, 0])
            assert drawn == Counter({n: count * w // sum(weights.values()) for n, w in weights.items()})
    starts = np.concatenate(parts)
    for number, name in enumerate("abc", start=1):
        alone, _ = train(recipe(**{name: 1}), 1, global_batch=position.samples[name])
        assert starts[starts // MILLION == number].tolist() == alone[:, 0].tolist()


@pytest.mark.parametrize("new", [4, 12, 32])
def test_a_branch_with_another_length_sees_only_new_text(counting, new):
    sources = {"a": {"path": counting(200_000)}, "b": {"path": counting(100_000, MILLION)}}
    before, position = train(Data(seq_len=8, validation=0.02, sources=sources), 10, global_batch=999)
    position = changed(position, "data.seq_len", 8, new)
    data = Data(seq_len=new, validation=0.02, sources=sources)
    first, position = train(data, 2, position, global_batch=30_000 // new)
    second, position = train(data, 2, position, global_batch=30_000 // new)
    held_out = np.unique([row for rows in order_of(data).corpus.validation(MILLION).values() for row in rows])
    targets = np.concatenate([*(rows[:, 1:].ravel() for rows in (before, first, second)), held_out])
    assert len(np.unique(targets)) == len(targets) == position.tokens + len(held_out)


def test_a_stage_begins_at_its_sample_and_each_source_goes_on_in_its_own_order(recipe):
    stages = [{"after": 8 * 20, "weights": {"b": 1}}, {"after": 0.5, "weights": {"a": 3, "c": 1}}]
    rows, position = train(recipe(a=1, b=0, c=0, stages=stages), 15)
    sources = (rows[:, 0] // MILLION).tolist()
    assert sources[:50] == [1] * 20 + [2] * 30
    assert all(sorted(sources[at : at + 4]) == [1, 1, 1, 3] for at in range(50, 87))
    alone, _ = train(recipe(a=1), 1, global_batch=position.samples["a"])
    assert np.array_equal(rows[rows[:, 0] < 2 * MILLION], alone)


def test_stages_in_tokens_and_shares_that_cross_are_refused(recipe):
    stages = [{"after": 0.5, "weights": {"a": 1}}, {"after": 8, "weights": {"a": 1}}]
    with pytest.raises(SettingError, match=r"Stage 2 .* after 8 tokens, and the one before it after 400"):
        order_of(recipe(a=1, stages=stages))


WEIGHTS = st.fixed_dictionaries(
    {"a": st.integers(1, 9), "b": st.integers(0, 9), "c": st.sampled_from([0, 0.3, 2])}
)


@settings(derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    weights=WEIGHTS,
    stages=st.dictionaries(st.integers(0, 1500), WEIGHTS, max_size=3),
    ramp_tokens=st.integers(1, 1500),
    starts=st.lists(st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 3, 6])), min_size=1, max_size=4),
)
def test_any_layouts_and_resumes_cut_one_order_that_seeking_finds(
    recipe, weights, stages, ramp_tokens, starts
):
    data = recipe(**weights, stages=[{"after": at, "weights": stages[at]} for at in sorted(stages)])
    batch_schedule, position, parts = BatchSchedule(8, 24, range(6, 24, 6), ramp_tokens), START, []
    for steps, ranks in starts:
        rows, position = train(data, steps, position, ranks=ranks, batch_schedule=batch_schedule)
        parts.append(rows)
    rows = np.concatenate(parts)
    assert position == order_of(data, batch_schedule=batch_schedule).after(START, position.step)
    assert np.array_equal(rows, train(data, 1, global_batch=len(rows))[0])
    for number, (name, size) in enumerate({"a": 100, "b": 37, "c": 7}.items(), start=1):
        own = rows[rows[:, 0] // MILLION == number, 0]
        assert len(own) == position.samples.get(name, 0)
        assert all(
            len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size)
        )


def test_a_batch_that_ranks_cannot_split_is_refused(recipe):
    with pytest.raises(ValueError, match="3 ranks cannot split step 1"):
        train(recipe(a=1), 1, global_batch=7, ranks=3)


def test_closing_ends_the_thread(recipe):
    order = order_of(recipe(a=1))
    earlier = set(threading.enumerate())
    loader = batches(order, START, 0, 1)
    next(loader)
    (thread,) = set(threading.enumerate()) - earlier
    assert thread.daemon
    loader.close()
    assert not thread.is_alive()


def test_a_failed_read_is_raised_in_the_consumer(recipe):
    data = recipe(a=1)
    order = order_of(data)
    Path(data.sources["a"].path).write_bytes(b"replaced")
    with pytest.raises(TransientError, match=r"counting-0\.npy changed while it was in use"):
        next(batches(order, START, 0, 1))


def test_a_file_that_is_cut_short_during_a_run_is_named(recipe):
    data = recipe(a=1)
    corpus = order_of(data).corpus
    corpus.sample("a", 0)
    os.truncate(data.sources["a"].path, 200)
    with pytest.raises(PretrainError, match=r"counting-0\.npy: it ends too early"):
        corpus.sample("a", 50)
