"""Callbacks that a recipe names."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.core.errors import InputError, PretrainError
from launcher.launch.policy import Kind, outcome_of
from launcher.model.external.user_code import code_of, read_modules
from launcher.recipe.load import load_recipe
from launcher.train import setup
from launcher.train.user_callbacks import blaming_callbacks, load_callbacks
from tests.support.commands import pretrain, shown_rows
from tests.support.runs import assert_identical

EXAMPLES = Path(__file__).parents[2] / "examples"
HOOKS = """
import json, torch

open("imported", "a").close()

class All:
    def note(self, hook, now, **more):
        with open(f"calls-{now.rank}", "a") as file:
            print(json.dumps([hook, now.step, more]), file=file)
        now.log({f"from/{hook}": now.step})

    def on_train_start(self, now):
        self.note("start", now, batch=now.batch, layers=len(now.model.layers))

    def on_step_end(self, now):
        self.note("step", now, batch=now.batch.tolist(), loss=now.loss)
        now.log({"rank": torch.tensor(now.rank)} | ({"rare": 7} if now.step == 3 and now.rank == 1 else {}))

    def on_evaluate(self, now):
        self.note("evaluate", now, same=now.eval_loss == now.scores["eval_loss"])

    def on_save(self, now):
        self.note("save", now, whole=(now.checkpoint / "manifest.json").exists())

    def on_train_end(self, now):
        self.note("end", now)

def stop(now):
    return now.step == 5 and now.rank == 1
"""


@pytest.fixture(autouse=True)
def _in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_hooks_run_on_every_rank_and_log_into_the_steps_line_and_the_sinks(runs):
    Path("hooks.py").write_text(HOOKS)
    words = ["train.callbacks=[hooks.py:All, hooks:stop]", "eval.every=4", "checkpoint.every=2"]
    runs.start("run", *words, "log.tensorboard=true", ranks=2, status=75)

    calls = [[json.loads(line) for line in Path(f"calls-{rank}").read_text().splitlines()] for rank in (0, 1)]
    expected = [
        "start0",
        "step1",
        "step2",
        "save2",
        "step3",
        "evaluate4",
        "step4",
        "save4",
        "step5",
        "save5",
        "end5",
    ]
    assert [[f"{hook}{step}" for hook, step, _ in own] for own in calls] == [expected] * 2
    assert calls[0][0][2] == {"batch": None, "layers": 2}
    assert all(more == {"whole": True} for hook, _, more in calls[1] if hook == "save")
    assert calls[0][5][2] == {"same": True}
    assert calls[0][1][2]["batch"] + calls[1][1][2]["batch"] == [
        row["ids"][:-1] for row in shown_rows("run", 1)
    ]

    steps = [line for line in runs.metrics("run") if "loss" in line]
    assert [line["loss"] for line in steps] == [more["loss"] for hook, _, more in calls[0] if hook == "step"]
    logged = [sorted(name[5:] for name in line if name.startswith("from/")) for line in steps]
    assert logged == [
        ["start", "step"],
        ["save", "step"],
        ["step"],
        ["evaluate", "save", "step"],
        ["end", "save", "step"],
    ]
    assert len(runs.metrics("run")) == 6 and runs.curve("run", "rank") == [0.5] * 5 and steps[2]["rare"] == 7
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(each.step, each.value) for each in events.Scalars("rare")] == [(3, 7)]
    assert [each.step for each in events.Scalars("from/save")] == [2, 4, 5]

    Path("imported").unlink()
    pretrain("eval", "run")
    pretrain("prepare", *runs.arguments("run", *words))
    runs.start("run", *words, "--dry-run")
    assert not Path("imported").exists()
    runs.start("run")  # They may be dropped without --allow-change.


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.engine=deepspeed", "parallel.tensor=2"])
def test_the_examples_log_norms_and_queue_a_job_for_each_milestone(runs, monkeypatch, layout):
    Path("sbatch").write_text('#!/bin/sh\necho "$RANK$@"\n')
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    names = f"[{EXAMPLES}/activation_norms.py:ActivationNorms, {EXAMPLES}/queue_job.py:QueueEvaluation]"
    words = [
        "train.steps=10",
        "checkpoint.every=3",
        "checkpoint.keep_every=4",
        "model.kv_heads=2",
        "model.heads=2",
    ]
    runs.start(
        "run", f"train.callbacks={names}", *words, layout, "train.activation_checkpointing=full", ranks=2
    )
    (line,) = (line for line in runs.metrics("run") if "activation_rms/layers.1" in line)
    assert line["step"] == 10 and 0 < line["activation_rms/layers.0"] < 1
    queued = Path("run/logs/queued.log").read_text().splitlines()
    assert [each[0] + each.split("/")[-1][:11] for each in queued] == ["-step-000004", "-step-000008"]


@pytest.mark.slow
def test_an_exception_names_the_line_and_ends_the_run(runs):
    Path("hooks.py").write_text(
        "def share(n):\n    return 1 / (2 - n)\n\ndef each(now):\n    share(now.step)\n"
    )
    said = runs.start("run", "train.callbacks=[hooks.py:each]", status=1)
    assert f"{Path.cwd()}/hooks.py:2: a callback raised ZeroDivisionError" in said and "line 5" in said
    assert runs.curve("run", "step") == [1, 2]


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        ("ValueError('mine')", Kind.FAILED),
        ("OSError(5, 'mine')", Kind.FAILED),
        ("SystemExit(0)", Kind.FAILED),
        ("RuntimeError('[gloo/pair.cc] Connection closed by peer')", Kind.PEER_LOST),
        ("torch.distributed.DistBackendError('NCCL error')", Kind.CRASHED),
    ],
)
def test_only_a_fault_of_the_machine_is_restarted(raised, kind):
    Path("hooks.py").write_text(f"import torch\ndef each(now):\n    raise {raised}\n")
    callbacks = load_callbacks(["hooks.py:each"], [])
    with pytest.raises((PretrainError, RuntimeError)) as caught, blaming_callbacks(callbacks):
        callbacks[0].hooks["on_step_end"](None)
    assert outcome_of(caught.value, 0).kind == kind


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("class Hook:\n    def on_step(self, now): ...", "Did you mean on_step_end"),
        ("class Hook:\n    def __init__(self, n): ...", "without arguments"),
        ("class Hook: ...", "has none of the methods"),
        ("def Hook(): ...", "must take one argument"),
        ("async def Hook(now): ...", "would never run on_step_end"),
        ("Other = 1", "no function or class named Hook"),
        ("\ndef Hook(:", r"hooks\.py:2"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_at_the_start(source, said):
    Path("hooks.py").write_text(source)
    with pytest.raises(InputError, match=said):
        load_callbacks(["hooks.py:Hook"], [])


def test_restarts_and_queued_jobs_get_a_copy_of_the_file():
    Path("hooks.py").write_text("def each(now): ...")
    recipe = load_recipe("tiny", ["train.callbacks=[hooks.py:each]"]).recipe
    assert read_modules(code_of(recipe))["hooks.py"].source == b"def each(now): ..."


PROBE = """
import pytest, torch
from launcher.model.parts import logits_of

def probe(now):
    with pytest.raises(RuntimeError, match="no_grad"):
        now.model(now.batch, logits_of).sum().backward()
    with torch.no_grad():
        now.log({"logit": now.model.eval()(now.batch, logits_of).max()})
    torch.ones(1, requires_grad=True).sum().backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_a_callback_that_runs_the_model_leaves_training_as_it_was(runs, engine):
    Path("hooks.py").write_text(PROBE)
    words = [f"parallel.engine={engine}", "parallel.zero_stage=3", "model.dropout=0.3", "train.steps=3"]
    runs.start("plain", *words, ranks=2)
    runs.start("probed", *words, "train.callbacks=[hooks.py:probe]", ranks=2)
    assert len(runs.curve("probed", "logit")) == 3
    assert_identical(runs, "probed", "plain")


INSIDE = """
import torch

class Inside:
    def on_step_end(self, now):
        if now.step == 3:
            self.hook.remove()
        with torch.no_grad():
            now.model(now.batch[:, : now.step])
        if now.step == 2:
            layer = now.model.layers[1].mlp.down_proj
            self.hook = layer.register_forward_hook(lambda _, __, out: now.log({"largest": out.max().item()}))
"""


def compile_once_and_print_each_use():
    def backend(graph, _):
        return lambda *inputs: print("compiled block") or graph(*inputs)

    torch.compile, torch._dynamo.config.recompile_limit = partial(torch.compile, backend=backend), 1
    setup.can_compile = lambda device: True


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_a_compiled_model_takes_any_length_and_runs_hooks_inside_a_block(runs, engine):
    Path("hooks.py").write_text(INSIDE)
    words = [f"parallel.engine={engine}", "parallel.zero_stage=3", "train.steps=4", "train.compile=true"]
    options = {"before": compile_once_and_print_each_use}
    plain = runs.start("plain", *words, **options).count("compiled block")
    hooked = runs.start("hooked", *words, "train.callbacks=[hooks.py:Inside]", **options)
    assert [line["step"] for line in runs.metrics("hooked") if "largest" in line] == [3]
    assert hooked.count("compiled block") == plain * 7 / 8 > 0  # One of two blocks, in one of four steps.
    for key in ("loss", "grad_norm"):
        assert runs.curve("hooked", key) == pytest.approx(runs.curve("plain", key), rel=1e-5)


ON_RANK_ZERO = """
class Changes:
    def on_train_start(self, now):
        first, last = now.model.layers
        forward = first.forward
        first.forward = lambda *inputs: now.log({"wrapped": 1}) or forward(*inputs)
        if now.rank == 0:
            last.mlp.down_proj.register_forward_hook(lambda _, __, out: now.log({"largest": out.max()}))
"""


def compile_with_one_backward():
    """A block's gradients then come all at once, as with Inductor."""
    torch.compile = partial(torch.compile, backend="aot_eager")
    setup.can_compile = lambda device: True


@pytest.mark.slow
def test_a_compiled_block_may_be_hooked_on_one_rank_alone_or_be_wrapped(runs):
    Path("hooks.py").write_text(ON_RANK_ZERO)
    words = ["parallel.engine=deepspeed", "parallel.zero_stage=2", "train.steps=2"]
    runs.start("plain", *words, ranks=2)
    words += ["train.compile=true", "train.callbacks=[hooks.py:Changes]"]
    runs.start("hooked", *words, ranks=2, before=compile_with_one_backward)
    assert len(runs.curve("hooked", "largest")) == len(runs.curve("hooked", "wrapped")) == 2
    for key in ("loss", "grad_norm"):
        assert runs.curve("hooked", key) == pytest.approx(runs.curve("plain", key), rel=1e-5)


DROPOUT = """
def anneal(now):
    now.model.layers[1].self_attn.mix.dropout = now.step / 10
"""


@pytest.mark.slow
def test_a_callback_may_change_a_rate_in_a_compiled_block_at_each_step(runs):
    Path("hooks.py").write_text(DROPOUT)
    words = ["train.steps=3", "train.callbacks=[hooks.py:anneal]"]
    runs.start("eager", *words)
    output = runs.start("compiled", *words, "train.compile=true", before=compile_once_and_print_each_use)
    assert "compiled block" in output
    assert runs.curve("compiled") == pytest.approx(runs.curve("eager"), rel=1e-5)
