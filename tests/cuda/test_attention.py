"""Which attention kernel a GPU is given. The stand-in has no cuDNN, so a call of that fails.

FlashAttention 3's package is replaced by its two operators, behind torch's own code for it.
"""

import json
import os
import sys
import tempfile
import types
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from launcher.plan.layouts import changed

SMALL = ["model.layers=2", "train.global_batch=4", "train.micro_batch=2", "parallel.engine=fsdp"]


def install_flash3(calls):
    import torch

    def forward(q, k, v, k_new, v_new, qv, out, starts, *_):
        calls["flash3" if starts is None else "flash3 by document"] += 1
        size = (len(q), q.shape[2], q.shape[1]) if starts is None else (q.shape[1], len(q))
        return torch.empty_like(q) if out is None else out, q.new_empty(size, dtype=torch.float), None, None

    sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
    torch.ops.flash_attn_3.fwd = forward
    torch.ops.flash_attn_3.bwd = lambda *_: calls.update(["flash3 backward"])


@contextmanager
def kernels_called():
    import torch

    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        yield (names := set())
    names |= {each.name for each in profile.function_events}


def named(name):
    """In bf16, and in fp32, which flash does not take."""
    import torch

    from launcher.model.attention import preferring, prepare_to_prefer
    from launcher.model.decoder import CoreAttention

    prepare_to_prefer(name, torch.device("cuda"))
    found = []
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.zeros(2, 256, 4, 64, dtype=dtype, device="cuda")
        with preferring(name), kernels_called() as names:
            CoreAttention(0.0)(x, x, x, None)
        found += [
            each for each in ("flash", "efficient", "cudnn") if f"aten::_{each}_attention_forward" in names
        ]
    return found


def masked_step(calls, *overrides):
    """`auto`, on a clock by which FlashAttention 3 is the fastest. Each step has other documents."""
    import torch

    from launcher.model.attention import Trial
    from launcher.train.trainer import Trainer
    from tests.cuda.standin import subject
    from tests.cuda.step import count_step

    train, lengths = Trainer.update, iter([1000, 100, 7])

    def with_documents(trainer, tokens, *rest, **options):
        calls.clear()
        tokens = torch.arange(tokens.numel()).view_as(tokens) % next(lengths)
        return train(trainer, tokens, *rest, **options)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Trial, "seconds", lambda _, name: 1 if name == "flash3" else 2),
        patch.object(Trainer, "update", with_documents),
    ):
        spec = subject.spec_of("125m", [*SMALL, "data.mask_documents=true", *overrides], Path(folder))
        spec = replace(spec, recipe=changed(spec.recipe, {"train.attention": "auto"}))
        return count_step(spec, 1) | {"calls": calls}


def dropout_offsets(mode):
    """Where the generator stands at a dropout after attention's: forward, and then when recomputed."""
    import torch

    from launcher.model.attention import preferring
    from launcher.parallel.parallelize import recompute

    class Block(torch.nn.Linear):
        def forward(self, x):
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
            offsets.append(torch.cuda.default_generators[0].get_offset())
            return super().forward(torch.nn.functional.dropout(x, 0.1)).sin()

    offsets, block = [], Block(64, 64, device="cuda", dtype=torch.bfloat16)
    recompute([block], mode)
    with preferring("flash"):
        block(block.weight.new_zeros(2, 4, 128, 64).requires_grad_()).sum().backward()
    return offsets


def run_all(*overrides):
    import torch

    from launcher.model.attention import Trial, choose

    results, calls = os.fdopen(os.dup(1), "w"), Counter()
    os.dup2(2, 1)
    found = {name: named(name) for name in ("flash", "efficient")}
    trial = Trial(2, 256, 4, 4, 64, torch.bfloat16, torch.device("cuda"))
    found["without libraries"] = choose(trial, ["cudnn", "flash3", "flash"])
    found["offsets"] = [dropout_offsets(mode) for mode in ("elementwise", "selective", "full")]
    install_flash3(calls)
    named("flash3"), named("flash")
    found["dense"] = dict(calls)
    print(json.dumps(found | {"masked": masked_step(calls, *overrides)}), file=results, flush=True)
    os._exit(0)


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.extended)])
def found(on_standin, request):
    program = f"import {__name__} as t; t.run_all('train.compile={request.param}')"
    return json.loads(on_standin(sys.executable, "-c", program).stdout)


def test_the_named_kernel_runs_from_the_first_call_on_and_gives_way_in_fp32(found):
    assert found["flash"] == ["flash", "efficient"] and found["efficient"] == ["efficient", "efficient"]


def test_auto_passes_over_kernels_whose_library_is_broken_or_missing(found):
    assert found["without libraries"] == "flash"


def test_flash_attention_3_runs_only_when_it_is_chosen(found):
    assert found["dense"] == {"flash3": 1}


def test_masked_documents_take_flash_attention_3_and_neither_wait_nor_compile_again(found):
    counts = found["masked"]
    assert counts["calls"] == {"flash3 by document": 4, "flash3 backward": 4}
    assert sum(counts["waits"]["stream"].values()) == 1 and not counts["waits"]["device"]
    assert not counts["so_far"]["recompiles"] and not counts["so_far"]["graph_breaks"]


def test_a_dropout_after_attentions_own_is_replayed_with_the_same_mask(found):
    for forward, recomputed in found["offsets"]:
        assert forward == recomputed > 0
