"""`--calibrate`, on a real CPU run and on made-up GPU runs."""

import json
import re
import statistics

import pytest

from launcher.recipe.load import dump_recipe, load_recipe
from tests.plan.asking import ask
from tests.support.commands import pretrain, refusal
from tests.support.ranks import on_ranks

H100 = "NVIDIA H100 80GB HBM3"


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def made_up(tmp_path):
    def make(*flags, recipe="7b", ranks=8, slower=1.25, fuller=1.0, steps=30, start=None, step=None):
        """Write a run that differs by these factors from its plan under `flags`."""
        planned = ask("--recipe", recipe, "--gpu", "H100-SXM", "--gpus", ranks, *flags)
        run, step_s = tmp_path / f"run{len(list(tmp_path.iterdir()))}", planned["step_s"] * slower
        run.mkdir()
        (run / "recipe.yaml").write_text(dump_recipe(load_recipe(recipe).recipe))
        peaks = {
            "peak_tensor_bytes": planned["memory"]["peak_bytes"] * fuller,
            "peak_reserved_bytes": planned["memory"]["reserved_bytes"] * fuller,
        }
        began = {"event": "start", "device": H100, "ranks": ranks} | (start or {})
        write_lines(run / "timeline.jsonl", [began, {"event": "train", "step": 0}, {"event": "end"} | peaks])
        times = [step_s * (20 if number < 3 or number == 12 else 1) for number in range(steps)]
        lines = [{"step": number, "step_s": s} | (step or {}) for number, s in enumerate(times, 1)]
        write_lines(run / "metrics.jsonl", lines)
        return run, {"step_s": step_s} | peaks

    return make


@pytest.mark.slow
def test_a_real_cpu_run_is_planned_as_it_ran(tmp_path):
    from launcher import api

    changes = {"output": str(tmp_path), "train.steps": 20, "train.global_batch": 4, "log.track_memory": True}
    changes |= {"train.micro_batch": "auto", "log.report": False, "log.tensorboard": False}
    on_ranks(1, api.train, api.load_recipe("tiny", changes))
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    step_s = statistics.median(line["step_s"] for line in lines if "step_s" in line and line["step"] > 5)
    start = json.loads((tmp_path / "timeline.jsonl").read_text().splitlines()[0])
    summary, found = json.loads((tmp_path / "summary.json").read_text()), ask("--calibrate", tmp_path)
    assert found["step_s"] == pytest.approx(step_s, rel=1e-3)
    assert found["memory"]["peak_bytes"] == pytest.approx(summary["peak_tensor_bytes"], rel=1e-3)
    assert found["layout"]["micro_batch"] == start["layout"]["train.micro_batch"]
    assert "ran on cpu" in refusal("plan", "--calibrate", tmp_path, "--model", "7b", "--gpu", "H200")


def test_a_gpu_run_is_planned_as_it_ran_and_changes_other_plans_on_its_card(made_up, tmp_path):
    run, measured = made_up(fuller=1.03)
    found = ask("--calibrate", run)
    assert (found["gpu"], found["gpus"]) == ("H100-SXM", 8)
    assert found["step_s"] == pytest.approx(measured["step_s"], rel=1e-3)
    assert found["memory"]["peak_bytes"] == pytest.approx(measured["peak_tensor_bytes"], rel=1e-3)
    assert found["memory"]["reserved_bytes"] == pytest.approx(measured["peak_reserved_bytes"], rel=1e-3)

    larger = ("--recipe", "70b", "--gpu", "H100-SXM", "--gpus", 256)
    before, after = ask(*larger), ask(*larger, "--calibrate", run)
    assert after["step_parts_s"]["matmul"] / before["step_parts_s"]["matmul"] == pytest.approx(1.25, rel=0.02)
    assert after["memory"]["parts"]["activations"] > before["memory"]["parts"]["activations"]
    assert after["memory"]["parts"]["optimizer"] == before["memory"]["parts"]["optimizer"]

    shown = pretrain("plan", "--model", "1b", "--calibrate", run)
    assert "holds for the H100-SXM only" in shown and "A100" not in shown
    (tmp_path / "gpus.yaml").write_text(re.search(r"gpus: \{.*", shown)[0])
    assert ask(*larger, "--catalogue", tmp_path / "gpus.yaml")["days"] == pytest.approx(
        after["days"], rel=1e-3
    )


def test_a_calibrated_plan_promises_no_faster_kernel_and_asks_for_no_calibration(made_up):
    run, _ = made_up(start={"device": "NVIDIA H100 NVL"})
    asked = ("plan", "--recipe", "7b", "--gpu", "H100-NVL", "--gpus", 8)
    before, after = (" ".join(pretrain(*asked, *more).split()) for more in ((), ("--calibrate", run)))
    assert all(words in before and words not in after for words in ("cuDNN", "Rent one"))


def test_the_recorded_layout_counts_and_not_what_auto_would_choose_now(made_up):
    layout = {"train.micro_batch": 1, "train.activation_checkpointing": "full"}
    flags = [f"--set={key}={value}" for key, value in layout.items()]
    run, _ = made_up(
        *flags,
        "--set=parallel.keep_gathered=false",
        slower=1,
        start={"layout": layout | {"parallel.keep_gathered": False}},
    )
    found = ask("--calibrate", run)["calibration"]
    assert (found["kernel_speed"], found["activation_scale"]) == pytest.approx((1, 1), rel=1e-3)


def test_a_second_run_on_more_nodes_gives_the_network(made_up):
    small, _ = made_up(slower=1)
    layout = ask("--recipe", "7b", "--gpu", "H100-SXM", "--gpus", 64, "--network", 20)["layout"]
    keys = ("train.micro_batch", "train.activation_checkpointing", "parallel.keep_gathered")
    start = {"layout": {key: layout[key.split(".")[1]] for key in keys}}
    wide, _ = made_up("--network", 20, ranks=64, slower=1, start=start)
    found = ask("--model", "13b", "--gpus", 64, "--calibrate", wide, "--calibrate", small)
    assert found["network_gbit_s_per_gpu"] == pytest.approx(20, rel=0.01)
    assert "more nodes than the other" in refusal("plan", "--calibrate", small, "--calibrate", small)


def test_a_run_calibrates_without_the_model_that_it_began_from(made_up, tmp_path):
    run, _ = made_up()
    questions = ("--model 1b --gpus 8 --calibrate", "--calibrate")
    before = [ask(question, run) for question in questions]
    continued = load_recipe("7b", [f"model.init_from={tmp_path}/gone"]).recipe
    (run / "recipe.yaml").write_text(dump_recipe(continued))
    assert [ask(question, run) for question in questions] == before
    ask("--calibrate", run, "--write", tmp_path / "planned.yaml")
    assert load_recipe(tmp_path / "planned.yaml").recipe.model.init_from == continued.model.init_from


def test_only_the_latest_start_counts(made_up):
    run, _ = made_up()
    with (run / "timeline.jsonl").open("a") as file:
        file.write(
            '{"event": "start", "device": "NVIDIA H200", "ranks": 8}\n{"event": "train", "step": 24}\n{"ev'
        )
    assert "latest start has 6 steps" in refusal("plan", "--calibrate", run)


def test_a_peak_that_nothing_explains_changes_nothing(made_up):
    found = ask("--calibrate", made_up(fuller=9)[0])
    assert "activation_scale" not in found["calibration"] and "no value of it" in " ".join(found["remarks"])


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({"steps": 19}, (), "too short to calibrate by"),
        ({}, ("--model", "7b", "--gpu", "a100-80gb"), "ran on H100-SXM, so it says nothing about A100-80GB"),
        ({"start": {"device": "Future Card"}}, (), "which the catalogue lacks"),
        ({"start": {"ranks": None}}, (), "names the run's device and ranks"),
        ({"step": {"step_s": None}}, (), "has no step_s"),
        ({"step": {"data_wait_s": 40}}, (), "waited for data"),
        ({"slower": 0.2}, (), "no speed of the kernels explains"),
        ({"recipe": "tiny", "ranks": 4}, (), "too small to keep the H100-SXM busy"),
    ],
)
def test_a_run_that_cannot_calibrate_is_refused(made_up, keys, flags, message):
    assert message in refusal("plan", "--calibrate", made_up(**keys)[0], *flags)


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    assert "has no recipe.yaml" in refusal("plan", "--calibrate", tmp_path / "absent")
