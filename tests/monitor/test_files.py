import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.monitor import timeline
from launcher.monitor.history import read_history
from launcher.monitor.timeline import LineFile, Tail, lines_after, read_lines
from tests.monitor.folders import log_step

DAMAGE = [b"", b"\0\0\0", b'{"step": 3, "lo', b"\xff\xfe", b"[1]", b"null", b'{"step": "x"}', b"[" * 5000]


def test_a_file_cut_at_any_byte_gives_the_lines_before_the_cut(folder):
    path = folder.start().train(3).run / "metrics.jsonl"
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert list(read_history(folder.run).steps["step"]) == [1, 2, 3][: whole[:size].count(b"\n")]


@settings(deadline=None, database=None)
@given(st.lists(st.sampled_from([None, None, *DAMAGE]), max_size=12), st.integers(0, 12), st.integers(1, 60))
def test_reading_forwards_and_backwards_agree_whatever_the_damage(tmp_path_factory, parts, step, block_bytes):
    path = tmp_path_factory.getbasetemp() / "damaged.jsonl"
    texts = [json.dumps({"step": n}).encode() if part is None else part for n, part in enumerate(parts)]
    path.write_bytes(b"".join(text + b"\n" for text in texts) + b'{"step": 99}')
    good = [n for n, part in enumerate(parts) if part is None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "_BLOCK_BYTES", block_bytes)
        assert [line["step"] for line in read_lines(path) if line["step"] != "x"] == good
        later, size = lines_after(path, step)
    assert [line["step"] for line in later] == [n for n in good if n > step]
    assert size == sum(len(text) + 1 for text in texts[: max([-1, *(n for n in good if n <= step)]) + 1])


def test_a_resume_drops_later_steps_samples_and_a_cut_line(folder):
    folder.start()
    for _ in range(3):
        folder.train(2).evaluate(1.0).metrics.samples(folder.step, [{"text": "a"}])
    with (folder.run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 7, "lo')
    folder.start(step=4).train(2)
    written = [json.loads(line) for line in (folder.run / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in written] == [1, 2, 2, 3, 4, 4, 5, 6]
    assert [line["step"] for line in read_lines(folder.run / "samples.jsonl")] == [2, 4]


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
def test_a_resume_keeps_the_lines_that_someone_appended(folder, name):
    mine = ['{"step": 2, "hellaswag": 0.3}', '{"step": 6, "hellaswag": 0.4, "time": 1}', "# lr was too high"]
    path = folder.start().run / name
    for line in [None, *mine]:
        folder.train(2).metrics.samples(folder.step, [{"text": "a"}])
        with path.open("a") as file:
            file.write(f"{line}\n" if line else "")
    with path.open("ab") as file:
        file.write(b'\0\0\0ss": 2}\n{"st')
    folder.start(step=2).train(2).metrics.samples(4, [{"text": "a"}])
    written = path.read_text().splitlines()
    assert [line for line in written if line in mine] == mine
    ours = [json.loads(line)["step"] for line in written if line not in mine]
    assert ours == ([1, 2, 3, 4] if name == "metrics.jsonl" else [2, 4])


def test_a_line_is_strict_json_with_perplexity_and_any_further_metric(folder):
    for step, loss in enumerate([math.log(50), 1e4, math.nan], start=1):
        log_step(folder.metrics, step, loss=loss, kl=0.25)
    text = (folder.run / "metrics.jsonl").read_text()
    first, huge, broken = (json.loads(line, parse_constant=pytest.fail) for line in text.splitlines())
    assert (first["perplexity"], first["kl"], first["mfu"]) == (pytest.approx(50), 0.25, 0.25)
    assert (huge["loss"], huge["perplexity"], broken["loss"], broken["perplexity"]) == (1e4, None, None, None)


def test_values_that_are_no_numbers_read_as_missing(folder):
    text = '{"step": 1, "loss": 2}\n{"step": 2, "loss": "x", "lr": [1]}\n{"step": 3, "loss": Infinity}\n'
    (folder.run / "metrics.jsonl").write_text(text)
    steps = read_history(folder.run).steps
    assert (len(steps), steps.names, list(steps.known("loss"))) == (3, ["step", "loss"], [2])


def test_a_tail_reads_each_line_once_and_waits_for_a_half_written_one(tmp_path):
    path = tmp_path / "growing.jsonl"
    tail, seen = Tail(path), []
    for piece in (b'{"n": 1}\n{"n"', b"", b': 2}\n{"n": 3}\n'):
        with path.open("ab") as file:
            file.write(piece)
        seen.append([line["n"] for block in tail.blocks() for line in block])
    assert seen == [[1], [], [2, 3]]


def test_appending_after_a_cut_line_loses_only_that_line(tmp_path):
    (tmp_path / "file").write_text('{"n": 1}\n{"n"')
    LineFile(tmp_path / "file").append({"n": 3})
    assert list(read_lines(tmp_path / "file")) == [{"n": 1}, {"n": 3}]


def test_a_full_disk_costs_one_warning(warnings):
    file = LineFile(Path("/dev/full"))
    for number in range(3):
        file.append({"n": number})
    assert len(warnings) == 1 and "No space left" in warnings[0]
