"""Format version 1, as first released. `version-1/` is never regenerated: every later release must load it.

It is a run that was saved by ZeRO-3 on two ranks in fp16, after one change of batch size. `expected.json`
holds what that release then computed.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from launcher.checkpoint.export import export
from launcher.checkpoint.manifest import read_manifest
from launcher.checkpoint.verify import verify
from tests.support.runs import read_checkpoint

FIXTURE = Path(__file__).with_name("version-1")
CHECKPOINT = FIXTURE / "run/checkpoints/step-000004"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def test_it_verifies_and_holds_what_was_saved():
    verify(FIXTURE / "run", print)
    manifest, state = read_checkpoint(CHECKPOINT)
    assert (manifest.format_version, manifest.position.step, len(manifest.position.changes)) == (1, 4, 1)
    sums = {f"{name}/{kind}": tensor.double().sum().item() for (name, kind), tensor in state.items()}
    assert sums == pytest.approx(EXPECTED["sums"], rel=1e-12)


@pytest.mark.slow
def test_it_resumes_with_the_same_samples_rates_and_losses(runs, monkeypatch):
    shutil.copytree(FIXTURE, runs.folder, dirs_exist_ok=True)
    monkeypatch.chdir(runs.folder)
    runs.start("run", "train.precision=fp32", "parallel.engine=fsdp", ranks=3)
    assert runs.curve("run", "lr") == pytest.approx(EXPECTED["lr"])
    assert runs.curve("run") == pytest.approx(EXPECTED["loss"], abs=1e-4)


def test_it_keeps_its_identity_although_the_manifest_has_gained_keys():
    """Or an upgrade would make each teacher another one, and each `final/` out of date."""
    stored = json.loads((CHECKPOINT / "manifest.json").read_text())
    assert "health" not in stored and read_manifest(CHECKPOINT).checksum == stored["checksum"]


def test_it_exports(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    export(CHECKPOINT, tmp_path / "model", "fp32")
    tokens = AutoTokenizer.from_pretrained(tmp_path / "model")("def f():", return_tensors="pt").input_ids
    assert tokens.tolist() == [list(b"def f():")]
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens).logits[0, -1, :8]
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["logits"]), atol=1e-5, rtol=0)
