"""The real `datasets` and `huggingface_hub` clients against a small hub on the loopback interface."""

import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launcher.data.tokenizer import load_tokenizer
from tests.support.hub import Repository, environment, serving

MAIN, OLD, LINES, NO_DATA = "a" * 40, "b" * 40, "c" * 40, "d" * 40
CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/train-*.parquet"}
  - {split: test, path: "en/test.parquet"}
- config_name: de
  data_files:
  - {split: train, path: "de/train.parquet"}
---
"""

# The clients read their settings on import, so they get a process of their own. It answers each line,
# a source or a tokenizer's name, with the result or the error.
CLIENT = """
import json, sys, time
def stay_local(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise RuntimeError(f"the test would have left this machine for {arguments[0]}")
sys.addaudithook(stay_local)
from launcher.data import corpus, opening, encoders, tokenizer
from launcher.data.prepare_limits import PrepareLimits, Task
from launcher.core.errors import PretrainError
from launcher.recipe.sections import Data
import datasets
encoders.BATCH_CHARS = 100
datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
datasets.config.STREAMING_READ_RETRY_INTERVAL = datasets.config.STREAMING_OPEN_RETRY_INTERVAL = 0
time.sleep = lambda seconds: None  # The clients wait long between their retries.
bytes_ = tokenizer.load_tokenizer("bytes")
for cache, source, task, limit in map(json.loads, sys.stdin):
    try:
        if isinstance(source, str):
            answer = tokenizer.load_tokenizer(source).fingerprint
        elif task:
            data = Data(seq_len=1, cache=cache, sources={"web": source})
            answer = opening.Opening(data.keyed_sources(), data, bytes_, 257).do_share(Task(*task))
        else:
            data = Data(seq_len=1, cache=cache, sources={"web": source})
            stream = corpus.open_corpus(data, bytes_, 257, PrepareLimits(limit)).splits["web"].stream
            answer = bytes_.decode(stream.read(0, len(stream))).split("<|endoftext|>")
    except PretrainError as error:
        answer = f"exit {error.exit_status}: {error}"
    print(json.dumps(answer), flush=True)
"""


def texts(label):
    return [f"{label} {number}" for number in range(50)]


WHOLE = [*texts("new en/train-0"), *texts("new en/train-1"), ""]


def parquet(label):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": texts(label), "id": range(50)}), file, row_group_size=10)
    return file.getvalue()


def json_lines(label):
    return gzip.compress("".join(json.dumps({"body": text}) + "\n" for text in texts(label)).encode())


def commit(label):
    names = ["en/train-0", "en/train-1", "en/test", "de/train"]
    return {"README.md": CARD} | {f"{name}.parquet": parquet(f"{label} {name}") for name in names}


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        commits = {MAIN: commit("new"), OLD: commit("old"), NO_DATA: {"README.md": b"Soon."}}
        commits[LINES] = {f"train-{n}.jsonl.gz": json_lines(str(n)) for n in range(2)}
        server.text = server.repositories["datasets/acme/text"] = Repository(commits)
        server.push("acme/bytes", load_tokenizer("bytes").files())
        yield server


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own |= environment(server.url, home := tmp_path_factory.mktemp("hub")) | {"USE_TORCH": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLIENT], env=own, text=True, **pipes) as process:
        process.home = home
        yield process
        try:
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0, "a stream that was left half read must not spoil the exit"


@pytest.fixture
def ask(server, client, tmp_path):
    server.requests, server.failing, server.errors = [], set(), []
    server.text.branches = {"main": MAIN, "v1": OLD}

    def ask(tokenizer=None, task=None, limit=None, **source):
        question = [str(tmp_path), tokenizer or {"path": "acme/text", "config": "en", **source}, task, limit]
        print(json.dumps(question), file=client.stdin, flush=True)
        return json.loads(client.stdout.readline())

    return ask


def test_config_split_and_revision_choose_the_rows(ask):
    assert ask() == WHOLE
    assert ask(config="de", path="hf://datasets/acme/text") == [*texts("new de/train"), ""]
    assert ask(split="test") == [*texts("new en/test"), ""]
    assert ask(split="test", revision="v1") == [*texts("old en/test"), ""]


def test_a_token_limit_leaves_later_files_on_the_hub(ask, server):
    assert ask(max_tokens=20) == ["new en/train-0 0", "new"]
    assert not [path for path in server.requests if "train-1" in path]


def test_a_warm_start_asks_the_hub_nothing(ask, server):
    cold = [ask(), ask("acme/bytes")]
    assert cold[1] == load_tokenizer("bytes").fingerprint
    server.requests.clear()
    assert [ask(), ask("acme/bytes")] == cold
    assert not server.requests


def downloaded(server):
    return {
        path.rsplit("/", 1)[1] for path in server.requests if path.endswith(".parquet") and "resolve" in path
    }


@pytest.mark.parametrize("main", [MAIN, OLD], ids=["same commit", "branch moved"])
def test_after_a_lost_connection_it_goes_on_with_the_same_commit(ask, server, main):
    server.failing.add("en/train-1.parquet")
    assert re.match(
        "exit 1: Cannot stream the dataset acme/text.*run the same command again", ask(), re.DOTALL
    )
    server.failing.clear()
    server.text.branches["main"] = main
    assert ask() == WHOLE


def test_tasks_share_the_files_and_the_result_needs_no_network(ask, server):
    assert ask(task=[0, 2]) is False
    assert "train-1.parquet" not in downloaded(server)
    server.text.branches["main"] = OLD
    assert ask(task=[1, 2]) is True
    server.requests.clear()
    assert ask(limit=0) == WHOLE
    assert not server.requests


def test_a_higher_limit_goes_on_from_a_lower_one(ask, tmp_path):
    assert ask(max_tokens=1000)[:51] == WHOLE[:51]
    (first,) = tmp_path.rglob("part-00000.bin")
    written_ns = first.stat().st_mtime_ns
    assert ask() == WHOLE
    assert first.stat().st_mtime_ns == written_ns


def test_a_run_with_gpus_streams_only_a_small_dataset_that_it_can_reach(ask, server):
    server.failing.add("everything")
    assert re.match("exit 2: .*size is unknown.*pretrain prepare", ask(limit=10**9), re.DOTALL)
    server.failing.clear()
    assert re.match("exit 2: About .* kB of text.*pretrain prepare", ask(limit=1000), re.DOTALL)
    assert ask(limit=1000, max_tokens=20) == ["new en/train-0 0", "new"]
    assert ask(limit=10**6) == WHOLE


def test_a_dataset_of_compressed_json_lines_is_streamed_too(ask):
    assert ask(path="acme/text", revision=LINES, config=None, text_field="body") == [
        *texts("0"),
        *texts("1"),
        "",
    ]


def test_a_commit_that_has_gone_since_the_cache_was_begun_is_replaced_unless_it_is_named(
    ask, server, monkeypatch
):
    ask(task=[0, 2], revision="v1")
    monkeypatch.delitem(server.text.commits, OLD)
    server.text.branches["v1"] = MAIN
    assert f"no longer has commit {OLD}" in ask(revision=OLD)
    assert ask(revision="v1") == WHOLE


@pytest.mark.parametrize("route", ["^/api/datasets/acme/text$", "/revision/", "/tree/"])
def test_a_busy_hub_is_asked_again(ask, server, route):
    server.text.commits[new := hashlib.sha1(route.encode()).hexdigest()] = commit("new")
    server.text.branches["main"] = new  # The clients remember the listings of a commit.
    server.errors += [(route, 429, {"Retry-After": 1}), (route, 503, {})]
    assert ask() == WHOLE
    assert not server.errors


def test_a_hub_that_fails_is_not_replaced_by_what_load_dataset_once_cached(ask, server, client):
    (client.home / "datasets/acme___text/en/0.0.0/old").mkdir(parents=True)
    server.text.commits["e" * 40] = commit("new")
    server.errors += [("README.md", 503, {})] * 100
    assert re.match("exit 1: Cannot stream.*LocalEntryNotFoundError", ask(revision="e" * 40))


@pytest.mark.parametrize("card", ["README.md", ".huggingface.yaml"])
def test_a_card_that_does_not_arrive_is_not_taken_for_none(ask, server, card):
    header = b"configs: [{config_name: default, data_files: [{split: train, path: a.parquet}]}]\n"
    files = {"a.parquet": parquet("a"), "b.parquet": parquet("held out")}
    files[card] = b"---\n%s---\n" % header if card == "README.md" else header
    source = {"revision": server.push("datasets/acme/text", files, "carded"), "config": None}
    server.failing.add(card)
    assert str(ask(**source)).startswith("exit 1: Cannot stream the dataset acme/text")
    server.failing.clear()
    assert ask(**source) == [*texts("a"), ""]


def test_a_cached_commit_is_taken_only_by_a_source_that_has_tokens_there(ask, server):
    assert "no field 'nope'" in ask(text_field="nope")
    assert ask() == WHOLE
    server.text.branches["main"] = OLD
    assert ask(split="test") == [*texts("old en/test"), ""]
    server.text.branches["main"] = LINES
    assert "Cannot open the dataset" in ask(text_field="nope")
    server.requests.clear()
    assert ask() == WHOLE
    assert not server.requests


def test_a_template_joins_a_datasets_columns(ask):
    assert ask(template="{ID}: {text}")[:2] == ["0: new en/train-0 0", "1: new en/train-0 1"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "acme/typo"}, "neither a local path nor a dataset on the hub"),
        ({"path": "acme/gated"}, "is gated"),
        ({"revision": "v2"}, "has no revision 'v2'"),
        ({"revision": NO_DATA, "config": None}, "Cannot open the dataset"),
        ({"config": "fr"}, r"\['en', 'de'\]"),
        ({"config": None}, r"\['en', 'de'\]"),
        ({"split": "dev"}, r"\['train', 'test'\]"),
        ({"text_field": "body"}, "row 1: there is no field 'body'.*'text', 'id'"),
        ({"tokenizer": "acme/typo"}, "neither a local path nor a model on the hub"),
        ({"tokenizer": "acme/gated"}, "is gated"),
    ],
)
def test_a_wrong_setting_gets_a_plain_message(ask, source, message):
    assert re.match(f"exit 2: .*{message}", ask(**source), re.DOTALL)
