"""Questions to Slurm that ranks and their supervisor both have. Its commands may be missing or slow."""

import itertools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

_TIMEOUT_S = 30
_RETRY_PAUSES_S = (1.0, 3.0, 10.0, 30.0)
"""A busy controller drops calls."""
_STILL_RUNNING = ("SIGNALING", "STOPPED", "SUSPENDED", "RESIZING")
"""Shown in place of RUNNING for a job that goes on. The first lasts as long as a node is slow to answer."""


def ask(*command: str) -> str | None:
    """What a Slurm command prints, with times in seconds since 1970. None if it fails."""
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
            timeout=_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _tries() -> Iterator[None]:
    """Once now, and again after each pause."""
    yield
    for pause_s in _RETRY_PAUSES_S if shutil.which("scontrol") else ():
        time.sleep(pause_s)
        yield


def granted_gpus() -> int:
    """On this node."""
    return int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def node_names(nodes: str) -> list[str]:
    """Expand a list such as `gpu[08-10,15],login`. Not through scontrol, which containers often lack."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers


def node_addresses(nodes: str) -> dict[str, str]:
    """Each node's NodeAddr, since its name need not resolve. Without scontrol, the name has to do."""
    listed = ask("scontrol", "--oneliner", "show", "node", nodes) or ""
    known = dict(re.findall(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", listed, re.MULTILINE))
    return {name: known.get(name, name) for name in node_names(nodes)}


@dataclass(frozen=True)
class JobState:
    state: str
    timed_out: bool
    preempted: bool
    batch_host: str
    """The node of the job's script."""
    nodes: list[str]
    """Those that it still has. While it is completing, those that have not finished."""
    start_time: float | None
    end_time: float | None
    cancelled: bool
    restarts: int

    @property
    def is_ending_for_good(self) -> bool:
        """Cancelled, or no longer running for any cause but pre-emption and the time limit."""
        return self.cancelled or not (self.state == "RUNNING" or self.preempted or self.timed_out)


def _job_fields(job: str, *, insist: bool) -> dict[str, str] | None:
    for _ in _tries() if insist else [None]:
        if (shown := ask("scontrol", "--oneliner", "show", "job", job)) is not None:
            # The first of each name, since a command or a comment further on may hold anything.
            return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S+)", shown.replace("(null)", ""))))
    return None


def job_state(job: str, *, insist: bool = False) -> JobState | None:
    """With `insist`, a question that fails is repeated for most of a minute."""
    if (fields := _job_fields(job, insist=insist)) is None:
        return None
    state, timed_out = fields.get("JobState", ""), fields.get("Reason") == "TimeLimit"
    preempted_at, end = _time(fields.get("PreemptTime")), _time(fields.get("EndTime"))
    # While its script lives, a cancelled job only shows as completing.
    ended_in_grace = state == "COMPLETING" and preempted_at and end and end > preempted_at + 1
    return JobState(
        state="RUNNING" if state in _STILL_RUNNING else state,
        timed_out=timed_out,
        preempted=preempted_at is not None,
        cancelled=state == "CANCELLED" or bool(ended_in_grace and not timed_out),
        restarts=int(fields.get("Restarts", 0)),
        batch_host=fields.get("BatchHost", ""),
        nodes=node_names(fields.get("NodeList", "")),
        start_time=_time(fields.get("StartTime")),
        end_time=end,
    )


def requeue(job: str, *, headless: bool = False) -> bool:
    """Whether this job is back in the queue. A `headless` one may be ending because its first node failed."""
    for failures, _ in enumerate(_tries()):
        # The last call may have worked with its answer lost. And Slurm would revive a job cancelled since.
        if failures and (state := job_state(job)):
            if state.state == "PENDING" or state.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
                return True
            if state.cancelled if headless else state.is_ending_for_good:
                return False
        if ask("scontrol", "requeue", job) is not None:
            return True
    return False


def exclude_node(job: str, node: str) -> bool:
    """Keep a job off a node, unless it could then never start. Slurm allows it once the job is requeued."""
    fields = _job_fields(job, insist=True) or {}
    if "Partition" not in fields or node in node_names(fields.get("ReqNodeList", "")):
        return False
    excluded = {*node_names(fields.get("ExcNodeList", "")), node}
    listing = ("sinfo", "--noheader", "--Node", f"--partition={fields['Partition']}", "--format=%N %G %f")
    # The requeue's TERM reaches every process of the job, and so may end any of these commands.
    listed = next(filter(None, (ask(*listing) for _ in _tries())), "")
    kinds = dict(re.findall(r"^(\S+) (.*)$", listed, re.MULTILINE))
    # Nodes with the same GPUs and features as this one meet whatever the job asks for.
    others = {name for name, kind in kinds.items() if kind == kinds.get(node)} - excluded
    if len(others) < int(fields.get("NumNodes", "1").partition("-")[0]):
        return False
    update = ("scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(sorted(excluded))}")
    return any(ask(*update) is not None for _ in _tries())


def memory_mb_per_core(partition: str | None) -> int | None:
    """The least among the partition's nodes. None if Slurm does not say, or does not count memory."""
    listed = ask("sinfo", "--noheader", "--exact", "--format=%P %m %c") or ""
    shares = [
        int(memory) // int(cores)
        for name, default, memory, cores in re.findall(r"^(\S+?)(\*?) (\d+) ([1-9]\d*)", listed, re.MULTILINE)
        if (name in partition.split(",") if partition else default)
    ]
    return min(shares, default=0) or None


@dataclass(frozen=True)
class Deadline:
    save_at: float
    end_at: float


def job_deadline(margin_s: float) -> Deadline | None:
    """When this job must begin its last save. It counts from the job's end, however late we started."""
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        return None
    if job := job_state(env["SLURM_JOB_ID"]):
        start, end = job.start_time, job.end_time
    else:
        start, end = _time(env.get("SLURM_JOB_START_TIME")), _time(env.get("SLURM_JOB_END_TIME"))
    if start is None or end is None:
        return None
    # A margin meant for a job of days would leave a job of minutes no time to train.
    return Deadline(save_at=end - min(margin_s, (end - start) / 3), end_at=end)


def _time(text: str | None) -> float | None:
    return float(text) if text and text.isdecimal() else None
