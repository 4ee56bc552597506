"""The lease, and checkpoints in a real S3 server, with faults at every request."""

import re
import shutil
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from launcher.checkpoint import lease, store
from launcher.checkpoint.fetch import as_folder, step_url
from launcher.checkpoint.lease import Lease, LeaseLost, is_held
from launcher.checkpoint.load import Reader
from launcher.checkpoint.manifest import RunIdentity
from launcher.checkpoint.saved import open_latest
from launcher.checkpoint.uploads import RemoteStore, Uploads, send_shards
from launcher.checkpoint.verify import verify
from launcher.core import bucket
from launcher.core.errors import DamagedCheckpoint, InputError, PretrainError
from launcher.core.position import Skip
from launcher.core.redaction import redact
from launcher.monitor import remote_records
from launcher.recipe.load import load_recipe
from launcher.recipe.sections import Checkpoint
from launcher.train.remote_run import restored, send_last_records
from tests.checkpoint import states
from tests.checkpoint.states import blank, rows, run_state, same, save, save_as_ranks, values, whole


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(bucket, "RETRIES", 0)
    for name, seconds in {"RENEW_S": 1000, "LAPSE_S": 0, "_POLL_S": 0.02}.items():
        monkeypatch.setattr(lease, name, seconds)


def uploads_of(run, url, **policy):
    return Uploads(run, RemoteStore(Lease(url)), Checkpoint(**policy), lambda: None)


def begin(uploads, run, step):
    send_shards(store.step_folder(run, step), step_url(uploads.remote.url, step), uploads.begin(step))


def upload(uploads, run):
    """The steps, in the order in which they went."""
    order = []
    while step := uploads.choose():
        begin(uploads, run, step)
        assert uploads.commit(step, [])
        order.append(step)
    return order


def keys(url):
    return sorted(
        each.url.removeprefix(f"{url}/checkpoints/") for each in bucket.objects(f"{url}/checkpoints")
    )


def test_a_lease_is_refused_while_it_is_renewed_and_free_once_released(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.3)
    monkeypatch.setattr(lease, "LAPSE_S", 100)
    with closing(Lease(s3.url)):
        assert is_held(s3.url)
        with pytest.raises(InputError, match="is in use by process"):
            Lease(s3.url)
    assert not is_held(s3.url)
    Lease(s3.url).close()


def test_one_of_several_jobs_holds_a_lapsed_lease(s3):
    old, together = Lease(s3.url), threading.Barrier(4, timeout=60)
    s3.fault = lambda request: request.headers.get("if-match") and together.wait() and None

    def take(_):
        with suppress(InputError):
            return Lease(s3.url)

    (new,) = filter(None, bucket.in_parallel(take, range(4)))
    s3.fault = lambda request: None
    new.renew()
    with pytest.raises(LeaseLost):
        old.renew()


def test_a_lease_outlasts_an_outage_and_a_lost_answer(s3):
    held = Lease(s3.url)
    for fault in ("cut", "cut after"):
        s3.fault = lambda request, fault=fault: fault
        with pytest.raises(PretrainError, match="cut"):
            held.renew()
    s3.fault = lambda request: None
    held.renew()
    assert not held.is_lost


def test_a_cut_at_any_request_leaves_a_whole_checkpoint_and_no_litter(s3, tmp_path, monkeypatch):
    """The upload of step 2 deletes step 1, and then step 2 is saved again."""
    for name, step, seed in (("a", 1, 1), ("b", 2, 2), ("c", 2, 3)):
        shards = [rows(values(seed), rank, 2) for rank in range(2)]
        if name == "c":
            shutil.copytree(tmp_path / "b", tmp_path / "c")
        save_as_ranks(tmp_path / name, run_state(step), shards, extra_files={"tokenizer.json": b"{}"})
    upload(uploads_of(tmp_path / "a", live := f"{s3.url}/live"), tmp_path / "a")
    bucket.write(f"{step_url(live, 1)}/notes.txt", b"mine")
    cuts, found = [], []

    def keep_a_copy():
        cuts.append(url := f"{s3.url}/{len(cuts)}")
        for name in keys(live):
            bucket.copy(f"{live}/checkpoints/{name}", f"{url}/checkpoints/{name}")

    def before(request):  # Reads change nothing, so a kill at one is the same as at the next write.
        if request.method not in ("GET", "HEAD") and "/live/checkpoints/" in request.key:
            keep_a_copy()

    monkeypatch.setattr(bucket, "in_parallel", lambda request, items, *_: list(map(request, items)))
    s3.fault = before
    for run in (tmp_path / "b", tmp_path / "c"):
        upload(uploads_of(run, live, keep_last=1), run)
    keep_a_copy()
    for url in cuts:
        _, state = states.resume(as_folder(url))
        found.append(next(seed for seed in (1, 2, 3) if same(state, values(seed))))
        remote = RemoteStore(Lease(url))
        verify(url, lambda line: None)
        listed = {"step-000001/notes.txt"}
        for step in remote.steps:
            names = [*remote.manifest(step).files, "manifest.json", "tokenizer/tokenizer.json"]
            listed.update(f"step-{step:06d}/{name}" for name in names)
        assert keys(url) == sorted(listed)
    assert found == sorted(found) and set(found) == {1, 2, 3} and remote.steps == {2}


def test_a_commit_that_arrives_after_the_lease_was_taken_fails(s3, tmp_path):
    save(tmp_path, 1)
    begin(uploads := uploads_of(tmp_path, s3.url), tmp_path, 1)

    def take_over_first(request):
        if request.method == "PUT" and request.key.endswith("/manifest.json"):
            RemoteStore(Lease(s3.url))

    s3.fault = take_over_first
    with pytest.raises(bucket.Missing):
        uploads.commit(1, [])
    assert keys(s3.url) == []
    with pytest.raises(LeaseLost):
        begin(uploads, tmp_path, 1)


def test_the_newest_goes_first_and_the_keeping_rules_apply(s3, tmp_path):
    policy = {"keep_last": 2, "keep_every": 4}
    uploads = uploads_of(tmp_path, s3.url, **policy)
    for step in range(1, 11):
        save(tmp_path, step, Checkpoint(**policy), eval_loss=abs(step - 3))
    assert upload(uploads, tmp_path) == [10, 8, 4, 3, 9]
    assert s3.seen[
        max(n for n, r in enumerate(s3.seen) if "step-000009/" in r.key and r.method == "PUT")
    ].key.endswith("manifest.json")

    # A later job on an empty disk keeps the milestones, although it has no keep_every.
    save(later := tmp_path / "later", 11, eval_loss=5)
    upload(uploads_of(later, s3.url, keep_last=1), later)
    assert sorted({int(key[5:11]) for key in keys(s3.url)}) == [3, 4, 8, 11]


def test_an_upload_asks_nothing_about_old_milestones(s3, tmp_path):
    uploads, counts = uploads_of(tmp_path, s3.url, keep_last=1, keep_every=1), []
    for step in range(1, 7):
        s3.seen.clear()
        save(tmp_path, step, Checkpoint(keep_last=1, keep_every=1))
        assert upload(uploads, tmp_path) == [step]
        counts.append(len(s3.seen))
    assert len(set(counts[2:])) == 1


@pytest.mark.parametrize("keep_every", [2, None], ids=["an old milestone", "deleted"])
def test_uploads_go_on_whatever_became_of_the_best(s3, tmp_path, keep_every):
    policy = {"keep_last": 1, "keep_every": keep_every}
    uploads = uploads_of(tmp_path, s3.url, **policy)
    for step in range(2, 9):
        save(tmp_path, step, Checkpoint(**policy), best={"step": 2, "loss": 1.0})
        if step == 4 and not keep_every:
            shutil.rmtree(store.step_folder(tmp_path, 2))
        assert upload(uploads, tmp_path) == [step]


def test_a_checkpoint_that_is_damaged_while_it_waits_is_left_out(s3, tmp_path):
    shard = save(tmp_path, 1) / "rank-00000.safetensors"
    save(tmp_path, 2)
    shard.write_bytes(b"cut")
    assert upload(uploads_of(tmp_path, s3.url), tmp_path) == [2]


def test_a_shard_of_the_same_name_and_size_is_not_taken_for_ours(s3, tmp_path):
    for seed in (1, 2):
        save(run := tmp_path / str(seed), 1, seed=seed)
        upload(uploads_of(run, s3.url), run)
    assert same(states.resume(as_folder(s3.url))[1], values(2))


def test_a_rank_reads_only_its_part(s3, tmp_path):
    tensors = {"big": (4096, 64)}
    state = values(1, tensors)
    save_as_ranks(tmp_path, run_state(1), [rows(state, rank, 4) for rank in range(4)], tensors)
    upload(uploads_of(tmp_path, s3.url), tmp_path)
    s3.seen.clear()
    with Reader(as_folder(step_url(s3.url, 1))) as reader:
        for piece, expected in zip(rows(blank(tensors), 1, 2), rows(state, 1, 2), strict=True):
            reader.fill(piece)
            assert piece.data.equal(expected.data)
    needed = 3 * 2048 * 64 * 4
    assert needed < sum(request.sent_bytes for request in s3.seen) < 1.01 * needed


@pytest.mark.parametrize(
    "change", [lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda old: old[:-4], lambda old: b"", None]
)
def test_damage_in_the_bucket_is_found_and_damage_on_the_disk_is_mended_from_it(s3, tmp_path, change):
    uploads = uploads_of(tmp_path, s3.url)
    shard = save(tmp_path, 1) / "rank-00000.safetensors"
    upload(uploads, tmp_path)
    content, url = shard.read_bytes(), f"{step_url(s3.url, 1)}/{shard.name}"
    shard.write_bytes(change(content)) if change else shard.unlink()
    assert same(states.resume(tmp_path)[1], values(1))

    bucket.write(url, change(content)) if change else bucket.delete([url])
    with pytest.raises(InputError, match="1 of 1 checkpoint"):
        verify(s3.url, lambda line: None)
    with pytest.raises(DamagedCheckpoint), Reader(as_folder(step_url(s3.url, 1))) as reader:
        for piece in whole(blank()):
            reader.fill(piece)


def test_an_outage_is_not_taken_for_damage(s3, tmp_path):
    save(tmp_path, 1), save(tmp_path, 2)
    upload(uploads_of(tmp_path, s3.url), tmp_path)
    (store.step_folder(tmp_path, 2) / "rank-00000.safetensors").unlink()
    s3.fault = lambda request: (503, "SlowDown")
    with pytest.raises(PretrainError, match="throttling"):
        states.resume(tmp_path)
    assert states.steps(tmp_path) == [1, 2]


def recipe_of(run, url, keep_last=9):
    words = [f"output={run}", f"checkpoint.remote={url}", f"checkpoint.keep_last={keep_last}"]
    return load_recipe("tiny", words).recipe


def trained(run, *steps, loss=1, skips=(), identity=None):
    """Saves the steps, and writes a curve up to the last."""
    for step in steps:
        position = run_state(step).position.model_copy(update={"skips": skips})
        state = run_state(step, position=position, run=identity or RunIdentity(id="0" * 32))
        save_as_ranks(run, state, [whole(values(100 * loss + step))])
    lines = (f'{{"step": {step}, "loss": {loss}, "time": 0}}\n' for step in range(1, steps[-1] + 1))
    (run / "metrics.jsonl").write_text(curve := "".join(lines))
    return curve


def resumed(run, url):
    """The step and the curve from which a start in this folder goes on."""
    run.mkdir(exist_ok=True)
    with restored(recipe_of(run, url)):
        return states.resume(run)[0], (run / "metrics.jsonl").read_text()


def test_the_curve_in_the_bucket_reaches_its_checkpoint_all_through_a_rollback(s3, tmp_path):
    whole_curve = trained(run := tmp_path / "run", 2, 4)
    with restored(recipe := recipe_of(run, s3.url)) as remote:
        upload(remote.uploads, run)
        store.set_aside(store.step_folder(run, 4), "diverged")
        skip = Skip(step=2, tokens=0, samples={}, from_step=5, from_tokens=1, reason="")
        trained(run, 2, skips=(skip,))
        remote.send_results(with_model=False)
    send_last_records(recipe)
    assert bucket.read(f"{s3.url}/metrics.jsonl")[0].decode() == whole_curve
    with restored(recipe) as remote:
        begin(remote.uploads, run, 2)
        assert states.resume(as_folder(s3.url))[0] == 2

        # A copy by hand has the shards of the undone step, and of an upload that is under way.
        trained(run, 6, skips=(skip,))
        begin(remote.uploads, run, 6)
    for each in bucket.objects(s3.url):
        bucket.download(each, tmp_path / "copy" / each.url.removeprefix(f"{s3.url}/"))
    assert store.find_checkpoints(tmp_path / "copy") == [store.step_folder(tmp_path / "copy", 2)]


@pytest.mark.parametrize("has_lease", [True, False])
def test_a_stale_folder_takes_the_curve_and_every_checkpoint_from_the_bucket(s3, tmp_path, has_lease):
    trained(stale := tmp_path / "stale", 2)
    with restored(recipe_of(stale, s3.url)) as remote:
        upload(remote.uploads, stale)
    trained(stale, 4, 5)
    resumed(other := tmp_path / "other", s3.url)
    curve = trained(other, 4, 6, loss=2)
    with restored(recipe_of(other, s3.url)) as remote:
        upload(remote.uploads, other)
    bucket.delete([] if has_lease else [f"{s3.url}/{lease.LEASE}"])
    assert resumed(stale, s3.url) == (6, curve)
    assert len({store.read_whole(store.step_folder(run, 4)).checksum for run in (stale, other)}) == 1


def test_a_rollback_by_hand_deletes_nothing_though_its_folder_has_an_older_keep_last(s3, tmp_path):
    trained(run := tmp_path / "run", 1, 2, 3, 4)
    with restored(recipe_of(run, s3.url)) as remote:
        upload(remote.uploads, run)
    before = keys(s3.url)
    (stale := tmp_path / "stale").mkdir()
    with restored(recipe_of(stale, s3.url, keep_last=1)) as remote:
        remote.send_checkpoint(2)
    assert keys(s3.url) == before


def test_a_start_fetches_checkpoints_together_and_only_those_that_it_lacks(s3, tmp_path):
    trained(run := tmp_path / "run", 1, 2, 3, 4)
    with restored(recipe_of(run, s3.url)) as remote:
        upload(remote.uploads, run)

    def reads_an_older_one(request):
        return request.method == "GET" and re.search(r"step-00000[123]/", request.key)

    s3.seen.clear()
    resumed(run, s3.url)
    assert not any(map(reads_an_older_one, s3.seen))
    together = threading.Barrier(3, timeout=20)
    s3.fault = lambda request: reads_an_older_one(request) and together.wait() and None
    assert resumed(empty := tmp_path / "empty", s3.url)[0] == 4
    assert states.steps(empty) == [1, 2, 3, 4]


def test_runs_of_the_first_release_are_told_apart_without_ids(s3, tmp_path):
    formats = Path(__file__).parents[1] / "formats"
    first, other = (
        shutil.copytree(formats / name / "run", tmp_path / name) for name in ("version-1-longer", "version-1")
    )
    with restored(recipe_of(first, s3.url)) as remote:
        upload(remote.uploads, first)
        remote.send_results(with_model=True)
    trained(unrelated := tmp_path / "unrelated", 100)
    for run in (other, unrelated):
        with pytest.raises(InputError, match="holds another run"), restored(recipe_of(run, s3.url)):
            pass

    # Trained further, it has an id, which its model in the bucket lacks.
    saved = open_latest(str(first), None)
    trained(first, 8, identity=store.identity_of(saved.folder, saved.manifest))
    for _ in range(2):
        with restored(recipe_of(first, s3.url)) as remote:
            upload(remote.uploads, first)
    assert states.resume(as_folder(s3.url))[0] == 8


def test_each_line_of_the_log_is_redacted_once(s3, tmp_path, monkeypatch):
    records, seen = remote_records.RemoteRecords(tmp_path, Lease(s3.url)), []
    monkeypatch.setattr(remote_records, "redact", lambda text: seen.append(text) or redact(text))
    (log := tmp_path / "logs/rank-00000.log").parent.mkdir()
    first, second = (f"2026-01-01 00:00:00,000 INFO {n} HF_TOKEN=hunter2hunter{n}\n" for n in (1, 2))
    for text in (first, first + second[:-12], first + second, second):
        log.write_text(text)
        records.send(with_curve=True)
        assert bucket.read(f"{s3.url}/logs/rank-00000.log")[0].decode() == redact(text)
    assert "".join(seen).count(first) == 1


def test_a_secret_in_a_linked_checkpoint_is_not_uploaded(s3, tmp_path):
    linked = save(tmp_path / "other", 1, recipe={"model": {"options": {"api_key": "hunter2hunter2"}}})
    (run := tmp_path / "run").joinpath("checkpoints").mkdir(parents=True)
    store.step_folder(run, 1).symlink_to(linked)
    with pytest.raises(InputError, match="has a secret in its recipe"), restored(recipe_of(run, s3.url)):
        pass


def test_a_rollback_that_undoes_all_of_the_buckets_checkpoints_brings_its_curve_along(s3, tmp_path):
    trained(run := tmp_path / "run", 4)
    with restored(recipe_of(run, s3.url)) as remote:
        upload(remote.uploads, run)
        store.set_aside(store.step_folder(run, 4), "diverged")
        skip = Skip(step=2, tokens=0, samples={}, from_step=5, from_tokens=1, reason="")
        curve = trained(run, 3, loss=2, skips=(skip,))
        upload(remote.uploads, run)
    assert resumed(tmp_path / "empty", s3.url) == (3, curve)
