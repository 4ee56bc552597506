"""Choosing `auto`, refusing a run, and the advice that goes with it."""

import itertools
import json
import re
from pathlib import Path

import pytest

from launcher.core.errors import InputError, SettingError
from launcher.plan.advice import check_fits, out_of_memory_advice
from launcher.plan.estimate import make_plan
from launcher.plan.hardware import cpu_hardware
from launcher.plan.layouts import ALL_AUTO, changed
from launcher.plan.subject import shape_of
from launcher.recipe.layout import check_layout
from launcher.recipe.load import find_recipe, load_recipe, shipped_names
from launcher.recipe.schema import Recipe
from tests.plan.asking import offered_overrides
from tests.support.hub_configs import HUB_CONFIGS

GIB = 2**30
AUTO = [f"{key}=auto" for key in ALL_AUTO]


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_recipe_fits_the_hardware_in_its_header(name, gpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model, config in HUB_CONFIGS.items():
        Path(model).mkdir(parents=True)
        Path(model, "config.json").write_text(json.dumps(config))
    recipe = load_recipe(name).recipe
    header = re.search(r"# Hardware: (.*)", find_recipe(name).read_text())[1]
    if match := re.match(r"(one|\d+) nodes? of 8 GPUs with 80 GB each \((.*?)\)", header):
        nodes = {int(match[1].replace("one", "1"))} | ({1} if "One such node fits" in header else set())
        cards = [{"A100": "A100-80GB", "H100": "H100-SXM"}[card] for card in match[2].split(" or ")]
        machines = [gpus(card, 8 * n) for card in cards for n in nodes]
    elif header.startswith("one GPU with 24 GB"):
        machines = [gpus(card, 1) for card in ("RTX-3090", "L4", "A10G")]
    else:
        assert header.startswith("any laptop"), f"Teach this test the hardware of {name}."
        ram_bytes = (8 if "with 8 GB" in header else 4) * GIB
        machines = [cpu_hardware(ranks, ram_bytes=ram_bytes) for ranks in (1, 4)]
    for hardware in machines:
        assert not check_fits(recipe, shape_of(recipe), hardware).is_tight


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
@pytest.mark.parametrize(("name", "card", "count"), [("125m", "L4", 2), ("7b", "A100-40GB", 16)])
def test_auto_is_as_fast_as_any_layout_with_room(engine, name, card, count, job, gpus):
    (recipe, shape), hardware = job(name, *AUTO, f"parallel.engine={engine}"), gpus(card, count)
    times = []
    modes = ("none", "elementwise", "selective", "full")
    for values in itertools.product((1, 2, 4, 8, 16, 32, 64, 128), modes, range(4)):
        try:
            plan = make_plan(changed(recipe, dict(zip(ALL_AUTO, values, strict=True))), shape, hardware)
        except SettingError:
            continue
        times += [] if plan.is_tight else [plan.speed.step_s]
    chosen = make_plan(recipe, shape, hardware)
    assert not chosen.is_tight
    assert chosen.speed.step_s <= min(times) * 1.011


@pytest.mark.parametrize(
    "overrides",
    [
        ["parallel.engine=deepspeed"],
        ["parallel.engine=deepspeed", "train.micro_batch=2"],
        ["parallel.engine=deepspeed", "parallel.zero_stage=0"],
        ["parallel.engine=deepspeed", "parallel.offload=optimizer"],
        ["parallel.engine=deepspeed", "parallel.offload=all"],
        ["parallel.shard_size=2"],
        ["train.global_batch=28", "train.activation_checkpointing=0.5"],
    ],
)
def test_auto_gives_a_valid_recipe_and_changes_nothing_else(overrides, job, gpus):
    recipe, shape = job("125m", *AUTO, *overrides)
    chosen = make_plan(recipe, shape, gpus("H200", 4)).recipe
    check_layout(Recipe.model_validate(chosen.model_dump()), 4)
    was_auto = {key: "auto" for key in ALL_AUTO if not any(each.startswith(key) for each in overrides)}
    assert changed(chosen, was_auto) == recipe
    assert "auto" not in (
        chosen.train.micro_batch,
        chosen.train.activation_checkpointing,
        chosen.parallel.zero_stage,
    )


def test_cpu_ranks_share_the_ram(job):
    recipe, shape = job("125m")
    assert make_plan(recipe, shape, cpu_hardware(1, ram_bytes=16 * GIB)).fits
    assert not make_plan(recipe, shape, cpu_hardware(8, ram_bytes=16 * GIB)).fits
    assert make_plan(recipe, shape, cpu_hardware(8, ranks_per_node=1, ram_bytes=16 * GIB)).fits


def test_a_large_run_on_a_cpu_is_refused_with_gpus_that_fit(job, gpus):
    with pytest.raises(InputError, match=r"each rank needs .* GiB and has 16.0 GiB") as refusal:
        check_fits(*job("7b"), cpu_hardware(1, ram_bytes=16 * GIB))
    offers = re.findall(r"^  (\d+) x (\S+)$", str(refusal.value), re.MULTILINE)
    assert offers
    for count, card in offers:
        check_fits(*job("7b"), gpus(card, int(count)))


@pytest.mark.parametrize(
    ("card", "overrides", "keys"),
    [
        ("H100-SXM", ["train.micro_batch=32"], 1),
        ("H100-SXM", ["parallel.engine=fsdp", "parallel.zero_stage=0", "train.micro_batch=128"], 2),
        ("V100-SXM2-32GB", ["parallel.engine=fsdp", "train.micro_batch=1"], 1),
        ("T4", ["train.micro_batch=1", "train.activation_checkpointing=full"], 2),
    ],
)
def test_each_offered_change_is_smallest_and_fits_as_typed(card, overrides, keys, job, gpus):
    with pytest.raises(InputError) as refusal:
        check_fits(*job("7b", *overrides), gpus(card, 8))
    offers = offered_overrides(str(refusal.value))
    assert offers
    for offer in offers:
        assert len(offer) == keys
        check_fits(*job("7b", *overrides, *offer), gpus(card, 8))


def test_offloading_is_refused_on_a_host_with_too_little_ram(job, gpus):
    with pytest.raises(InputError, match=r"of RAM on each node.* a node has 64\.0 GiB"):
        check_fits(*job("7b", "parallel.offload=optimizer"), gpus("H100-SXM", 8, host_bytes=64 * GIB))


@pytest.mark.parametrize("count", [8, 64])
@pytest.mark.parametrize("own", ["train.micro_batch=4", "train.activation_checkpointing=selective"])
def test_after_a_real_failure_only_clear_savings_are_offered(job, gpus, own, count):
    """Also where the recipe's other `auto` keys could take the saving back."""
    hardware = gpus("H100-SXM", count)
    ran = check_fits(*job("7b", own), hardware)
    offers = offered_overrides(out_of_memory_advice(ran.written, ran.recipe, ran.work.shape, hardware))
    assert offers
    for offer in offers:
        needed = check_fits(*job("7b", own, *offer), hardware).memory.required_bytes
        assert needed <= 0.85 * ran.memory.required_bytes


def test_weights_are_kept_gathered_where_that_fits_and_saves_time(job, gpus):
    def plan(*overrides, name="7b"):
        return make_plan(*job(name, *overrides), gpus("H100-SXM", 64))

    kept, freed = plan(), plan("parallel.keep_gathered=false")
    assert kept.recipe.parallel.keep_gathered is True and kept.speed.step_s < freed.speed.step_s
    assert plan(name="70b").recipe.parallel.keep_gathered is False
    with pytest.raises(InputError, match=r"--set parallel\.keep_gathered=false"):
        check_fits(*job("13b", "parallel.keep_gathered=true"), gpus("A100-40GB", 16))


EAGER_FP8 = ("train.precision=fp8", "train.compile=false", "parallel.engine=deepspeed")


def test_auto_recomputes_eager_fp8_in_full_at_deepspeeds_stage_3(job, gpus):
    chosen = ("parallel.zero_stage=3", "train.activation_checkpointing=auto")
    plan = make_plan(*job("1b", *EAGER_FP8, *chosen), gpus("H100-SXM", 8))
    assert plan.work.activation_checkpointing == "full"


def test_eager_fp8_is_offered_deepspeeds_stage_3_only_with_full_recomputation(job, gpus):
    chosen = (*EAGER_FP8, "parallel.zero_stage=auto", "train.activation_checkpointing=selective")
    with pytest.raises(InputError, match="does not fit") as refusal:
        check_fits(*job("70b", *chosen), gpus("H100-SXM", 128))
    offers = offered_overrides(str(refusal.value))
    assert offers
    for offer in offers:
        work = check_fits(*job("70b", *chosen, *offer), gpus("H100-SXM", 128)).work
        assert work.zero_stage < 3 or work.activation_checkpointing == "full"
