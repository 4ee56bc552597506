"""Whether a node gives its ranks the open files and the CPUs that they need."""

import os
import resource

from launcher.doctor.findings import Finding
from launcher.train.affinity import CPUS_PER_RANK

_FILES_PER_RANK = 4
"""A socket to each other rank in two gloo groups, and on the first node those of the store and of NCCL."""
_OTHER_FILES = 512


def check_cpus(gpus: int) -> Finding:
    cpus = len(os.sched_getaffinity(0))
    detail = f"{cpus} for {gpus} GPU(s)"
    if cpus >= CPUS_PER_RANK * gpus:
        return Finding.ok("CPUs", detail)
    remedy = f"The GPUs may wait for them. Ask for {CPUS_PER_RANK * gpus} or more, as with --cpus-per-task."
    return Finding.warn("CPUs", detail, remedy)


def check_open_files(ranks: int) -> Finding:
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _FILES_PER_RANK * ranks + _OTHER_FILES
    if limit == resource.RLIM_INFINITY or limit >= needed:
        return Finding.ok("open files", f"a process may have the {needed:,} that {ranks} rank(s) need")
    return Finding.fail(
        "open files",
        f"a process may have {limit:,}, and {ranks} rank(s) need about {needed:,}",
        "Raise the hard limit (`ulimit -Hn`): in limits.conf, slurmd's LimitNOFILE, or the container's.",
    )
