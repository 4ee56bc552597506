"""Requeueing a Slurm job that has lost its first node, and with it its supervisor.

The script asks for `--no-kill`, so that a spare can replace a failed node. Slurm then no longer requeues
the job by itself, not even when the failed node is the one that ran the script. So two keepers see to it.
"""

import os
import re
import shutil
import sys
import time

from launcher.ranks import this_host
from launcher.slurm import JobState, ask, job_state, requeue

DEPUTY_VARIABLE = "PRETRAIN_DEPUTY_OF_JOB"
VERDICT_S = 900.0
"""Slurm takes its SlurmdTimeout, 300 s by default, to declare a silent node dead."""
_ASK_EVERY_S = 5.0


def warn_if_powerless() -> None:
    if (job := os.environ.get(DEPUTY_VARIABLE)) and not shutil.which("scontrol"):
        print(
            f"{this_host()} has no scontrol, so it cannot requeue job {job} if the job's first node fails, "
            "and the job would idle until its time limit. Mount Slurm's commands, configuration and munge "
            "socket into the container.",
            file=sys.stderr,
        )


def requeue_if_headless(patience_s: float = 0.0, *, insist: bool = False) -> None:
    """Does nothing unless this keeper is a deputy, and Slurm takes the first node away within that time."""
    deadline = time.monotonic() + patience_s
    while (job := os.environ.get(DEPUTY_VARIABLE)) and shutil.which("scontrol"):
        state = job_state(job, insist=insist)
        if state and state.state in ("CANCELLED", "PENDING"):
            return
        if state and _is_headless(state) and requeue(job, headless=True):
            del os.environ[DEPUTY_VARIABLE]
            return
        if time.monotonic() >= deadline:
            return
        time.sleep(_ASK_EVERY_S)


def _is_headless(job: JobState) -> bool:
    if not job.batch_host or job.batch_host in job.nodes:
        return False
    # A job that is ending for any reason, such as a cancel, gives up its nodes one by one.
    node = ask("scontrol", "--oneliner", "show", "node", job.batch_host) or ""
    return job.state == "RUNNING" or bool(re.search(r"\bState=\S*DOWN", node))
