"""Saving in one process: what is written, when, in how much memory, and what a failure leaves."""

import math
import os
import subprocess
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch

from launcher.checkpoint import save as saving
from launcher.checkpoint.load import Reader
from launcher.checkpoint.manifest import LossScale, RunState, read_extra_files, read_manifest
from launcher.core.errors import PretrainError
from launcher.core.position import Change, Position
from launcher.core.slices import Slice
from launcher.recipe.sections import Checkpoint
from tests.checkpoint.states import (
    TOKENIZER_FILES,
    files_under,
    make_checkpointer,
    resume,
    run_state,
    same,
    save,
    steps,
    values,
    whole,
)

WHOLE = ["manifest.json", "rank-00000.safetensors", *(f"tokenizer/{name}" for name in TOKENIZER_FILES)]


def test_the_run_state_and_tokenizer_come_back(tmp_path):
    change = Change(step=1, tokens=64, samples={"web": 8}, before={"a.b": 1e-4}, after={"a.b": [None]})
    state = RunState(
        recipe={"z": {"größe": 0.1 + 0.2, "big": 2**70}, "a": [1.0, True]},
        position=Position(step=1_234_567, tokens=2**50, samples={"web": 9}, changes=(change,)),
        optimizer_steps=5,
        loss_scale=LossScale(scale=2.0**15, good_steps=3),
        skipped_in_a_row=2,
        sources={"web": "abc"},
        tokenizer="def",
        eval_loss=1 / 3,
    )
    checkpointer = make_checkpointer(tmp_path / "new" / "run")
    checkpointer.save(state, lambda: whole(values(0)))
    checkpointer.wait()
    folder = tmp_path / "new/run/checkpoints/step-1234567"
    manifest = read_manifest(folder)
    assert {field: getattr(manifest, field) for field in RunState.model_fields} == dict(state)
    assert list(manifest.recipe) == ["z", "a"]
    assert files_under(folder) == WHOLE
    assert {path.name: path.read_bytes() for path in (folder / "tokenizer").iterdir()} == TOKENIZER_FILES


def test_a_stalled_writer_still_writes_the_requested_step(tmp_path, monkeypatch):
    go_on, write_shard = threading.Event(), saving.write_shard
    monkeypatch.setattr(saving, "write_shard", lambda *args: go_on.wait(60) and write_shard(*args))
    live, checkpointer = values(1), make_checkpointer(tmp_path)
    checkpointer.save(run_state(1), lambda: whole(live))
    for step in (2, 3):
        for key, data in values(step).items():
            live[key].copy_(data)
    assert steps(tmp_path) == [] and not checkpointer.failed
    go_on.set()
    checkpointer.wait()
    assert same(resume(tmp_path)[1], values(1))


def test_successive_saves_each_hold_their_own_step(tmp_path):
    live, checkpointer = values(0), make_checkpointer(tmp_path)
    checkpointer.reserve(lambda: whole(live))
    for step in (1, 2, 3):
        for key, data in values(step).items():
            live[key].copy_(data)
        checkpointer.save(run_state(step), lambda: whole(live))
    checkpointer.wait()
    for step in (3, 2, 1):
        assert same(resume(tmp_path)[1], values(step))
        (tmp_path / f"checkpoints/step-{step:06d}").rename(tmp_path / str(step))


def test_streamed_slices_may_share_one_buffer(tmp_path):
    def slices():
        buffer = torch.empty(257 * 6)
        for piece in whole(values(1)):
            data = buffer[: piece.data.numel()].view(piece.data.shape).copy_(piece.data)
            yield Slice(piece.name, piece.kind, piece.offset, data)

    make_checkpointer(tmp_path, stream=True).save(run_state(1), slices)
    assert same(resume(tmp_path)[1], values(1))


def test_streamed_slices_must_come_in_the_same_order_twice(tmp_path):
    orders = iter([whole(values(1)), whole(values(1))[::-1]])
    with pytest.raises(PretrainError, match="changed during a save"):
        make_checkpointer(tmp_path, stream=True).save(run_state(1), lambda: next(orders))
    assert files_under(tmp_path) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_non_finite_value_is_never_committed(tmp_path, bad, stream):
    save(tmp_path, 1)
    before, diverged = files_under(tmp_path), values(2)
    diverged["b.proj", "exp_avg_sq"][6, 5] = bad
    checkpointer = make_checkpointer(tmp_path, Checkpoint(keep_last=1), stream=stream)
    with pytest.raises(PretrainError, match=r"step 2 failed.*b\.proj \(exp_avg_sq\) holds NaN"):
        checkpointer.save(run_state(2), lambda: whole(diverged))
        checkpointer.wait()
    assert files_under(tmp_path) == before


def test_a_failure_is_flagged_and_raised_by_the_next_save(tmp_path):
    checkpointer = make_checkpointer(tmp_path)
    checkpointer.save(run_state(1), lambda: whole(values(1))[1:])
    for thread in threading.enumerate():
        if thread.name == "checkpointer":
            thread.join()
    assert checkpointer.failed
    with pytest.raises(PretrainError, match=r"step 1 failed.*embed \(weight\) is missing"):
        checkpointer.save(run_state(2), lambda: whole(values(2)))
    assert files_under(tmp_path) == []


def test_everything_is_synced_before_the_commit_and_the_commit_before_any_deletion(tmp_path, monkeypatch):
    save(tmp_path, 1)
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: (events.append(Path(f"/proc/self/fd/{fd}").resolve()), fsync(fd))
    )
    monkeypatch.setattr(os, "replace", lambda old, new: (events.append((old, new)), replace(old, new)))
    folder = save(tmp_path, 2, Checkpoint(keep_last=1))
    committing, deleting = (n for n, event in enumerate(events) if isinstance(event, tuple))
    assert events[committing] == (folder / "manifest.json.draft", folder / "manifest.json")
    written = ["manifest.json.draft", *WHOLE[1:], "tokenizer", "."]
    assert {folder.parent, *(folder / name for name in written)} <= set(events[:committing])
    assert events[committing - 1] == events[committing + 1] == folder
    assert events[deleting][0] == tmp_path / "checkpoints/step-000001/manifest.json"


def test_saving_a_step_again_replaces_it(tmp_path):
    folder = save(tmp_path, 1)
    (folder / "notes.txt").write_text("mine")
    for seed in (2, 3):
        save(tmp_path, 1, seed=seed, eval_loss=seed)
        assert same(resume(tmp_path)[1], values(seed))
        assert read_manifest(folder).eval_loss == seed
        assert len(files_under(folder)) == len(WHOLE) + 1


def test_failing_to_save_a_step_again_leaves_the_first_save(tmp_path):
    save(tmp_path, 1)
    before = files_under(tmp_path)
    with pytest.raises(PretrainError, match="do not make up the model"):
        make_checkpointer(tmp_path, stream=True).save(run_state(1), whole(values(2))[1:].copy)
    assert files_under(tmp_path) == before
    assert same(resume(tmp_path)[1], values(1))


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting needs root; the tests with several ranks use a file size limit instead")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_disk_that_fills_at_any_point_is_named_and_freed(small_disk):
    run, filler = small_disk / "run", small_disk / "filler"
    save(run, 1)
    before, disk = files_under(run), os.statvfs(small_disk)
    for free_blocks in range(disk.f_bavail):
        filler.write_bytes(bytes((disk.f_bavail - free_blocks) * disk.f_frsize))
        try:
            save(run, 2, Checkpoint(keep_last=1))
            break
        except PretrainError as error:
            assert f"No space left on device. The disk mounted at {small_disk} " in str(error)
        assert files_under(run) == before
        assert same(resume(run)[1], values(1))
    assert free_blocks > 3
    assert steps(run) == [2]


def peak_mib(action):
    """Of numpy's allocations, which is where the buffers of a save and a load come from."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_memory_is_one_copy_of_the_share_and_that_is_reused(tmp_path):
    tensors, data = {"w": (4096, 4096)}, torch.ones(4096, 4096)

    def save_with(checkpointer, step):
        checkpointer.save(run_state(step), lambda: [Slice("w", "weight", (0, 0), data)])
        checkpointer.wait()

    checkpointer = make_checkpointer(tmp_path, Checkpoint(keep_last=1), tensors)
    assert 64 <= peak_mib(lambda: save_with(checkpointer, 1)) < 64 + 4
    assert peak_mib(lambda: save_with(checkpointer, 2)) < 4
    assert peak_mib(lambda: save_with(make_checkpointer(tmp_path, None, tensors, stream=True), 3)) < 4

    def load_columns():
        with Reader(tmp_path / "checkpoints/step-000003") as reader:
            reader.fill(Slice("w", "weight", (0, 1), data[:, 1:]))

    assert peak_mib(load_columns) < 16 + 4


def save_step_one(run, seed, tokenizer, extra_files):
    checkpointer = make_checkpointer(run, extra_files=extra_files)
    checkpointer.save(run_state(1, tokenizer=tokenizer), lambda: whole(values(seed)))
    checkpointer.wait()


@pytest.mark.parametrize(
    ("tokenizer", "first"), [(None, {}), ("same", {"tokenizer.json": b"{ }"})], ids=["added", "respelled"]
)
def test_a_step_is_saved_again_although_the_tokenizers_files_have_changed_since(tmp_path, tokenizer, first):
    """A rollback does that, and would otherwise end the run."""
    save_step_one(tmp_path, 1, tokenizer, first)
    save_step_one(tmp_path, 2, "same", TOKENIZER_FILES)
    before = files_under(tmp_path)
    with pytest.raises(PretrainError, match="another tokenizer"):
        save_step_one(tmp_path, 3, "other", TOKENIZER_FILES | {"more.json": b"{}"})
    assert files_under(tmp_path) == before

    folder = tmp_path / "checkpoints/step-000001"
    assert read_extra_files(folder, read_manifest(folder)) == TOKENIZER_FILES | first
    assert same(resume(tmp_path)[1], values(2))
