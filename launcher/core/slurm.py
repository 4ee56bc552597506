"""Query and requeue Slurm jobs, for ranks and the supervisor. Slurm's commands may be missing or slow."""

import itertools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

BACKUP_REQUEUER_VARIABLE = "PRETRAIN_BACKUP_REQUEUER_JOB"
_ASK_EVERY_S = 5.0
_TIMEOUT_S = 30
_RETRY_PAUSES_S = (1.0, 3.0, 10.0, 30.0)
"""A busy controller drops calls."""
_STILL_RUNNING = ("SIGNALING", "STOPPED", "SUSPENDED", "RESIZING")
"""Other states of a job that is still running. SIGNALING lasts as long as a node is slow to answer."""
_USERS_DEFAULTS = re.compile(r"(SQUEUE|SINFO|SCANCEL|SCONTROL|SACCT)_")
"""Variables such as SQUEUE_PARTITION and SQUEUE_STATES, which would hide jobs or list ended ones."""
_GPU_ENTRY = re.compile(r"(?:gres[:/])?gpu(?::(?P<type>(?!\d+$)[^:=]+))?(?:[:=](?P<count>\d+))?")


def ask(*command: str) -> str | None:
    """Run a command and return its output, or None if it fails. Slurm's times are in Unix seconds."""
    env = {name: value for name, value in os.environ.items() if not _USERS_DEFAULTS.match(name)}
    env["SLURM_TIME_FORMAT"] = "%s"
    try:
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",  # as in paths, which the answers are compared with
            check=True,
            timeout=_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _tries() -> Iterator[None]:
    """Yield once now, and again after each retry pause."""
    yield
    for pause_s in _RETRY_PAUSES_S if shutil.which("scontrol") else ():
        time.sleep(pause_s)
        yield


def job_id() -> str | None:
    """Return this job's id, in the form that scontrol and scancel need."""
    env = os.environ
    job = env.get("SLURM_JOB_ID")
    # One task of an array has the array's id, which alone would mean all tasks. The others have their own,
    # and a job that a task has queued inherits that task's variables.
    if job and job == env.get("SLURM_ARRAY_JOB_ID") and "SLURM_ARRAY_TASK_ID" in env:
        return f"{job}_{env['SLURM_ARRAY_TASK_ID']}"
    return job


@cache
def release() -> tuple[int, ...]:
    """Return Slurm's version, such as (22, 5), or () if it is unknown."""
    match = re.search(r"(\d+)\.(\d+)", ask("scontrol", "--version") or "")
    return tuple(map(int, match.groups())) if match else ()


@dataclass(frozen=True)
class Gpus:
    count: int
    type: str | None

    def times(self, factor: int) -> "Gpus":
        return Gpus(self.count * factor, self.type)


def gpus_in(gres: str) -> Gpus | None:
    """Parse the GPUs in a list such as `gpu:h100:8(S:0-1),nic:1` or `gres/gpu=2`, if it has any."""
    plain = re.sub(r"\(.*?\)", "", re.sub(r"\(CNT:(\d+)\)", r":\1", gres))
    entries = (_GPU_ENTRY.fullmatch(entry) for entry in plain.split(","))
    if not (found := list(filter(None, entries))):
        return None
    return Gpus(sum(int(each["count"] or 1) for each in found), found[0]["type"])


def time_limit_s(limit: str | None) -> int:
    """Parse Slurm's `M`, `M:S`, `H:M:S` or `D-H[:M[:S]]` into seconds. 0 means no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit or "")):
        return 0
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def node_names(nodes: str) -> list[str]:
    """Expand a list such as `gpu[08-10,15],login`. This avoids scontrol, which containers often lack."""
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
    """Return each node's NodeAddr, since its name need not resolve. Without scontrol, use the name."""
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
    """The nodes that it still has. While it is completing, those that have not finished."""
    start_time: float | None
    end_time: float | None
    cancelled: bool
    restarts: int

    @property
    def is_ending_for_good(self) -> bool:
        """Whether it is cancelled, or ending for any cause but pre-emption and the time limit."""
        return self.cancelled or not (self.state == "RUNNING" or self.preempted or self.timed_out)


def show_job(job: str, *, retry: bool = False, details: bool = False) -> str | None:
    """Return the output of `scontrol show job`. With `retry`, try for most of a minute."""
    style = "--details" if details else "--oneliner"
    for _ in _tries() if retry else [None]:
        if (shown := ask("scontrol", style, "show", "job", job)) is not None:
            return shown
    return None


def fields_of(shown: str) -> dict[str, str]:
    """Parse `Name=value` pairs. The first of a name wins, since a later command may hold anything."""
    return dict(reversed(re.findall(r"(?<!\S)([\w/]+)=(\S+)", shown.replace("(null)", ""))))


def job_state(job: str, *, retry: bool = False) -> JobState | None:
    if (shown := show_job(job, retry=retry)) is None:
        return None
    fields = fields_of(shown)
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


def requeue(job: str, *, batch_host_lost: bool = False) -> bool:
    """Requeue the job, and return whether that worked. A job that lost its batch host may be ending."""
    for failures, _ in enumerate(_tries()):
        # The last call may have worked with its answer lost. And Slurm would revive a job cancelled since.
        if failures and (state := job_state(job)):
            if state.state == "PENDING" or state.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
                return True
            if state.cancelled if batch_host_lost else state.is_ending_for_good:
                return False
        if ask("scontrol", "requeue", job) is not None:
            return True
    return False


def requeue_if_batch_host_lost(timeout_s: float = 0.0, *, retry: bool = False) -> None:
    """Requeue the job if this daemon is a backup requeuer and the batch host goes down within the time.

    The Slurm script asks for `--no-kill`, so that a spare can replace a failed node. Slurm then does not
    requeue the job even if the failed node is the batch host, which runs the supervisor. So the daemons of
    the second and third nodes do.
    """
    deadline = time.monotonic() + timeout_s
    while (job := os.environ.get(BACKUP_REQUEUER_VARIABLE)) and shutil.which("scontrol"):
        state = job_state(job, retry=retry)
        if state and state.state in ("CANCELLED", "PENDING"):
            return
        if state and _has_lost_batch_host(state) and requeue(job, batch_host_lost=True):
            del os.environ[BACKUP_REQUEUER_VARIABLE]
            return
        if time.monotonic() >= deadline:
            return
        time.sleep(_ASK_EVERY_S)


def _has_lost_batch_host(job: JobState) -> bool:
    if not job.batch_host or job.batch_host in job.nodes:
        return False
    # A job that is ending for any reason, such as a cancel, gives up its nodes one by one.
    node = ask("scontrol", "--oneliner", "show", "node", job.batch_host) or ""
    return job.state == "RUNNING" or bool(re.search(r"\bState=\S*DOWN", node))


def exclude_node(job: str, node: str) -> bool:
    """Keep a job off a node, unless it could then never start. Slurm allows it once the job is requeued."""
    fields = fields_of(show_job(job, retry=True) or "")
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


class Deadline(NamedTuple):
    save_at: float
    end_at: float


def job_deadline(margin_s: float) -> Deadline | None:
    """Return when this job must begin its last save, counted back from Slurm's end time."""
    env = os.environ
    if (own := job_id()) is None:
        return None
    if job := job_state(own):
        start, end = job.start_time, job.end_time
    else:
        start, end = _time(env.get("SLURM_JOB_START_TIME")), _time(env.get("SLURM_JOB_END_TIME"))
    if start is None or end is None:
        return None
    # A margin meant for a job of days would leave a job of minutes no time to train.
    return Deadline(save_at=end - min(margin_s, (end - start) / 3), end_at=end)


def _time(text: str | None) -> float | None:
    return float(text) if text and text.isdecimal() else None
