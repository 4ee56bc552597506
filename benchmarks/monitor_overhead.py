"""What logging costs a real run of the tiny recipe: python benchmarks/monitor_overhead.py [LOG_EVERY]

Every sink is on, with W&B offline, and so are the readings. Blocks of steps with and without metrics
alternate within one run, so that the machine's drift cancels. A machine's noise may still exceed the
cost, so the CPU time of all that logging does is added up as well: that bounds it from above.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from contextlib import suppress

import psutil

from launcher.cli.worker import main as train
from launcher.monitor.metrics import Metrics

WARM_UP, BLOCK, PAIRS = 85, 10, 12
LAST = WARM_UP + 2 * BLOCK * PAIRS
THREADS = ("TensorBoard", "Weights & Biases", "readings")


def others_cpu_s() -> float:
    """Of every thread but the one that trains and the one that loads its data, and of W&B's process."""
    threads = [each for each in threading.enumerate() if each.name in THREADS or is_a_librarys(each)]
    children = [each for each in psutil.Process().children(recursive=True) if "wandb" in each.name()]
    assert children and {each.name for each in threads} >= set(THREADS), "a sink is not running"
    seconds = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)
    return seconds + sum(sum(each.cpu_times()[:2]) for each in children)


def is_a_librarys(thread: threading.Thread) -> bool:
    return "wandb" in thread.name.lower() or type(thread).__module__.startswith(
        ("tensorboard", "wandb", "rich")
    )


def main() -> None:
    every = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    log_step, ended_at, logging_s, cpu_s = Metrics.step, {}, [], []

    def step(metrics, position, **values):
        number, started = position.step, time.perf_counter()
        if number <= WARM_UP or (number - WARM_UP - 1) // BLOCK % 2 == 0:
            log_step(metrics, position, **values)
            if number > WARM_UP:
                logging_s.append(time.perf_counter() - started)
        if number in (WARM_UP, LAST):
            cpu_s.append(others_cpu_s())
        ended_at[number] = time.perf_counter()

    Metrics.step = step
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder, suppress(SystemExit):
        settings = [f"output={folder}/run", f"train.steps={LAST}", "train.global_batch=8", "train.device=cpu"]
        settings += ["parallel.engine=fsdp", "eval.every=null", "checkpoint.every=null", f"log.every={every}"]
        settings += ["log.wandb={project: benchmark, offline: true}"]
        train(["--recipe=tiny", *(f"--set={each}" for each in settings)])

    blocks = [ended_at[first + BLOCK] - ended_at[first] for first in range(WARM_UP, LAST, BLOCK)]
    ratios = [on / off - 1 for on, off in zip(blocks[::2], blocks[1::2], strict=True)]
    step_s = statistics.fmean(blocks[1::2]) / BLOCK
    own_s, others_s = statistics.fmean(logging_s), (cpu_s[1] - cpu_s[0]) / len(logging_s)
    print(f"log.every {every}, {1000 * step_s:.0f} ms a step")
    print(f"In the training thread: {1000 * own_s:.2f} ms a step, {own_s / step_s:.2%}")
    print(f"CPU time of other threads and W&B: {1000 * others_s:.2f} ms a step, {others_s / step_s:.2%}")
    error = statistics.stdev(ratios) / PAIRS**0.5
    print(f"Blocks with metrics against those without: {statistics.fmean(ratios):+.2%} ± {error:.2%}")


if __name__ == "__main__":
    main()
