"""Run folders written by the trainer's own sinks, with made-up steps and a clock that the test turns."""

import subprocess
import sys
from unittest.mock import patch

from launcher.core.position import Position
from launcher.launch.events import Event, append_event
from launcher.monitor.history import read_history
from launcher.monitor.metrics import Metrics
from launcher.monitor.sinks import JsonlSink
from launcher.monitor.summary import summarize
from launcher.monitor.timeline import EndEntry, Rollback, SaveEntry, StartEntry, Timeline, TrainEntry


def log_step(metrics, step, *, loss=2.0, step_s=1.0, skipped=False, **extra):
    metrics.step(
        Position(step=step, tokens=100 * step),
        batch_tokens=100,
        loss=loss,
        grad_norm=0.5,
        lr=1e-3,
        step_s=step_s,
        data_wait_s=0.01,
        epoch=step / 4,
        loss_scale=None,
        skipped=skipped,
        extra=extra,
    )


class Folder:
    def __init__(self, run, last_step=20):
        run.mkdir(parents=True)
        self.run, self.now, self.step, self.last_step = run, 1e9, 0, last_step
        self.timeline, self.rollbacks = Timeline(run), []
        self.validation = None
        self.metrics = Metrics([JsonlSink(run, self.timeline)], peak_tokens_per_s=400)

    def wait(self, seconds):
        self.now += seconds
        return self

    def event(self, name, **details):
        append_event(self.run, Event(time=self.now, event=name, job="7", step=0, **details))
        return self

    def start(self, step=0, startup_s=10):
        start = StartEntry(
            time=self.now, host="a", ranks=2, device="cpu", parameters=9, planned_peak_tensor_bytes=2**20
        )
        self.timeline.add(start)
        return self.wait(startup_s).loop(step)

    def loop(self, step):
        self.step = step
        self.metrics.begin(step, self.last_step)
        self.timeline.add(
            TrainEntry(
                time=self.now,
                step=step,
                last_step=self.last_step,
                rollbacks=self.rollbacks,
                validation=self.validation,
            )
        )
        return self

    def roll_back(self, step, seconds):
        self.rollbacks.append(Rollback(step=step, from_step=self.step, reason="The loss blew up"))
        return self.wait(seconds).loop(step)

    def train(self, steps, step_s=1.0, **values):
        for _ in range(steps):
            self.step += 1
            with patch("time.time", return_value=self.wait(step_s).now):
                log_step(self.metrics, self.step, step_s=step_s, **values)
        return self

    def evaluate(self, loss, seconds=0, **scores):
        with patch("time.time", return_value=self.wait(seconds).now):
            self.metrics.evaluation(self.step, {"eval_loss": loss, **scores}, eval_s=seconds)
        return self

    def save(self, seconds=0):
        self.timeline.add(SaveEntry(time=self.wait(seconds).now, step=self.step, stall_s=seconds))
        checkpoint = self.run / f"checkpoints/step-{self.step:06d}"
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / "manifest.json").touch()
        return self

    def end(self, status, **details):
        self.timeline.add(EndEntry(time=self.now, status=status, step=self.step, **details))
        return self

    def summary(self, running=False):
        return summarize(read_history(self.run), running=running)


def pretrain(*arguments, status=0, python=(), **options):
    command = [sys.executable, *python, "-m", "launcher", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done
