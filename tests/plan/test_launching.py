"""The planner's part in starting a run, through real ranks."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from launcher import api
from launcher.cli.request import Request, check, describe
from launcher.core import bucket
from launcher.core.errors import InputError
from launcher.model.spec import DecoderSpec
from launcher.plan import hardware
from launcher.plan.estimate import make_plan
from launcher.plan.layouts import ALL_AUTO, layout_changes
from launcher.recipe.load import load_recipe
from launcher.recipe.shape import resolve_shape
from tests.plan.asking import ask, show
from tests.support.ranks import free_port, on_ranks

ROOT = Path(__file__).parents[2]
AUTO = [f"{key}=auto" for key in ALL_AUTO]


def cpu_plan(runs, overrides, ranks=1, ram_bytes=None):
    recipe = load_recipe(runs.recipe, overrides).recipe
    return make_plan(recipe, resolve_shape(recipe.model), hardware.cpu_hardware(ranks, ram_bytes=ram_bytes))


def limit_ram(folder, bytes_by_rank):
    """As a container would."""
    rank = int(os.environ["RANK"])
    if rank in bytes_by_rank:
        (limit := folder / f"memory.max.{rank}").write_text(str(bytes_by_rank[rank]))
        hardware.CGROUP_LIMITS = (limit,)


def settle_in_turn(recipe_file, folder, tries):
    import torch

    from launcher.core.ranks import claim_rank
    from launcher.train.device import joined
    from launcher.train.setup import choose_layout

    results = []
    with joined(torch.device("cpu"), claim_rank(), 60) as world:
        for overrides, bytes_by_rank in tries:
            limit_ram(folder, bytes_by_rank)
            try:
                recipe = load_recipe(recipe_file, overrides).recipe
                layout = choose_layout(recipe, DecoderSpec(resolve_shape(recipe.model)), world, must_fit=True)
            except InputError as refusal:
                results.append(str(refusal))
                continue
            results.append((layout.micro_batch, layout.activation_checkpointing, layout.zero_stage))
    return results


@pytest.mark.slow
def test_all_ranks_take_the_layout_that_fits_the_tightest_or_all_refuse(runs):
    long = [*AUTO, "data.seq_len=512"]
    roomy = cpu_plan(runs, long, ranks=2)
    too_little = 2 * roomy.memory.required_bytes - 2**16
    tight = cpu_plan(runs, long, ranks=2, ram_bytes=too_little)
    assert tight.fits and layout_changes(tight.work) != layout_changes(roomy.work)

    tries = [(long, {}), (long, {1: too_little}), (long, {1: 2**28})]
    first, second = on_ranks(2, settle_in_turn, runs.recipe, runs.folder, tries)
    assert first == second
    assert first[:2] == [tuple(map(layout_changes(plan.work).get, ALL_AUTO)) for plan in (roomy, tight)]
    assert "does not fit" in first[2]


@pytest.mark.slow
def test_a_refused_run_starts_with_the_offered_change_or_with_force(runs):
    needed = cpu_plan(runs, ["train.micro_batch=18"]).memory.required_bytes
    limited = partial(limit_ram, runs.folder, {0: needed - 2**10})
    refusal = runs.start("refused", "train.micro_batch=18", status=2, before=limited)
    assert "does not fit" in refusal and "--force" in refusal
    assert not (runs.folder / "refused").exists() and not (runs.folder / "cache").exists()

    offer = re.search(r"^  --set (\S+)   #", refusal, re.MULTILINE)[1]
    runs.start("changed", "train.micro_batch=18", offer, "--stop-after=1", status=75, before=limited)
    forced = runs.start(
        "forced", "train.micro_batch=18", "--force", "--stop-after=1", status=75, before=limited
    )
    assert "does not fit" in forced


@pytest.mark.slow
def test_a_run_that_has_saved_is_planned_without_the_model_that_it_began_from(runs):
    parent, child = runs.folder / "parent", runs.folder / "child"
    runs.start("parent", "--stop-after=1", status=75)
    words = ("model=null", f"model.init_from={parent}")
    runs.start("child", *words, "--stop-after=1", status=75)
    questions = (runs.arguments("child", *words), [f"--recipe={child}/recipe.yaml"])
    before = [ask(*each, "--gpu cpu") for each in questions]
    shutil.rmtree(parent)
    assert [ask(*each, "--gpu cpu") for each in questions] == before
    assert api.plan(child / "recipe.yaml").as_json()["parameters"] == before[0]["parameters"]
    for name, source in (("child", "mistyped"), ("unstarted", "parent")):
        with pytest.raises(InputError, match=source):
            ask(*runs.arguments(name, "model=null", f"model.init_from={runs.folder / source}"), "--gpu cpu")


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """Offline, because a tokenizer's folder that is gone reads as a hub id."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/version-1-text", tmp_path / "stored"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_run_that_has_saved_is_planned_without_its_tokenizers_file(stored_run):
    before = ask("--recipe recipe.yaml --gpu cpu")
    shutil.rmtree("words")
    assert ask("--recipe recipe.yaml --gpu cpu") == before


def test_a_branch_is_planned_by_its_checkpoint_in_a_bucket_once_its_parent_is_gone(stored_run, s3):
    question = f"--recipe recipe.yaml --gpu cpu --set checkpoint.remote={s3.url} --set train.branch_from=gone"
    before = ask(question)
    assert not s3.seen
    for path in filter(Path.is_file, Path("run").glob("checkpoints/**/*")):
        bucket.upload(path, f"{s3.url}/{path.relative_to('run')}")
    shutil.rmtree("run")
    shutil.rmtree("words")
    assert ask(question) == before
    with pytest.raises(InputError, match="words"):
        ask(question, f"--set checkpoint.remote={s3.url}/unstarted")


def test_a_branch_is_planned_while_its_bucket_is_down(tmp_path, monkeypatch, s3):
    monkeypatch.setattr(bucket, "RETRIES", 0)
    s3.fault = lambda _: (503, "ServiceUnavailable")
    branch = f"--set checkpoint.remote={s3.url} --set train.branch_from={tmp_path}/parent"
    show("--recipe tiny --gpu cpu", branch, f"--set output={tmp_path}/run --write {tmp_path}/planned.yaml")
    assert s3.seen and (tmp_path / "planned.yaml").is_file()


def ask_for_too_much():
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def mismatch_shapes():
    import torch

    torch.zeros(2) + torch.zeros(3)


def fail_in_the_model(failure):
    from launcher.model.decoder import SwiGLU

    SwiGLU.forward = lambda *_: failure()


@pytest.mark.slow
def test_running_out_of_memory_gets_advice_and_other_errors_do_not(runs):
    said = runs.start("full", status=2, before=partial(fail_in_the_model, ask_for_too_much))
    assert "DefaultCPUAllocator" in said and "It was planned to need" in said and "Traceback" not in said
    said = runs.start("wrong", status=1, before=partial(fail_in_the_model, mismatch_shapes))
    assert "must match" in said and "planned to need" not in said


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp"])
def test_a_dry_run_shows_the_plan_the_recipe_and_the_config_even_if_it_cannot_fit(engine, tmp_path):
    overrides = [
        f"output={tmp_path}/run",
        f"parallel.engine={engine}",
        "train.device=cpu",
        "model.layers=4000",
    ]
    request = Request("7b", overrides, stop_after=None, allow_change=False, dry_run=True)
    check(loaded := request.load(), request, 4)
    plan, recipe, *config = re.split(
        r"^# (?:The recipe|DeepSpeed).*\n", describe(loaded.recipe, 4), flags=re.M
    )
    assert "does not fit" in plan and "optimizer" in plan
    train = yaml.safe_load(recipe)["train"]
    assert len(config) == (engine == "deepspeed")
    for text in config:
        shown = json.loads(text)
        assert shown["train_micro_batch_size_per_gpu"] == train["micro_batch"]
        assert 4 * train["micro_batch"] * shown["gradient_accumulation_steps"] == train["global_batch"]
    assert isinstance(train["micro_batch"], int) and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(hardware.host_ram_bytes() > 2**37, reason="This machine's RAM may hold the model.")
def test_7b_under_deepspeed_without_a_gpu_says_what_it_needs_and_fetches_nothing(tmp_path):
    deepspeed = [Path(sys.executable).with_name("deepspeed"), f"--master_port={free_port()}"]
    done = subprocess.run(
        [*deepspeed, ROOT / "launcher/run.py", "--recipe", ROOT / "recipes/7b.yaml"],
        cwd=tmp_path,
        env=os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 2, done.stdout + done.stderr
    assert re.search(r"each rank needs [\d.]+ GiB", done.stderr)
    assert re.search(r"It would fit on:\n  \d+ x ", done.stderr)
    assert not list(tmp_path.iterdir())


def settle_on_uneven_nodes(recipe_file, folder):
    # The node of two has the least RAM for each rank, so it is the one that the plan is made for.
    os.environ["LOCAL_WORLD_SIZE"] = "2" if int(os.environ["RANK"]) < 2 else "1"
    return settle_in_turn(recipe_file, folder, [(["parallel.tensor=2"], {})])


@pytest.mark.slow
def test_a_tensor_group_may_not_span_the_smaller_nodes_either(runs):
    for (refusal,) in on_ranks(4, settle_on_uneven_nodes, runs.recipe, runs.folder):
        assert "a node has 1 ranks" in refusal
