import json
import time

import psutil
import pytest

from launcher.train.reporting import _process_created

PARTS = ("useful_s", "startup_s", "evaluation_s", "save_s", "lost_s", "recovery_s", "other_s", "idle_s")


def seconds(folder, running=False):
    goodput = folder.summary(running).goodput.model_dump()
    assert goodput["total_s"] == pytest.approx(sum(goodput[part] for part in PARTS[:-1]))
    assert goodput["share"] == pytest.approx(goodput["useful_s"] / goodput["total_s"], abs=1e-4)
    return {part.removesuffix("_s"): goodput[part] for part in PARTS if goodput[part]}


def test_an_undisturbed_run_counts_compiling_as_start_up(folder):
    folder.start().train(1, step_s=31).train(9).evaluate(2.0, seconds=4).save(2).wait(3).end("finished")
    assert seconds(folder) == {"useful": 10, "startup": 40, "evaluation": 4, "save": 2, "other": 3}


def test_work_after_the_last_checkpoint_is_lost_once_the_run_is_dead(folder):
    folder.start().train(4).save(2).train(3).evaluate(2.0, seconds=5)
    assert seconds(folder, running=True) == {"useful": 7, "startup": 10, "evaluation": 5, "save": 2}
    assert seconds(folder) == {"useful": 4, "startup": 10, "save": 2, "lost": 8}

    folder.wait(5000).start(step=4).train(6).end("finished")
    assert seconds(folder) == {"useful": 10, "startup": 20, "save": 2, "lost": 8, "idle": 5000}
    assert folder.summary().goodput.lost_steps == 3


def test_a_supervisor_holds_the_machines_through_a_hang_but_not_in_the_queue(folder):
    folder.event("launch").wait(6).start().train(4).save().train(2)
    folder.wait(600).event("fault").event("restart").wait(1).start(step=4).train(4).save().end("stopped")
    folder.wait(2).event("requeue").wait(900).event("launch").wait(6).start(step=8).train(2).end("finished")
    folder.event("finish").wait(100).event("launch").wait(20).event("finish")
    expected = {"useful": 10, "startup": 42, "lost": 2, "recovery": 601, "other": 2, "idle": 900}
    assert seconds(folder) == expected
    assert folder.summary().restarts == 2


def test_a_supervisor_at_work_has_its_start_up_counted(folder):
    folder.event("launch").wait(6).start().train(4)
    assert seconds(folder, running=True) == {"useful": 4, "startup": 16}


def test_a_rollback_and_skipped_steps_are_lost_work(folder):
    folder.start().train(4).save().train(5).roll_back(4, seconds=7).train(1, skipped=True).train(5)
    assert seconds(folder.end("finished")) == {"useful": 9, "startup": 10, "lost": 6, "recovery": 7}
    summary = folder.summary()
    assert ([(each.from_step, each.step) for each in summary.rollbacks], summary.restarts) == ([(9, 4)], 0)


def test_a_kill_between_noting_a_loss_and_dropping_it_counts_it_once(folder):
    path = folder.start().train(4).save().train(3).run / "metrics.jsonl"
    before = path.read_bytes()
    folder.start(step=4)
    path.write_bytes(before)
    assert seconds(folder.start(step=4).train(1).end("stopped"))["lost"] == 3


def test_a_node_whose_clock_is_behind_gives_no_negative_time(folder):
    folder.start().train(4).save().end("stopped").wait(-100).start(step=4).train(4).end("finished")
    parts = seconds(folder)
    assert min(parts.values()) > 0 and parts["useful"] == 8


def test_lines_of_a_later_release_are_passed_over(folder):
    folder.start().train(2)
    folder.timeline.append({"time": folder.now, "event": "migrate"})
    folder.timeline.append({"time": folder.now, "event": "end", "status": "stopped", "carbon_kg": 1})
    assert json.loads(folder.summary().model_dump_json())["status"] == "stopped"


def test_start_up_counts_from_the_process_also_on_a_python_that_lacks_the_boot_clocks_name(monkeypatch):
    monkeypatch.delattr(time, "CLOCK_BOOTTIME", raising=False)
    assert _process_created() == pytest.approx(psutil.Process().create_time(), abs=5)
