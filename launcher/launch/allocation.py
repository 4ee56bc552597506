"""The nodes of a Slurm job."""

import os
import shlex

from launcher.errors import InputError
from launcher.launch.deputy import DEPUTY_VARIABLE
from launcher.launch.frozen_code import on_copy, running_copy
from launcher.launch.nodes import Host, keeper_command
from launcher.slurm import node_addresses

# srun reads these as options, and they describe the whole job where each of our steps takes one node.
_JOB_WIDE = (
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_LABELIO",
)


def in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def allocated_hosts(task: str, batch_job: str | None = None) -> list[Host]:
    """One step for each node, so that losing a node leaves the others' keepers alive.

    `batch_job` is the job to requeue if its first node fails.
    """
    if not in_allocation():
        raise InputError("This is not a Slurm job. Submit the script with sbatch, or use `pretrain run`.")
    for name in _JOB_WIDE:
        os.environ.pop(name, None)
    srun = ["srun", "--nodes=1", "--ntasks=1", "--whole", "--overlap", "--export=ALL", "--quiet"]
    srun += shlex.split(os.environ.get("PRETRAIN_SRUN_OPTIONS", ""))
    keeper = keeper_command(task)
    if copy := running_copy():  # On each node again, because a container may set its own PYTHONPATH.
        keeper = on_copy(copy, keeper)
    return [
        Host(
            name,
            slots=None,
            command=[*srun, f"--nodelist={name}", *keeper],
            address=address,
            env={DEPUTY_VARIABLE: batch_job} if batch_job and index in (1, 2) else {},
            advice=f"Check it with `scontrol show node {name}`, and that it sees this Python environment.",
        )
        for index, (name, address) in enumerate(node_addresses(os.environ["SLURM_JOB_NODELIST"]).items())
    ]
