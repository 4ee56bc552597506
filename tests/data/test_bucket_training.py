"""Batches and scored rows come from a bucket as from a disk: ahead of time, and through its faults."""

import itertools
import os
import shutil
import signal
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

from launcher.core import bucket
from launcher.core.errors import SettingError, TransientError
from launcher.data import loader, read_ahead
from launcher.data.loader import batches
from launcher.evaluate.trained import TrainedModel
from launcher.recipe.load import load_recipe
from launcher.train import trainer, waiting
from launcher.train.output_check import check_not_in_sources
from launcher.train.run_data import open_data
from launcher.train.spec import read_spec
from tests.data.buckets import corpus_of, data_of, fetched_bytes, upload
from tests.data.sources import write
from tests.data.test_loader import START, order_of
from tests.data.test_selection import lines
from tests.support.bucket import SECRET
from tests.support.ranks import on_ranks

SEQ_LEN, ROWS = 8, 6


@pytest.fixture
def url(s3, monkeypatch):
    """A source in which each id is the token's place."""
    monkeypatch.setattr(read_ahead, "ROWS_AHEAD", 12)
    monkeypatch.setattr(read_ahead, "_RETRY_S", 0.01)
    monkeypatch.setattr(bucket, "RETRIES", 0)
    Path("d").mkdir()
    for name, first in (("a", 0), ("b", 5000)):
        np.save(f"d/{name}.npy", np.arange(first, first + 5000, dtype="<u4"))
    upload(s3)
    return f"{s3.url}/d"


def loader_of(path, rank=0, ranks=1):
    return closing(batches(order_of(data_of(path, seq_len=SEQ_LEN, validation=0.1)), START, rank, ranks))


def taken(loader, steps):
    return [
        (each.inputs.tolist(), each.targets.tolist(), each.position)
        for each in itertools.islice(loader, steps)
    ]


def on_disk(steps, *share):
    with loader_of("d", *share) as loader:
        return taken(loader, steps)


def all_at_once(s3, count, after=0):
    """Hold `count` reads until all have come. A reader that waits for each answer breaks the barrier."""
    barrier, numbers = threading.Barrier(count, timeout=20), itertools.count(-after)
    s3.fault = lambda request: (barrier.wait() and None) or None if 0 <= next(numbers) < count else None
    return barrier


def test_a_rank_fetches_only_its_rows_and_a_bounded_number_ahead_all_at_once(s3, url):
    with loader_of(url, 1, 2) as loader:
        s3.seen.clear()
        barrier = all_at_once(s3, 12)
        assert taken(loader, 10) == on_disk(10, 1, 2) and not barrier.broken
        time.sleep(0.2)
        rows = fetched_bytes(s3, ".npy") / (4 * (SEQ_LEN + 1))
    assert 30 < rows <= (10 + 2) * ROWS // 2 + 12


def test_scored_rows_are_fetched_ahead_at_a_ranks_stride(s3, url):
    rows, expected = (
        corpus_of(path, seq_len=SEQ_LEN, validation=0.1).validation(400)["web"] for path in (url, "d")
    )
    barrier = all_at_once(s3, 8, after=2)
    for numbers in (range(1, 50, 3), [7, 7, -1, 0, 5, 6, 8]):
        assert [rows[n].tolist() for n in numbers] == [expected[n].tolist() for n in numbers]
    assert len(rows) == 50 and not barrier.broken


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (400, "ExpiredToken"), "cut", "cut halfway"])
def test_an_outage_is_waited_out(s3, url, caplog, fault):
    with loader_of(url) as loader:
        numbers = itertools.count()
        s3.fault = lambda request: fault if 10 <= next(numbers) < 40 else None
        assert taken(loader, 8) == on_disk(8)
    assert "Trying again for up to 300 s" in caplog.text and SECRET not in caplog.text


def test_a_long_outage_is_reported_by_name(s3, url, monkeypatch):
    monkeypatch.setattr(read_ahead, "PATIENCE_S", 0.1)
    with loader_of(url) as loader:
        s3.fault = lambda request: (503, "SlowDown")
        with pytest.raises(TransientError, match=rf"Cannot read {url}/.\.npy: .*throttling.* has lasted"):
            next(loader)


def test_a_loader_that_polls_yields_none_during_an_outage_and_then_misses_no_batch(s3, url):
    order = order_of(data_of(url, seq_len=SEQ_LEN, validation=0.1))
    s3.fault = lambda request: (503, "SlowDown")
    with closing(batches(order, START, 0, 1, poll_s=0.01)) as loader:
        assert [next(loader), next(loader)] == [None, None]
        s3.fault = lambda request: None
        assert taken(filter(None, loader), 2) == on_disk(2)


def test_closing_the_loader_ends_its_wait_for_the_bucket(s3, url, monkeypatch, caplog):
    monkeypatch.setattr(read_ahead, "ROWS_AT_ONCE", 1)
    with loader_of(url) as loader:
        numbers = itertools.count()
        s3.fault = lambda request: (503, "SlowDown") if next(numbers) > ROWS + 2 else None
        next(loader)
        deadline_s = time.monotonic() + 20
        while "Trying again" not in caplog.text:
            assert time.monotonic() < deadline_s
            time.sleep(0.01)
    assert "data-prefetch" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.parametrize("ignores_if_match", [False, True])
def test_a_replaced_object_stops_the_run_and_never_gives_its_tokens(s3, url, monkeypatch, ignores_if_match):
    if ignores_if_match:
        monkeypatch.setattr(bucket, "read_range", lambda *asked, read=bucket.read_range: read(*asked[:3]))
    with loader_of(url) as loader:
        found = taken(loader, 1)
        bucket.write(f"{url}/b.npy", Path("d/a.npy").read_bytes())
        with pytest.raises(TransientError, match=r"b\.npy was replaced while it was in use"):
            for _ in range(20):
                found += taken(loader, 1)
    assert found == on_disk(len(found))


def test_a_run_moves_into_a_bucket_on_its_curve_and_added_objects_join_it(s3, runs):
    for name in "ab":
        write(f"d/{name}.jsonl", lines(*(f"{name} {n * n} and so on" for n in range(60))))
    upload(s3)
    local = [f"data.sources.main={Path('d').absolute()}", "data.tokenizer=bytes", "train.steps=6"]
    local += ["checkpoint.every=3", "checkpoint.keep_last=2", "data.validation=0.05"]
    remote = [*local, f"data.sources.main={s3.url}/d", f"data.cache={s3.url}/cache"]
    runs.start("run", *local, f"eval.sets.own={Path('d/a.jsonl').absolute()}")
    expected = {key: runs.curve("run", key) for key in ("loss", "eval_loss", "eval_set/own")}
    model = TrainedModel(str(runs.folder / "run"))
    assert model.evaluate(f"{s3.url}/d/a*") == model.evaluate("d/a*") and all(expected.values())
    for folder in ("final", "checkpoints/step-000006"):
        shutil.rmtree(runs.folder / "run" / folder)

    bucket.write(f"{s3.url}/d/0.jsonl", lines("A late one. " * 20).encode())
    printed = runs.start("run", *remote, f"eval.sets.own={s3.url}/d/a.jsonl")
    assert "0.jsonl) were added to data.sources.main, and the run keeps to its own" in printed
    assert {key: runs.curve("run", key) for key in expected} == expected and fetched_bytes(s3, ".bin")

    recipe = load_recipe(runs.recipe, [f"output={runs.folder / 'run'}", *remote]).recipe
    for given_s, joining in ((time.time() - 3600, []), (time.time() + 1, ["data.sources.main"])):
        assert open_data(read_spec(recipe, allow_change=True, join_before=given_s)).corpus.joining == joining
    bucket.write(f"{s3.url}/d/b.jsonl", lines("Something else. " * 20).encode())
    with pytest.raises(SettingError, match=f"Changed: {s3.url}/d/b.jsonl"):
        open_data(read_spec(recipe, allow_change=True))


def terminate_rank_1_once_it_waits():
    read_ahead.ROWS_AHEAD, bucket.RETRIES, trainer.POLL_S = 4, 0, 0.05
    next_from, wait_for, is_out = loader._next_from, read_ahead._wait_for, threading.Event()

    def signalling(*given):
        if (batch := next_from(*given)) is None and is_out.is_set() and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return batch

    loader._next_from, read_ahead._wait_for = signalling, lambda *given: is_out.set() or wait_for(*given)


def test_ranks_that_wait_out_an_outage_save_when_one_is_told_to_stop(s3, runs):
    bucket.upload(runs.folder / "tokens.npy", f"{s3.url}/tokens.npy")
    source, metrics = f"data.sources.main={s3.url}/tokens.npy", runs.folder / "run/metrics.jsonl"
    s3.fault = lambda request: (503, "SlowDown") if metrics.exists() and metrics.stat().st_size else None
    runs.start("run", source, ranks=2, status=75, before=terminate_rank_1_once_it_waits)
    assert runs.saved_steps("run") == runs.curve("run", "step")[-1:] and runs.saved_steps("run")[0] < 12
    s3.fault = lambda request: None
    runs.start("run", source, ranks=2)
    runs.start("unbroken", ranks=2)
    assert runs.curve("run") == runs.curve("unbroken")


def wait_for_rank_1s_batch():
    """It comes on the third poll, and then never again."""
    dist.init_process_group("gloo")
    read_ahead.PATIENCE_S = waiting._GRACE_S = 0
    wait = waiting.BatchWait(SimpleNamespace(put=lambda votes: votes), lambda: False, 5, together=True)
    clock = SimpleNamespace(now=0)
    waiting.time = SimpleNamespace(perf_counter=lambda: clock.now)
    all_reduce = dist.all_reduce

    def vote(votes):
        is_missing = bool(votes[0])
        all_reduce(votes)
        clock.now += 1 if votes[0] and not is_missing else 0  # The other rank's poll.

    def coming(polls):
        for _ in range(polls * dist.get_rank()):
            clock.now += 1
            yield None
        yield "batch"

    dist.all_reduce = vote
    taken = wait.take(coming(3))
    with pytest.raises(TransientError, match="1 rank"):
        wait.take(coming(100))
    return taken


def test_only_the_late_rank_counts_its_wait_and_a_read_that_hangs_fails_all():
    assert on_ranks(2, wait_for_rank_1s_batch) == [("batch", 0), ("batch", 3)]


def test_a_source_that_would_take_in_the_runs_own_objects_is_refused(runs):
    def check(source, *words):
        words = ["output=out", f"data.sources.main=s3://b/{source}", *words]
        check_not_in_sources(load_recipe(runs.recipe, words).recipe, ["metrics.jsonl"])

    check("web", "checkpoint.remote=s3://b/web-run", "data.cache=s3://c/web")
    check("**/*.parquet", "checkpoint.remote=s3://b/run", "data.cache=s3://b/cache")
    with pytest.raises(SettingError, match=r"Set checkpoint\.remote to a place outside"):
        check("*/*.jsonl", "checkpoint.remote=s3://b/run")
    with pytest.raises(SettingError, match=r"Set data\.cache to a place outside"):
        check("web/", "data.cache=s3://b/web/cache")
