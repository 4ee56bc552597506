"""A run and a network beside their plan."""

import json
import re
import time

import pytest

from launcher.doctor.rank import judge_network
from launcher.model.decoder import DenseBlock
from launcher.monitor.timeline import Timeline, read_timeline
from launcher.plan.calibration import CALIBRATED
from launcher.plan.estimate import AllReduce, make_plan, step_s_at
from launcher.plan.hardware import Gpu, cluster, device_gpu, find_gpu, load_catalogue
from launcher.plan.speed import estimate_speed
from launcher.plan.subject import shape_of
from launcher.recipe.load import load_recipe
from launcher.train import callbacks, reporting
from launcher.train.callbacks import Times
from launcher.train.reporting import Slowness
from tests.monitor.folders import pretrain

H100 = find_gpu("h100-sxm", load_catalogue())


def plan_of(name, gpus):
    recipe = load_recipe(name).recipe
    return make_plan(recipe, shape_of(recipe), cluster(H100, gpus))


def at(bus_gb_s, ranks):
    return AllReduce(ranks, 2**28, 2 * 2**28 * (ranks - 1) / ranks / bus_gb_s / 1e9)


@pytest.mark.parametrize(
    ("gpus", "slower"),
    [
        (64, cluster(H100, 64, network_gbit_s=10)),
        (8, cluster(H100.model_copy(update={"link_gb_s": 16}), 8)),
        (64, cluster(H100, 64)),
    ],
)
def test_a_measured_rate_costs_what_the_plan_for_that_network_says(gpus, slower):
    plan, measured = plan_of("7b", gpus), at(1, gpus).as_planned(slower)
    assert step_s_at(measured, plan) == pytest.approx(estimate_speed(plan.work, slower, CALIBRATED).step_s)


@pytest.mark.parametrize(
    ("recipe", "gpus", "gb_s", "level", "said"),
    [
        (
            "7b",
            64,
            6,
            "FAIL",
            r"6 GB/s, where the plan assumes \d{3}\. A step would take .* days in place of",
        ),
        ("7b", 64, 300, "ok", "enough for this recipe"),
        ("125m", 8, 60, "ok", "enough for this recipe"),
        (None, 8, 60, "warn", "the plan assumes"),
        (None, 64, 150, "ok", "the plan assumes"),
        ("7b", 56, 6, "warn", r"the plan assumes \d+$"),  # Its batch does not split over these.
    ],
)
def test_the_doctor_judges_a_network_by_what_it_costs_the_recipe(recipe, gpus, gb_s, level, said):
    finding = judge_network(at(gb_s, gpus), cluster(H100, gpus), recipe and load_recipe(recipe).recipe)
    assert finding.level == level and re.search(said, finding.detail), finding
    assert bool(finding.remedy) == (level != "ok")


def test_an_unknown_card_has_no_plan_to_be_judged_by():
    hardware, recipe = cluster(device_gpu("NVIDIA X1", 2**36), 16), load_recipe("125m").recipe
    assert [judge_network(at(rate, 16), hardware, recipe).level for rate in (1, 6)] == ["warn", "ok"]


@pytest.mark.parametrize(
    ("changed", "gb_s", "said"),
    [
        ({"data_wait_s": 2}, 300, "token cache"),
        ({"forward_s": 0.9}, 300, "clocks"),
        ({}, 5, "an all-reduce ran at 5 GB/s"),
        ({}, 300, "log.profile_steps"),
    ],
)
def test_the_largest_excess_decides_the_advice(tmp_path, changed, gb_s, said):
    """Times are in planned steps, and the step takes three."""
    plan, timeline = plan_of("7b", 64), Timeline(tmp_path)
    watch = Slowness(plan, at(gb_s, 64), timeline)
    slow = Times(forward_s=0.27, data_wait_s=0, step_s=3)._replace(**changed)
    for step_s in (1.3, 3, 3, 1.4, 3, 1.1, 1.1):
        watch.check_steps(Times(*(plan.speed.step_s * part for part in slow._replace(step_s=step_s))))
    timeline.close()
    began, ended = read_timeline(tmp_path)
    assert "3.0 times the planned" in began.message and said in began.message and ended.message is None


def test_a_pipelines_bubble_is_not_planned_as_time_in_the_blocks(tmp_path):
    plan, timeline = plan_of("405b", 2048), Timeline(tmp_path)
    Slowness(plan, None, timeline).check_steps(Times(1, 0, 3 * plan.speed.step_s))
    timeline.close()
    rest_s = re.search(r"bubble.*planned ([\d.]+)\)", read_timeline(tmp_path)[0].message)[1]
    assert float(rest_s) > sum(plan.speed.parts_s[part] for part in ("bubble", "communication", "stragglers"))


def trust_the_plan_for_a_cpu_and_slow_the_blocks():
    Gpu.speed_is_known, callbacks._STEPS_BETWEEN_COMPARISONS = True, 3
    forward = DenseBlock.forward
    DenseBlock.forward = lambda *inputs: time.sleep(reporting._MIN_EXCESS_S) or forward(*inputs)


@pytest.mark.slow
def test_a_slow_run_says_so_once_in_its_log_and_in_its_status_until_its_next_start(runs):
    words, run = ["train.steps=8", "train.micro_batch=9"], runs.folder / "run"
    before = trust_the_plan_for_a_cpu_and_slow_the_blocks
    output = runs.start("run", *words, "--stop-after=6", ranks=2, status=75, before=before)
    assert output.count("far slower than its plan") == 1 and "An all-reduce over all ranks ran at" in output
    assert "far slower than its plan" in (run / "logs/rank-00000.log").read_text()
    status = pretrain("status", run).stdout
    assert re.search(r"tokens/s \([\d,]+ planned\).*\nSlower than planned +A step takes .* clocks", status)

    assert "slower" not in runs.start("run", *words, ranks=2)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["slow"] is summary["planned_tokens_per_s"] is None
