import io
import logging
import sys
import threading

import pytest

from launcher.monitor import sinks
from launcher.monitor.metrics import Metrics, Sink
from launcher.monitor.sinks import Background, ConsoleSink
from tests.launch.jobs import wait_for
from tests.monitor.folders import log_step


class Recorder(Sink):
    def __init__(self, before_each=lambda: None):
        self.steps, self.before_each = [], before_each

    def write(self, record):
        self.before_each()
        self.steps.append(record["step"])


def test_a_dashboard_gets_every_nth_step_skips_evaluations_and_the_last_step():
    recorder = Recorder()
    metrics = Metrics([Background("Board", lambda: recorder, every=4)], 1)
    metrics.begin(0, 10)
    for step in range(1, 11):
        log_step(metrics, step, skipped=step == 5)
        if step == 7:
            metrics.evaluation(step, {"eval_loss": 1.0}, eval_s=0)
    metrics.sinks[0].close(failed=False)
    assert recorder.steps == [4, 5, 7, 8, 10]


def fail():
    raise ConnectionError("no route")


@pytest.mark.parametrize("make", [fail, lambda: Recorder(fail)], ids=["opening", "writing"])
def test_a_sink_that_raises_costs_one_warning(make, warnings):
    healthy = Recorder()
    metrics = Metrics([Background("Board", make, every=1), healthy], 1)
    for step in range(1, 6):
        log_step(metrics, step)
    metrics.sinks[0].close(failed=False)
    assert healthy.steps == [1, 2, 3, 4, 5]
    assert len(warnings) == 1 and "Board failed (ConnectionError: no route)" in warnings[0]


@pytest.mark.parametrize("limit", [("TIMEOUT_S", 0.05), ("_MAX_QUEUED_CALLS", 3)])
def test_a_sink_that_blocks_costs_one_warning_and_is_used_again_when_it_recovers(
    limit, warnings, monkeypatch
):
    outage, steps = threading.Event(), iter(range(1, 10**6))
    recorder = Recorder(outage.wait)
    metrics = Metrics([Background("Board", lambda: recorder, every=1)], 1)
    with monkeypatch.context() as patch:
        patch.setattr(sinks, *limit)
        wait_for(lambda: log_step(metrics, next(steps)) or warnings, "the warning")
        log_step(metrics, next(steps))
    assert recorder.steps == []
    outage.set()
    log_step(metrics, 10**6)
    wait_for(lambda: 10**6 in recorder.steps, "the sink to catch up")
    assert len(warnings) == 1 and "Board does not answer" in warnings[0]


def test_a_sink_that_never_opens_does_not_keep_the_run_from_ending(warnings, monkeypatch):
    monkeypatch.setattr(sinks, "TIMEOUT_S", 0.05)
    Background("Board", threading.Event().wait, every=1).close(failed=False)
    assert len(warnings) == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_console_shows_a_bar_further_metrics_and_samples_as_text(monkeypatch):
    terminal, lines, handler = Terminal(), [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "100")
    logger = logging.getLogger("launcher.monitor.sinks")
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)

    metrics = Metrics([ConsoleSink(every=10)], 400)
    metrics.begin(9, 70)
    log_step(metrics, 10, kl=0.25)
    metrics.evaluation(10, {"eval_loss": 1.5, "eval_acceptance_rate": 0.75}, eval_s=0)
    metrics.samples(10, [{"prompt": "a\nb", "text": "\x1b[2J\x9b[bold]", "teacher": "c"}])
    metrics.sinks[0].close(failed=False)
    assert lines == [
        "step 10/70  loss 2.0000  lr 1.00e-03  grad norm 0.5  kl 0.25  100 tokens/s  MFU 25%  0:01:00 left",
        "step 10/70  validation loss 1.5000  acceptance_rate 0.75",
        r"step 10/70  prompt 'a\nb'  text '\x1b[2J\x9b[bold]'  teacher 'c'",
    ]
    assert "10/70" in terminal.getvalue() and "0:01:00 left" in terminal.getvalue()
    assert sys.stderr is terminal
