"""Ask Slurm what a job has been granted, and which queued jobs train a run."""

import os
import re
from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from launcher.core.errors import PretrainError
from launcher.core.slurm import ask, fields_of, gpus_in, node_names, release, show_job
from launcher.launch.events import Event, Name, read_events
from launcher.launch.script import SCRIPT, default_arguments
from launcher.launch.snapshot import recorded_run
from launcher.launch.submission import recorded_job
from launcher.recipe.load import RESOLVED_FILE, LoadedRecipe, load_recipe
from launcher.recipe.sbatch import even_slots

_FIELDS = ("%i", "%A", "%T", "%r", "%S", "%Z", "%o")
_SEPARATOR = "\x1f"
_FROZEN_SCRIPT = re.compile(rf".*?/submissions/\d+/{re.escape(SCRIPT)}")
# Slurm shows a command line with its words joined by spaces, so a value lasts until the next flag.
_ARGUMENT = re.compile(r" (--(?:recipe|set|stop-after|allow-change|force))(?:[= ](?!--)(.*?))?(?= --[a-z]|$)")


@dataclass(frozen=True)
class JobDetails:
    gpus_by_node: dict[str, int]
    """The granted GPUs. Empty while the job is pending."""
    nodes: int
    gpus: int
    gpu_type: str | None
    other_gres: list[str]
    """Other generic resources on each node, such as `nic:1`."""
    cpus: int
    cpus_per_task: int
    time: str | None
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    command: str
    """The script's path. Before Slurm 23.02, its arguments follow."""

    @property
    def slots(self) -> list[int]:
        """The ranks that each node would run."""
        return [gpus or 1 for gpus in self.gpus_by_node.values()] or even_slots(self.gpus, self.nodes)


def job_details(job: str, *, retry: bool = False) -> JobDetails | None:
    """Ask Slurm about a job's resources. Return None if it does not answer."""
    if (shown := show_job(job, retry=retry, details=True)) is None:
        return None
    fields = fields_of(shown)
    granted = {
        name: gpus_in(gres)
        for names, gres in re.findall(r"^ +Nodes=(\S+) .*\bGRES=(\S*)", shown, re.MULTILINE)
        for name in node_names(names)
    }
    gpus_by_node = {name: gpus.count if gpus else 0 for name, gpus in granted.items()}
    nodes = len(granted) or _number(fields, "NumNodes")
    per_node = [re.sub(r"^gres[:/]", "", each) for each in fields.get("TresPerNode", "").split(",") if each]
    # --gres comes after the script's --gpus-per-node, and replaces it.
    asked = [
        (gpus_in(fields.get("TresPerJob", "")), 1),
        (next(filter(None, map(gpus_in, reversed(per_node))), None), nodes),
        (gpus_in(fields.get("TresPerTask", "")), _number(fields, "NumTasks")),
    ]
    wanted = next((gpus.times(times) for gpus, times in asked if gpus and gpus.count), None)
    kind = next(filter(None, granted.values()), wanted)
    command = re.search(r"^ +Command=(.*)", shown, re.MULTILINE)
    return JobDetails(
        gpus_by_node=gpus_by_node,
        nodes=nodes,
        gpus=sum(gpus_by_node.values()) if granted or not wanted else wanted.count,
        gpu_type=kind.type if kind else None,
        other_gres=[each for each in per_node if gpus_in(each) is None],
        cpus=_number(fields, "NumCPUs"),
        cpus_per_task=_number(fields, "CPUs/Task"),
        time=limit if (limit := fields.get("TimeLimit", ""))[:1].isdecimal() else None,
        partition=fields.get("Partition"),
        account=fields.get("Account"),
        qos=fields.get("QOS"),
        constraint=fields.get("Features"),
        command=command[1] if command else "",
    )


def _number(fields: dict[str, str], name: str) -> int:
    """Parse a count, or the lower end of a range. The default is 1."""
    match = re.match(r"[1-9]\d*", fields.get(name, ""))
    return int(match[0]) if match else 1


@dataclass(frozen=True)
class QueuedJob:
    id: str
    waits_for: str | None
    """Slurm's reason, while the job is pending."""
    folder: Path
    """The folder that it was submitted from."""
    last_event: Name | None = None
    """Its last entry in events.jsonl, or None before its launch."""
    arguments: Sequence[str] = ()
    """The script's arguments. Empty once a plain sbatch job has read its recipe, which may have changed."""
    is_submitted: bool = False
    """Whether `pretrain submit` queued it."""
    preparing: str | None = None
    """The id of its prepare job."""

    def load(self) -> LoadedRecipe:
        """Load the recipe that `arguments` name."""
        pairs = [argument.partition("=")[::2] for argument in self.arguments]
        with chdir(self.folder if self.folder.is_dir() else "."):
            return load_recipe(dict(pairs)["--recipe"], [value for flag, value in pairs if flag == "--set"])


class RunJobs(NamedTuple):
    active: list[QueuedJob]
    """The run's running jobs, followed by its pending ones."""
    unidentified: list[str]
    """The ids of jobs that may be for the run, but whose arguments Slurm does not show."""


def jobs_of(run: Path) -> RunJobs | None:
    """Find the run's jobs among those of the folder's owner. Return None if Slurm does not answer."""
    owner = run.stat().st_uid if run.exists() else os.getuid()
    listed = ask(
        "squeue", "--noheader", "--all", "--array", f"--user={owner}", f"--format={_SEPARATOR.join(_FIELDS)}"
    )
    if listed is None:
        return None
    found, events = RunJobs([], []), read_events(run)
    arguments_of = cache(_arguments)  # The tasks of an array share them.
    for line in listed.split("\n"):
        if len(fields := line.split(_SEPARATOR)) != len(_FIELDS):
            continue
        shown_id, number, state, reason, started, folder, command = fields
        ids = (shown_id, number)  # They differ for the tasks of an array.
        last = next((each for each in reversed(events) if each.job in ids), None)
        last_event = last.event if last else None
        if state != "PENDING" and _has_ended(state, started, last):
            continue
        job = QueuedJob(shown_id, reason if state == "PENDING" else None, Path(folder), last_event)
        frozen = Path(match[0]).parent if (match := _FROZEN_SCRIPT.match(command)) else None
        # Someone may have queued a submission's script again, with other arguments.
        if frozen and (queued := recorded_job(frozen)) and queued.job == shown_id.partition("_")[0]:
            recipe = f"--recipe={frozen / RESOLVED_FILE}"
            job = replace(job, arguments=[recipe], is_submitted=True, preparing=queued.preparing)
            output: Path | None = frozen.parents[1]
        elif (output := recorded_run(ids, job.folder, command)) is None:
            arguments = arguments_of(shown_id.partition("_")[0], command)
            if arguments == [] or (arguments is None and last_event):
                found.unidentified.append(shown_id)
            elif arguments:
                job = replace(job, arguments=arguments)
                with suppress(PretrainError, OSError):  # The job will fail in the same way.
                    output = job.folder / job.load().recipe.output
        if output and _is_same_folder(output, run):
            found.active.append(job)
    found.active.sort(key=lambda job: job.waits_for is not None)
    return found


def _has_ended(state: str, started: str, last: Event | None) -> bool:
    """Whether a job that Slurm still lists is over. `scontrol requeue` may start an ended job again."""
    if last is None:
        return state == "COMPLETING"
    is_of_this_start = not started.isdecimal() or last.time >= int(started)
    return last.event in ("stop", "finish", "give_up") and is_of_this_start


def _is_same_folder(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def batch_script(job: str) -> str:
    """Return Slurm's copy of the job's script, since the file may have changed."""
    return ask("scontrol", "write", "batch_script", job, "-") or ""


def _arguments(job: str, command: str) -> list[str] | None:
    """Return the script's defaults and arguments: None for another program, empty if Slurm hides them."""
    script = Path(command.partition(" -")[0])
    with suppress(OSError):  # This spares the controller a question for each of the user's other jobs.
        if script.is_file() and (script.stat().st_size > 2**22 or b"launcher.cli" not in script.read_bytes()):
            return None
    if (defaults := default_arguments(batch_script(job))) is None:
        return None
    if release() >= (23, 2) and not (command := _submit_line(job)):
        return []
    first = _ARGUMENT.search(command)
    if first and _ARGUMENT.sub("", command[first.start() :]):
        return []  # A value has ` --` in it, so where it ends is unknown.
    words = defaults + [f"{flag}={value}" if value else flag for flag, value in _ARGUMENT.findall(command)]
    recipes = [word for word in words if word.startswith("--recipe")]
    return recipes[-1:] + [word for word in words if word not in recipes]


def _submit_line(job: str) -> str:
    """Return the whole sbatch command. Only the accounting database and the latest releases keep it."""
    if line := re.search(r"^ +SubmitLine=(.*)", show_job(job, details=True) or "", re.MULTILINE):
        return line[1]
    query = ("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={job}", "--format=SubmitLine")
    return (ask(*query) or "").partition("\n")[0].strip()
