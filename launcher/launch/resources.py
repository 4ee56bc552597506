"""The sbatch options that ask for a recipe's nodes, GPUs, CPUs and memory."""

import math
import re
from dataclasses import dataclass

from launcher.recipe.sbatch import DEFAULT_GPUS_PER_NODE, JobRequest, SbatchOptions
from launcher.recipe.schema import Recipe
from launcher.slurm import ask, gpus_in

_CPUS_PER_GPU = 4
_PREPARE_CPUS = 16
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


@dataclass(frozen=True)
class _NodeSize:
    memory_mb: int
    cpus: int
    gpus: int


def flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def training_options(recipe: Recipe) -> list[str]:
    """What goes before `slurm.options`. It has nothing that sbatch would refuse beside them."""
    slurm, job = recipe.slurm, JobRequest.of(recipe)
    given, gpus = job.options, job.gpus_per_node
    # sbatch refuses GPUs per task without a number of tasks.
    lacks_tasks = given.has("gpus-per-task", "tres-per-task") and not given.has("ntasks", "ntasks-per-node")
    options = flags(
        nodes=None if given.has("nodes") else job.nodes,
        gpus_per_node=gpus if gpus and not job.options_ask_for_gpus else None,
        ntasks_per_node=job.tasks_per_node if lacks_tasks else None,
        time=slurm.time,
        partition=slurm.partition,
        account=slurm.account,
        qos=slurm.qos,
        constraint=slurm.constraint,
    )
    nodes = _node_sizes(job.partition, gpus, job.gpu_type)
    # --exclusive grants every GPU of a node, so it is only for a job that asks for all of them.
    is_whole = gpus >= max((node.gpus for node in nodes if node.gpus), default=DEFAULT_GPUS_PER_NODE)
    cpus = _given_cpus(given, job.tasks_per_node, gpus) or slurm.cpus_per_task or _CPUS_PER_GPU * max(gpus, 1)
    if slurm.cpus_per_task is None and is_whole and gpus >= DEFAULT_GPUS_PER_NODE:
        options += ["--exclusive"]
    elif not given.has(*_CPU_OPTIONS):
        options += flags(cpus_per_task=math.ceil(cpus / job.tasks_per_node))
    if not given.has(*_MEMORY_OPTIONS):
        options += ["--mem=0"] if is_whole else _memory_share(nodes, cpus, gpus)
    return options


def prepare_options(recipe: Recipe) -> list[str]:
    """For a job that tokenises, with `slurm.prepare_options` last."""
    slurm, given = recipe.slurm, _prepare_options(recipe)
    partition, cpus = slurm.prepare_partition or slurm.partition, prepare_cpus(recipe)
    options = flags(
        cpus_per_task=cpus, time=slurm.time, partition=partition, account=slurm.account, qos=slurm.qos
    )
    if not given.has(*_MEMORY_OPTIONS):
        options += _memory_share(_node_sizes(given.get("partition") or partition), cpus)
    options = [each for each in options if not given.has(each[2:].partition("=")[0])]
    # An empty value, as in `--qos=`, takes back ours and leaves the site's default.
    return options + [word for word in given.words if not word.endswith("=")]


def prepare_cpus(recipe: Recipe) -> int:
    return _prepare_options(recipe).count("cpus-per-task") or recipe.slurm.cpus_per_task or _PREPARE_CPUS


def prepare_time(recipe: Recipe) -> str | None:
    given = _prepare_options(recipe).get("time")
    return recipe.slurm.time if given is None else given


def _prepare_options(recipe: Recipe) -> SbatchOptions:
    return SbatchOptions(recipe.slurm.prepare_options, "slurm.prepare_options")


def _given_cpus(given: SbatchOptions, tasks_per_node: int, gpus: int) -> int:
    """On each node. 0 if the options do not say."""
    return (given.count("cpus-per-task") or 0) * tasks_per_node or (given.count("cpus-per-gpu") or 0) * gpus


def _memory_share(nodes: list[_NodeSize], cpus: int, gpus: int = 0) -> list[str]:
    """The job's share of a node's GPUs or CPUs, whichever is larger, on the node where that is least.

    A site's default may be far less, or all of a node that others share.
    """
    # Slurm reports 1 MB for a node whose memory it does not count.
    counted = [node for node in nodes if node.memory_mb >= node.cpus]
    shares_mb = [
        max(node.memory_mb * min(cpus, node.cpus) // node.cpus, node.memory_mb * gpus // max(node.gpus, 1))
        for node in counted
    ]
    return [f"--mem={min(shares_mb)}M"] if shares_mb else []


def _node_sizes(partition: str | None, gpus: int = 0, gpu_type: str | None = None) -> list[_NodeSize]:
    """The kinds of node in the partition that have such GPUs. Empty if Slurm does not say."""
    listed = ask("sinfo", "--noheader", "--exact", "--format=%P %m %c %G") or ""
    sizes = []
    for name, default, memory, cpus, gres in re.findall(r"^(\S+?)(\*?) (\d+) ([1-9]\d*) (.*)", listed, re.M):
        count = own.count if (own := gpus_in(gres)) else 0
        is_of_type = gpu_type is None or f"gpu:{gpu_type}:" in gres
        if (name in partition.split(",") if partition else default) and count >= gpus and is_of_type:
            sizes.append(_NodeSize(int(memory), int(cpus), count))
    return sizes
