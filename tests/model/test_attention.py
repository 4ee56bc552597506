"""Choosing an attention kernel. A CPU has two, flash and math."""

import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention as registry

from launcher.core.errors import SettingError
from launcher.evaluate.trained import TrainedModel
from launcher.model.attention import (
    AttentionShapeProbe,
    Trial,
    check_flash3,
    choose,
    fastest,
    for_inference,
    preferring,
)
from tests.pretrained.test_teacher import save_teacher
from tests.support.device import DEVICE

TRIAL = Trial(2, 1000, 4, 2, 16, torch.bfloat16, torch.device("cpu"))
_sdpa = F.scaled_dot_product_attention


def is_math():
    return not torch.backends.cuda.flash_sdp_enabled()


def with_gradient(x, change):
    x = x.clone()
    x.register_hook(change)
    return x


def zero_a_tile(x):
    x = x.clone()
    x[1, 1, 896:960] = 0
    return x


FAULTS = {
    "none": _sdpa,
    "not causal": lambda *given, **named: _sdpa(*given, **named | {"is_causal": False}),
    "scale": lambda *given, **named: _sdpa(*given, **named, scale=0.27),
    "a tile of the output": lambda *given, **named: zero_a_tile(_sdpa(*given, **named)),
    "a tile of dk": lambda q, k, v, **named: _sdpa(q, with_gradient(k, zero_a_tile), v, **named),
    "dq is nan": lambda q, k, v, **named: _sdpa(with_gradient(q, lambda x: x * torch.nan), k, v, **named),
    "dv": lambda q, k, v, **named: _sdpa(q, k, with_gradient(v, lambda x: x * 1.1), **named),
    "it raises": lambda *_, **__: __import__("a_missing_library"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fastest_kernel_wins_only_if_it_computes_what_flash_does(fault, monkeypatch, caplog):
    def kernel(*given, **named):
        return (FAULTS[fault] if is_math() else _sdpa)(*given, **named)

    monkeypatch.setattr(F, "scaled_dot_product_attention", kernel)
    monkeypatch.setattr(Trial, "seconds", lambda _, name: {"flash": 2, "math": 1}[name])
    assert choose(TRIAL, ["flash", "cudnn", "math"]) == ("math" if fault == "none" else "flash")
    assert ("gives other results" in caplog.text) == (fault not in ("none", "it raises"))


@pytest.mark.device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_is_no_disagreement(dtype):
    trial = replace(TRIAL, seq_len=257, kv_heads=4, dtype=dtype, device=torch.device(DEVICE))
    assert trial.agrees("math", "flash" if DEVICE == "cpu" else "efficient") and trial.seconds("math") > 0


def test_a_trial_with_dropout_leaves_the_runs_random_numbers_alone():
    before = torch.get_rng_state()
    trial = replace(TRIAL, seq_len=64, dropout=0.5, mask_documents=True)
    assert choose(trial, ["math"]) == "math" and trial.agrees("math", "flash")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_near_tie_goes_to_the_first():
    assert [fastest({"flash": 1.0, "cudnn": other}) for other in (0.97, 0.8)] == ["flash", "cudnn"]


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_cudnn_is_never_a_fallback(name):
    q = torch.ones(1, 2, 8, 16, requires_grad=True)
    with preferring(name):
        assert torch.backends.cuda.cudnn_sdp_enabled() == (name == "cudnn")
        assert "Flash" in _sdpa(q, q, q).grad_fn.name()


def test_a_missing_flash_attention_3_is_refused_for_training_and_replaced_for_inference(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    with pytest.raises(SettingError, match=r"flash_attn_interface.*train\.attention: flash"):
        check_flash3(TRIAL)
    assert registry.current_flash_attention_impl() is None
    chosen = [
        for_inference(name, TRIAL.dtype, TRIAL.device) for name in ("flash3", "cudnn", "auto", "efficient")
    ]
    assert chosen == ["flash", "flash", "flash", "efficient"]


def test_the_heads_of_another_model_are_seen():
    q, k = torch.zeros(1, 6, 8, 16), torch.zeros(1, 2, 8, 16)
    with AttentionShapeProbe() as seen:
        F.scaled_dot_product_attention(q, key=k, value=k, enable_gqa=True)
    assert seen.heads == (6, 2, 16)


def break_cudnn():
    def kernel(*given, **named):
        assert not torch.backends.cuda.cudnn_sdp_enabled(), "cuDNN may be called"
        return _sdpa(*given, **named)

    F.scaled_dot_product_attention = kernel


@pytest.mark.slow
def test_no_part_of_a_run_or_of_judging_it_may_call_cudnn_unasked(runs, monkeypatch):
    words = [save_teacher(runs)[1], "train.attention=flash", "train.steps=1", "eval.sample_tokens=2"]
    runs.start("run", *words, "train.micro_batch=18", before=break_cudnn)
    assert "teacher" in (runs.folder / "run/samples.jsonl").read_text()

    monkeypatch.setattr(F, "scaled_dot_product_attention", _sdpa)  # So that it is put back.
    break_cudnn()
    model = TrainedModel(runs.folder / "run")
    assert model([[1, 2]]).shape == (1, 2, 257) and isinstance(model.generate("a", tokens=2), str)
    assert model.evaluate(teacher=runs.folder / "teacher")["eval_kl"] > 0
    with pytest.raises(AssertionError, match="may be called"):
        model.module(torch.tensor([[1, 2]]))
