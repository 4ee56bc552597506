"""Whether a rank may open as many files as a run of this size needs."""

import resource

from launcher.doctor.findings import Finding

_FILES_PER_RANK = 4
"""A socket to each other rank in two gloo groups, and on the first node those of the store and of NCCL."""
_OTHER_FILES = 512


def check_open_files(ranks: int) -> Finding:
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _FILES_PER_RANK * ranks + _OTHER_FILES
    if limit == resource.RLIM_INFINITY or limit >= needed:
        return Finding.ok("open files", f"a process may have the {needed:,} that {ranks} rank(s) need")
    return Finding.fail(
        "open files",
        f"a process may have {limit:,}, and {ranks} rank(s) need about {needed:,}",
        "Raise the hard limit (`ulimit -Hn`): in limits.conf, slurmd's LimitNOFILE, or the container's.",
    )
