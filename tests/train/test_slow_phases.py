"""The watchdog leaves alone what is slow but advances, and still ends what stands still."""

import os
import threading
import time

import pytest

from launcher.checkpoint import shard
from launcher.core import heartbeat
from launcher.launch import watchdog
from launcher.model.decoder import Decoder
from launcher.train.trainer import Trainer

LIMIT_S = 3
SHORT = [
    f"recovery.hang_timeout_s={LIMIT_S}",
    "train.steps=2",
    "train.micro_batch=1",
    "parallel.zero_stage=0",
]


def test_queued_work_counts_once_the_device_has_done_it():
    before, done = heartbeat.count(), []
    heartbeat.advance_when(lambda: len(done) >= 1)
    heartbeat.advance_when(lambda: len(done) >= 2)
    assert heartbeat.count() == before
    done.append("first micro-batch")
    assert heartbeat.count() == heartbeat.count() == before + 1
    done.append("second micro-batch")
    assert heartbeat.count() == before + 2


def delay_rank_one_in_step_two(delay):
    train, forward, steps = Trainer.update, Decoder.forward, []

    def delayed(self, *inputs):
        if len(steps) == 2 and self.training:
            delay()
        return forward(self, *inputs)

    if os.environ["RANK"] == "1":
        Trainer.update = lambda *given: steps.append(None) or train(*given)
        Decoder.forward = delayed


def crawl():
    delay_rank_one_in_step_two(lambda: time.sleep(LIMIT_S / 5))


def block():
    delay_rank_one_in_step_two(threading.Event().wait)


@pytest.mark.slow
def test_neither_a_slow_rank_nor_the_rank_that_waits_for_it_is_hung(runs):
    runs.start("run", *SHORT, ranks=2, before=crawl)
    assert runs.saved_steps("run") == [2]


@pytest.mark.slow
def test_a_rank_that_stands_still_within_a_step_is_hung(runs):
    output = runs.start("run", *SHORT, ranks=2, status=1, before=block)
    assert f"hung: it was in step 2 for more than {LIMIT_S} s without progress" in output
    assert "\nRank 1 on " in output and "is behind, in no collective. Rank 0 on " in output


def crawl_through_evaluating_and_saving():
    watchdog.limit_s = lambda phase, _: LIMIT_S if phase in ("evaluate", "save") else 600
    forward, isfinite, delays = Decoder.forward, shard.np.isfinite, [LIMIT_S / 5] * 7

    def slow_forward(self, *inputs):
        time.sleep(0 if self.training else LIMIT_S / 5)
        return forward(self, *inputs)

    def slow_check(*given, **named):
        if threading.current_thread().name == "checkpointer" and delays:
            time.sleep(delays.pop())
        return isfinite(*given, **named)

    Decoder.forward, shard.np.isfinite = slow_forward, slow_check


@pytest.mark.slow
def test_an_evaluation_and_a_save_that_advance_may_outlast_their_limit(runs):
    runs.start("run", *SHORT, before=crawl_through_evaluating_and_saving)
    assert runs.saved_steps("run") == [2] and runs.curve("run", "eval_loss")
