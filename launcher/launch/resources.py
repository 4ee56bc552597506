"""The sbatch options that ask for a recipe's nodes, GPUs, CPUs and memory."""

import math
import re
from dataclasses import dataclass

from launcher.recipe.sbatch import DEFAULT_GPUS_PER_NODE, JobRequest, SbatchOptions
from launcher.recipe.schema import Recipe
from launcher.slurm import ask, gpus_in

_CPUS_PER_GPU = 4
_PREPARE_CPUS = 16
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


@dataclass(frozen=True)
class _NodeSize:
    memory_mb: int
    cpus: int
    gpus: int
    is_exclusive: bool
    """Whether its partition gives every job whole nodes."""


def flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def training_options(recipe: Recipe) -> list[str]:
    """What goes before `slurm.options`. It has nothing that sbatch would refuse beside them."""
    slurm, job = recipe.slurm, JobRequest.of(recipe)
    given, gpus = job.options, job.gpus_per_node
    # sbatch refuses GPUs per task without a number of tasks, and fills one node first if it has only a total.
    spreads_tasks = given.has("gpus-per-task", "tres-per-task") and not given.has("ntasks-per-node")
    options = flags(
        nodes=None if given.has("nodes") else job.nodes,
        gpus_per_node=gpus if gpus and not job.options_ask_for_gpus else None,
        ntasks_per_node=job.tasks_per_node if spreads_tasks else None,
        time=slurm.time,
        partition=slurm.partition,
        account=slurm.account,
        qos=slurm.qos,
        constraint=slurm.constraint,
    )
    nodes = _node_sizes(job.partition, gpus, job.gpu_type)
    # --exclusive grants every GPU of a node, so it is only for a job that asks for all of them.
    largest = max((node.gpus for node in nodes if node.gpus), default=DEFAULT_GPUS_PER_NODE)
    has_all_gpus = job.gpus // job.nodes >= largest
    # Slurm spreads a total of GPUs unevenly, so their CPUs and memory must follow them.
    is_per_gpu = given.has("gpus") and job.nodes > 1 and slurm.cpus_per_task is None and not _sets_cpus(given)
    cpus = _given_cpus(given, job.tasks_per_node, gpus) or slurm.cpus_per_task or _CPUS_PER_GPU * max(gpus, 1)
    if slurm.cpus_per_task is None and has_all_gpus and gpus >= DEFAULT_GPUS_PER_NODE:
        options += ["--exclusive"]
    elif is_per_gpu:
        options += flags(cpus_per_gpu=_CPUS_PER_GPU)
    elif not _sets_cpus(given):
        options += flags(cpus_per_task=math.ceil(cpus / job.tasks_per_node))
    if given.has(*_MEMORY_OPTIONS):
        return options
    if has_all_gpus or _is_exclusive(job, nodes):
        return [*options, "--mem=0"]
    if is_per_gpu:
        return options + flags(mem_per_gpu=_memory_share(nodes, _CPUS_PER_GPU, 1))
    return options + flags(mem=_memory_share(nodes, cpus, gpus))


def expected_slots(recipe: Recipe) -> list[int]:
    """The ranks on each node that trains. An exclusive job is granted all GPUs, however few it asks for."""
    job = JobRequest.of(recipe)
    nodes = _node_sizes(job.partition, job.gpus_per_node, job.gpu_type) if job.gpus else []
    if _is_exclusive(job, nodes) and len({node.gpus for node in nodes}) == 1:
        return [nodes[0].gpus] * job.working_nodes
    return job.slots


def prepare_options(recipe: Recipe) -> list[str]:
    """For a job that tokenises, with `slurm.prepare_options` last."""
    slurm, given = recipe.slurm, _prepare_options(recipe)
    partition = slurm.prepare_partition or slurm.partition
    nodes = _node_sizes(given.get("partition") if given.has("partition") else partition)
    options = flags(
        cpus_per_task=None if _sets_cpus(given) else prepare_cpus(recipe),
        time=slurm.time,
        partition=partition,
        account=slurm.account,
        qos=slurm.qos,
        mem=None if given.has(*_MEMORY_OPTIONS) else _memory_share(nodes, prepare_cpus(recipe)),
    )
    options = [each for each in options if not given.has(each[2:].partition("=")[0])]
    # An empty value, as in `--qos=`, takes back ours and leaves the site's default.
    return options + [word for word in given.words if not re.fullmatch(r"--[\w-]+=", word)]


def prepare_cpus(recipe: Recipe) -> int:
    given = _prepare_options(recipe)
    if given.get("cpus-per-task") == "":
        return 1
    return given.count("cpus-per-task") or recipe.slurm.cpus_per_task or _PREPARE_CPUS


def prepare_time(recipe: Recipe) -> str | None:
    given = _prepare_options(recipe).get("time")
    return recipe.slurm.time if given is None else given


def _prepare_options(recipe: Recipe) -> SbatchOptions:
    return SbatchOptions(recipe.slurm.prepare_options, "slurm.prepare_options")


def _is_exclusive(job: JobRequest, nodes: list[_NodeSize]) -> bool:
    return job.options.get("exclusive") == "" or (bool(nodes) and all(node.is_exclusive for node in nodes))


def _sets_cpus(given: SbatchOptions) -> bool:
    return given.has("cpus-per-task", "cpus-per-gpu") or "cpu" in (given.get("tres-per-task") or "")


def _given_cpus(given: SbatchOptions, tasks_per_node: int, gpus: int) -> int:
    """On each node. 0 if the options do not say."""
    return (given.count("cpus-per-task") or 0) * tasks_per_node or (given.count("cpus-per-gpu") or 0) * gpus


def _memory_share(nodes: list[_NodeSize], cpus: int, gpus: int = 0) -> str | None:
    """The job's share of a node's GPUs or CPUs, whichever is larger, on the node where that is least.

    A site's default may be far less, or all of a node that others share.
    """
    # Slurm reports 1 MB for a node whose memory it does not count.
    counted = [node for node in nodes if node.memory_mb >= node.cpus]
    shares_mb = [
        max(node.memory_mb * min(cpus, node.cpus) // node.cpus, node.memory_mb * gpus // max(node.gpus, 1))
        for node in counted
    ]
    return f"{min(shares_mb)}M" if shares_mb else None


def _node_sizes(partition: str | None, gpus: int = 0, gpu_type: str | None = None) -> list[_NodeSize]:
    """The kinds of node in the partition that have such GPUs. Empty if Slurm does not say."""
    listed = ask("sinfo", "--noheader", "--exact", "--format=%P %m %c %G %h") or ""
    rows = re.findall(r"^(\S+?)(\*?) (\d+) ([1-9]\d*) (\S+)(.*)", listed, re.MULTILINE)
    sizes = []
    for name, default, memory, cpus, gres, sharing in rows:
        count = own.count if (own := gpus_in(gres)) else 0
        is_of_type = gpu_type is None or f"gpu:{gpu_type}:" in gres
        if (name in partition.split(",") if partition else default) and count >= gpus and is_of_type:
            sizes.append(_NodeSize(int(memory), int(cpus), count, "EXCLUSIVE" in sharing))
    return sizes
