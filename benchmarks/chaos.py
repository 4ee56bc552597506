"""Deal one Slurm job random kills, freezes and signals, and compare its weights with an undisturbed job's.

    python -m benchmarks.chaos [--faults 50] [--engine fsdp] [--seed 0]

It starts a two-node Slurm of its own on this machine, as the tests do. After `sbatch`, nothing helps the job.
"""

import argparse
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict

from tests.launch.cluster import Cluster, slurm_cluster
from tests.launch.jobs import Job, wait_for
from tests.support.runs import Runs, assert_identical

HANG_TIMEOUT_S = 5
STEPS_PER_FAULT = 12
FLAGS = ["--nodes=2", "--gpus-per-node=1"]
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


def disturb(job: Job, cluster: Cluster, number: str, faults: int, seed: int) -> dict[str, list[float]]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--engine", choices=["fsdp", "deepspeed"], default="fsdp")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cluster is taken down
    steps = flags.faults * STEPS_PER_FAULT + 100
    words = [f"train.steps={steps}", f"parallel.engine={flags.engine}", "train.device=cpu"]
    words += ["model.dropout=0.1", "train.micro_batch=3", "checkpoint.every=5"]
    words += [f"recovery.hang_timeout_s={HANG_TIMEOUT_S}"]
    words += ["recovery.max_restarts=10"]  # Faults may come faster than checkpoints.

    with tempfile.TemporaryDirectory() as folder, slurm_cluster() as cluster:
        runs = Runs(folder)
        for name in ("disturbed", "calm"):
            job = Job(runs.folder / name)
            try:
                number = cluster.sbatch(job, FLAGS, runs.arguments(name, *words))
                if name == "disturbed":
                    seconds = disturb(job, cluster, number, flags.faults, flags.seed)
                assert cluster.wait_until_over(number, job) == ("COMPLETED", 0), job.output()
            finally:
                job.end()
        assert_identical(runs, "disturbed", "calm")
        final = [
            (runs.folder / name / "final/model.safetensors").read_bytes() for name in ("disturbed", "calm")
        ]
        assert final[0] == final[1]

    print(
        f"After {flags.faults} faults in {steps} steps, every loss and the final weights are bit-identical.\n"
    )
    print("| Fault | Times | Median to the next step | Longest |\n|---|---|---|---|")
    everything = [each for times in seconds.values() for each in times]
    for fault, times in [*((fault, seconds[fault]) for fault in FAULTS), ("all", everything)]:
        if times:
            print(f"| {fault} | {len(times)} | {statistics.median(times):.1f} s | {max(times):.1f} s |")


if __name__ == "__main__":
    main()
