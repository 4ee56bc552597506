"""Profiles, the cache of compiled graphs, and garbage collection."""

import gc
import gzip
import json
import os

import pytest

from launcher.train.trainer import Trainer
from tests.support.device import DEVICE

pytestmark = pytest.mark.slow


def check_that_no_collection_interrupts_a_step():
    train = Trainer.update

    def guarded(*arguments):
        gc.callbacks.append(fail := lambda *_: os._exit(9))
        try:
            return train(*arguments)
        finally:
            gc.callbacks.remove(fail)

    Trainer.update = guarded


@pytest.mark.device
def test_chosen_steps_of_chosen_ranks_are_profiled(runs):
    words = ["train.steps=3", "log.profile_steps=[2]", "log.report=false"]
    runs.start("run", *words, before=check_that_no_collection_interrupts_a_step)
    stem = runs.folder / "run/profiles/step-000002-rank-00000"
    assert len(list(stem.parent.iterdir())) == 2 + (DEVICE == "cuda")
    with gzip.open(f"{stem}.trace.json.gz") as file:
        assert {"aten::mm", "aten::_fused_adamw_"} <= {
            event.get("name") for event in json.load(file)["traceEvents"]
        }
    assert json.loads(stem.with_suffix(".memory.json").read_text())


def report_cache_hits():
    from torch._dynamo.utils import counters

    train = Trainer.update
    Trainer.update = lambda *given: (
        train(*given),
        print("hits", counters["aot_autograd"]["autograd_cache_hit"]),
    )[0]


@pytest.mark.extended
def test_a_restart_on_another_node_finds_its_graphs_compiled(runs, monkeypatch):
    words = ["train.compile=true", "train.steps=2", "model.layers=1", "log.report=false"]
    runs.start("run", *words, "--stop-after=1", status=75)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(runs.folder / "elsewhere"))
    assert (
        "hits 0" not in (output := runs.start("run", *words, before=report_cache_hits)) and "hits" in output
    )
