"""The nodes of a Slurm job."""

import logging
import os
import re
import shlex

from launcher.errors import InputError
from launcher.launch.deputy import DEPUTY_VARIABLE
from launcher.launch.frozen_code import on_copy, running_copy
from launcher.launch.job_details import JobDetails
from launcher.launch.nodes import Host, keeper_command
from launcher.slurm import node_addresses, release

log = logging.getLogger(__name__)

# srun reads these as options. They describe one of the job's tasks, or all of its nodes, or come from a job
# in which this one was queued. Each of our steps is one task with all that the job has on one node.
_NOT_FOR_A_STEP = re.compile(
    r"SLURM_(GPUS|GPUS_PER_\w+|GPU_BIND|TRES_BIND|TRES_PER_TASK|GRES|STEP_GRES|NTASKS\w*|NPROCS|DISTRIBUTION)"
    r"|SLURM_(CPUS_PER_TASK|CPUS_PER_GPU|CPU_BIND\w*|MEM_PER_\w+|EXACT|EXCLUSIVE)|SRUN_CPUS_PER_TASK"
    # These would change the standard streams, on which the keeper talks.
    r"|SLURM_(LABELIO|STD(IN|OUT|ERR)MODE)|SRUN_(INPUT|OUTPUT|ERROR)"
)


def in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def check_in_allocation() -> None:
    if not in_allocation():
        raise InputError("This is not a Slurm job. Submit the script with sbatch, or use `pretrain run`.")


def allocated_hosts(task: str, job: JobDetails | None, batch_job: str | None = None) -> list[Host]:
    """One step for each node, so that losing a node leaves the others' keepers alive.

    `batch_job` is the job to requeue if its first node fails.
    """
    own_gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    granted, other_gres = (job.gpus_by_node, job.other_gres) if job else ({}, [])
    if not granted:
        log.warning("scontrol does not show this job's GPUs, so each node is taken to have %d.", own_gpus)
    for name in filter(_NOT_FOR_A_STEP.fullmatch, list(os.environ)):
        del os.environ[name]
    srun = ["srun", "--nodes=1", "--ntasks=1", "--whole", "--overlap", "--cpu-bind=none"]
    srun += ["--export=ALL", "--quiet"]
    site_options = shlex.split(os.environ.get("PRETRAIN_SRUN_OPTIONS", ""))
    keeper = keeper_command(task)
    if copy := running_copy():  # On each node again, because a container may set its own PYTHONPATH.
        keeper = on_copy(copy, keeper)
    hosts = []
    for index, (name, address) in enumerate(node_addresses(os.environ["SLURM_JOB_NODELIST"]).items()):
        gpus = granted.get(name, own_gpus)
        hosts.append(
            Host(
                name,
                slots=gpus or 1,
                command=[*srun, *_step_gres(gpus, other_gres), *site_options, f"--nodelist={name}", *keeper],
                address=address,
                env={DEPUTY_VARIABLE: batch_job} if batch_job and index in (1, 2) else {},
                advice=f"Check `scontrol show node {name}`, and that the node sees this Python environment.",
            )
        )
    return hosts


def _step_gres(gpus: int, other_gres: list[str]) -> list[str]:
    """A step that asks for nothing inherits the job's request, which may be for one task or for all nodes.

    Where the nodes' counts differ, Slurm 22.05 refuses `--gres` for the larger, and 24.11 never starts a
    step with `--gpus` on the smaller.
    """
    if not gpus:
        return []
    if release() >= (23, 2):
        return [f"--gres={','.join([f'gpu:{gpus}', *other_gres])}"]
    return [f"--gpus={gpus}", *([f"--gres={','.join(other_gres)}"] if other_gres else [])]
