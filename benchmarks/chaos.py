"""Deal Slurm jobs random kills, freezes and signals, and compare their weights with undisturbed jobs'.

    python -m benchmarks.chaos [--faults 60] [--runs dense experts ...] [--seed 0]

It starts a two-node Slurm and a MinIO of its own on this machine, as the tests do. After `sbatch`, nothing
helps a job. Each node has one CPU rank. The model has two blocks of width 32 and dropout, and is saved every
4 steps. Half of the faults are quick kills, so the median time to recover moves with the mix of faults.
"""

import argparse
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.core import bucket
from tests.launch.cluster import Cluster, slurm_cluster
from tests.launch.jobs import Job, wait_for
from tests.support.bucket import BUCKET, Proxy, environment, minio
from tests.support.runs import Runs, assert_identical

STEPS_PER_FAULT = 6
BUCKET_LATENCY_S = 0.02
"""Added to each request, so that faults also fall into uploads."""
FLAGS = ["--nodes=2", "--gpus-per-node=1"]
COMMON = ["train.device=cpu", "model.dropout=0.1", "train.global_batch=8", "train.micro_batch=2"]
COMMON += ["checkpoint.every=4", "recovery.hang_timeout_s=5"]
COMMON += ["recovery.max_restarts=10"]  # Faults may come faster than checkpoints.
REMOTE = f"s3://{BUCKET}/run"
RUNS = {
    "dense": ["parallel.engine=deepspeed", "parallel.zero_stage=2"],
    "experts": ["model.moe={experts: 4, active: 2, ffn: 16, router: sigmoid}", "parallel.expert=2"],
    "pipeline": ["parallel.pipeline=2"],
    "muon": ["optimizer.name=muon", "parallel.zero_stage=3"],
    "bucket": [f"checkpoint.remote={REMOTE}"],
}
FAULTS = {
    "kill a rank": 8,
    "kill torchrun": 2,
    "kill a node's daemon": 2,
    "freeze a rank": 4,
    "USR1 to a rank": 2,
    "USR1 to the batch script": 2,
}
"""With their weights."""


def deal(fault: str, node: str, job: Job, cluster: Cluster, number: str) -> None:
    match fault:
        case "kill a rank":
            job.ranks(node)[0].kill()
        case "kill torchrun":
            job.torchrun(node).kill()
        case "kill a node's daemon":
            job.daemon(node).kill()
        case "freeze a rank":
            job.ranks(node)[0].suspend()
        case "USR1 to a rank":
            job.ranks(node)[0].send_signal(signal.SIGUSR1)
        case _:
            cluster.call("scancel", "--batch", "--signal=USR1", number)


def disturb(job: Job, cluster: Cluster, number: str, faults: int, seed: str) -> dict[str, list[float]]:
    """Seconds from each fault to the end of the first step that new ranks take, by kind."""
    chance, seconds = random.Random(seed), defaultdict(list)

    def comebacks() -> list[float]:
        return [each["time"] for each in job.events() if each["event"] in ("restart", "requeue")]

    for index in range(faults):
        job.next_step(at_least=index * STEPS_PER_FAULT + chance.randint(1, STEPS_PER_FAULT))
        time.sleep(chance.uniform(0, 0.1))  # into any part of a step or a save
        fault = chance.choices(list(FAULTS), list(FAULTS.values()))[0]
        dealt_at = time.time()
        deal(fault, chance.choice(["node1", "node2"]), job, cluster, number)
        back_at = wait_for(lambda: [t for t in comebacks() if t > dealt_at], "a restart", job.output)[0]  # noqa: B023
        seconds[fault].append(job.next_step(after=back_at)["time"] - dealt_at)
        print(f"{index + 1:3d}  {fault}: {seconds[fault][-1]:.1f} s", file=sys.stderr)
    return seconds


@contextmanager
def own_bucket() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, minio(Path(folder) / "data") as port, Proxy(port) as proxy:
        proxy.fault = lambda _: time.sleep(BUCKET_LATENCY_S)
        os.environ.update(environment(proxy.endpoint))
        yield


def measure(
    run: str, cluster: Cluster, faults: int, seed: int
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Return the times to recover and the goodput. Fails unless the weights are an undisturbed job's."""
    words = [f"train.steps={faults * STEPS_PER_FAULT + 40}", *COMMON, *RUNS[run]]
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(folder)
        for name, more in (("calm", ["checkpoint.remote=null"]), ("disturbed", [])):
            job = Job(runs.folder / name)
            try:
                number = cluster.sbatch(job, FLAGS, runs.arguments(name, *words, *more))
                if name == "disturbed":
                    seconds = disturb(job, cluster, number, faults, f"{run} {seed}")
                assert cluster.wait_until_over(number, job) == ("COMPLETED", 0), job.output()
            finally:
                job.end()
        assert_identical(runs, "disturbed", "calm")
        weights = (runs.folder / "calm/final/model.safetensors").read_bytes()
        assert (job.run / "final/model.safetensors").read_bytes() == weights
        if run == "bucket":
            assert bucket.read(f"{REMOTE}/final/model.safetensors")[0] == weights
        return seconds, json.loads((job.run / "summary.json").read_text())["goodput"]


def times_cells(times: list[float]) -> str:
    return f"{len(times)} | {statistics.median(times):.1f} s | {max(times):.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=60, help="for each run")
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cluster is taken down

    by_fault = defaultdict(list)
    print(
        "| Run | Faults | Median to the next step | Longest | Steps repeated | Goodput |"
        + "\n"
        + "|---" * 6
        + "|"
    )
    with slurm_cluster() as cluster, own_bucket():
        for run in flags.runs:
            seconds, goodput = measure(run, cluster, flags.faults, flags.seed)
            for fault, times in seconds.items():
                by_fault[fault] += times
            spent = f"{goodput['share']:.1%}: {goodput['useful_s']:.0f} s of {goodput['total_s']:.0f} s"
            everything = [each for times in seconds.values() for each in times]
            print(f"| {run} | {times_cells(everything)} | {goodput['lost_steps']} | {spent} |", flush=True)

    print("\n| Fault | Times | Median to the next step | Longest |\n|---|---|---|---|")
    for fault in filter(by_fault.get, FAULTS):
        print(f"| {fault} | {times_cells(by_fault[fault])} |")
    print(f"| all | {times_cells([each for times in by_fault.values() for each in times])} |")
    print("\nEvery loss, the optimizer's state and the final weights are bit-identical.")


if __name__ == "__main__":
    main()
