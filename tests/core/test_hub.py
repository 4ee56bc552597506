"""Configs, weights and tokenizers from a hub that is busy, away or a mirror."""

import errno
import json
import os
import socket
import subprocess
import sys
import time
from email.utils import formatdate

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save

from launcher.checkpoint.hf_import import INDEX_FILE, download_weights, has_weights, missing_weight_bytes
from launcher.core import hub as client
from launcher.core.commits import Commits
from launcher.core.errors import InputError, PretrainError, TransientError
from launcher.data.tokenizer import load_tokenizer
from launcher.data.tokenizer_files import has_tokenizer, holds_tokenizer, hub_files
from launcher.launch.policy import outcome_of
from launcher.recipe.hf_config import read_config
from tests.support.hub import environment, serving, use_hub

NAME = "acme/model"
SHARDS = {f"model-{n}.safetensors": save({f"w{n}": np.zeros(100, np.float32)}) for n in range(2)}
INDEX = json.dumps({"weight_map": {f"w{n}": name for n, name in enumerate(SHARDS)}}).encode()
READERS = [read_config, download_weights, load_tokenizer]


def files(version=1):
    config = json.dumps({"model_type": "llama", "version": version}).encode()
    return {"config.json": config, INDEX_FILE: INDEX, **SHARDS, **load_tokenizer("bytes").files()}


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    return waits


@pytest.fixture
def hub(tmp_path, monkeypatch, waits):
    with serving() as hub:
        use_hub(hub.url, tmp_path, patch=monkeypatch)
        hub.first = hub.push(NAME, files(), "main", "v1")
        yield hub


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])
def test_what_is_cached_is_not_asked_for_again(hub, is_mirror):
    hub.is_mirror = is_mirror
    hub.push("acme/tokenizer", load_tokenizer("bytes").files())
    for _ in range(2):
        hub.requests.clear()
        for read in READERS:
            read(NAME)
        assert load_tokenizer("acme/tokenizer").is_bytes
    assert not hub.requests


def test_later_files_come_from_the_commit_of_the_first(hub):
    assert read_config(NAME)["version"] == 1
    second = hub.push(NAME, files(2))
    assert download_weights(NAME).name == hub.first
    assert read_config(NAME)["version"] == read_config(NAME, "v1")["version"] == 1
    assert read_config(NAME, second)["version"] == 2


def test_a_cache_that_hf_download_filled_needs_no_network(hub):
    huggingface_hub.snapshot_download(NAME)
    hub.failing.add("everything")
    for read in READERS:
        read(NAME)


def test_a_download_that_was_cut_short_goes_on(hub):
    hub.failing.add("model-1.safetensors")
    with pytest.raises(TransientError):
        download_weights(NAME)
    hub.failing.clear()
    assert missing_weight_bytes(NAME, hub.first) == len(SHARDS["model-1.safetensors"])
    assert {path.name for path in download_weights(NAME).glob("*.safetensors")} == SHARDS.keys()
    assert missing_weight_bytes(NAME, hub.first) == 0


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("fault", ["refused", "dropped", "timeout", 429, 500, 503])
def test_a_hub_that_is_away_is_a_fault_to_restart_after(hub, read, fault, tmp_path, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if fault in ("refused", "timeout"):
            use_hub(f"http://127.0.0.1:{silent.getsockname()[1]}", tmp_path, patch=monkeypatch)
        if fault == "timeout":
            silent.listen(64)
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.01)
            monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.01)
        if fault == "dropped":
            hub.failing.add("everything")
        if isinstance(fault, int):
            hub.errors += [("", fault, {})] * 100
        with pytest.raises(TransientError, match=f"Cannot download the model {NAME}") as caught:
            read(NAME)
    assert outcome_of(caught.value, 0).is_fault


def test_so_is_a_proxy_that_refuses(hub, tmp_path):
    script = """if True:
        from launcher.checkpoint.hf_import import download_weights
        from launcher.core.errors import TransientError
        from launcher.recipe.hf_config import read_config
        for read in (read_config, download_weights):
            try:
                read("acme/model")
            except TransientError as error:
                print(error)
    """
    own = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    own |= environment(hub.url.replace("http", "https"), tmp_path)
    own |= {"https_proxy": hub.url, "no_proxy": "", "NO_PROXY": ""}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=own, text=True).count("ProxyError") == 2
    )


@pytest.mark.parametrize("read", READERS)
def test_offline_the_cache_works_and_what_it_lacks_is_bad_input(hub, read, tmp_path, monkeypatch):
    read(NAME)
    use_hub(hub.url, tmp_path, offline=True, patch=monkeypatch)
    read(NAME)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE puts the hub out of reach"):
        read(NAME, "v1" if read is read_config else hub.push(NAME, files(2)))


@pytest.mark.parametrize(
    ("read", "name", "revision", "message"),
    [
        *((read, "acme/typo", None, "neither a local path nor a model on the hub") for read in READERS),
        *((read, "acme/gated", None, "is gated") for read in READERS),
        *((read, NAME, "v9", "has no revision 'v9'") for read in READERS),
        (read_config, "acme/bad--name", None, "neither a local path nor a model on the hub"),
        (read_config, NAME, "f" * 40, "no longer has commit"),
        (read_config, "acme/pickled", None, "has no config.json"),
        (download_weights, "acme/pickled", None, "has no model.safetensors"),
        (load_tokenizer, "acme/pickled", None, "has no tokenizer.json"),
    ],
)
def test_the_hubs_refusals_are_bad_input(hub, read, name, revision, message):
    hub.push("acme/pickled", {"pytorch_model.bin": b"x"})
    with pytest.raises(InputError, match=message):
        read(name, revision)


def test_a_mirrors_refusals_are_too_and_spoil_no_cache(hub):
    hub.is_mirror = True
    with pytest.raises(InputError, match="neither a local path nor a model on the hub with the revision v9"):
        read_config(NAME, "v9")
    hub.errors.append(("", 403, {}))
    with pytest.raises(InputError, match="refuses access"):
        read_config(NAME)
    later = hub.repositories[NAME].commits.pop(hub.first)
    with pytest.raises(InputError, match=hub.first):
        read_config(NAME, hub.first)
    hub.repositories[NAME].commits[hub.first] = later
    assert read_config(NAME, hub.first)["version"] == 1


def test_a_full_disk_is_not_blamed_on_the_hub(hub, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fill)
    with pytest.raises(PretrainError, match="Set HF_HOME") as caught:
        read_config(NAME)
    assert not outcome_of(caught.value, 0).is_fault


def test_api_calls_are_retried_after_the_wait_that_the_hub_asks_for(hub, waits):
    commit = hub.push("datasets/acme/text", {})
    hub.errors += [
        ("", 429, {"Retry-After": 30}),
        ("", 503, {}),
        ("", 503, {"Retry-After": formatdate(time.time() + 100, usegmt=True)}),
        ("", 429, {"RateLimit": '"api";r=0;t=55'}),
    ]
    assert client.dataset_info("acme/text", None).sha == commit
    assert waits == [30, 2, pytest.approx(100, abs=20), 55]


@pytest.mark.parametrize(("headers", "requests"), [({}, 6), ({"Retry-After": 86400}, 1)])
def test_retries_end(hub, headers, requests):
    hub.errors += [("", 429, headers)] * 100
    with pytest.raises(TransientError, match="HTTP 429"):
        client.dataset_info("acme/text", None)
    assert len(hub.requests) == requests


def test_the_first_process_to_choose_a_commit_binds_the_others(tmp_path):
    first, second = (Commits(run=str(tmp_path), write=True) for _ in range(2))

    ref = "acme/model@refs/pr/1"
    assert second.find(ref) is None
    first.keep(ref, "a" * 40, "the hub")
    assert second.keep(ref, "b" * 40, "the hub") == "a" * 40


@pytest.mark.parametrize(
    ("read", "is_usable", "lacking"),
    [
        (read_config, client.has_config, "config.json"),
        (download_weights, has_weights, INDEX_FILE),
        (load_tokenizer, holds_tokenizer, "tokenizer.json"),
    ],
)
def test_a_cached_commit_is_kept_only_if_it_has_what_is_needed(hub, read, is_usable, lacking):
    hub.push(NAME, {name: each for name, each in files().items() if name != lacking})
    with pytest.raises(InputError, match="has no"):
        read(NAME, Commits().of_model(NAME, None, is_usable))
    complete = hub.push(NAME, files(2))
    read(NAME, Commits().of_model(NAME, None, is_usable))
    hub.push(NAME, files(3))
    hub.requests.clear()
    assert Commits().of_model(NAME, None, is_usable) == complete
    assert not hub.requests


@pytest.mark.parametrize(
    ("read", "file"),
    [(read_config, "config.json"), (download_weights, "model-1"), (load_tokenizer, "tokenizer.json")],
)
def test_a_bare_404_for_a_required_file_is_not_final(hub, read, file, tmp_path):
    client.download(NAME, None, ["tokenizer_config.json"])
    (client.snapshot(NAME, hub.first) / "config.json").unlink()
    hub.errors += [(file, 404, {})] * 100
    with pytest.raises(InputError):
        read(NAME)
    assert not list(tmp_path.glob(f"hub/*/.no_exist/*/{file}*"))
    hub.errors.clear()
    read(NAME)


@pytest.mark.parametrize("errors", [1, 100])
def test_a_bare_404_for_an_optional_file_is_confirmed_and_holds_for_one_run(hub, errors, tmp_path):
    commit = hub.push(NAME, files() | {"special_tokens_map.json": b"{}"})
    hub.errors += [("special_tokens_map", 404, {})] * errors

    def start(run):
        commits = Commits(run=str(tmp_path / run), write=True)
        return "special_tokens_map.json" in hub_files(NAME, commits.of_model(NAME, commit))

    assert start("first") == (errors == 1)
    hub.errors.clear()
    hub.requests.clear()
    start("first")
    assert not hub.requests
    assert start("second")


def test_offline_a_whole_download_without_a_tokenizer_has_none(hub, tmp_path, monkeypatch, caplog):
    bare = {name: each for name, each in files().items() if "token" not in name}
    hub.push("acme/bare", bare | {".gitattributes": b"*.safetensors filter=lfs"})
    huggingface_hub.snapshot_download("acme/bare")
    read_config(NAME)
    use_hub(hub.url, tmp_path, offline=True, patch=monkeypatch)
    assert not has_tokenizer("acme/bare", None)
    assert "tokenizer was not compared" in caplog.text
    with pytest.raises(client.Offline):
        has_tokenizer(NAME, None)
