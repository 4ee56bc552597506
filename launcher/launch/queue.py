"""The jobs in Slurm's queue that train a run, whether `pretrain submit` or plain `sbatch` queued them."""

import os
import re
from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from launcher.errors import PretrainError
from launcher.launch.events import Event, Name, read_events
from launcher.launch.frozen import recorded_job
from launcher.launch.script import SCRIPT, default_arguments
from launcher.launch.snapshot import recorded_run
from launcher.recipe.load import RESOLVED_FILE, LoadedRecipe, load_recipe
from launcher.slurm import ask, release, show_job

_FIELDS = ("%i", "%A", "%T", "%r", "%S", "%Z", "%o")
_SEPARATOR = "\x1f"
_FROZEN_SCRIPT = re.compile(rf".*?/submissions/\d+/{re.escape(SCRIPT)}")
# Slurm shows a command line with its words joined by spaces, so a value lasts until the next flag.
_ARGUMENT = re.compile(r" (--(?:recipe|set|stop-after|allow-change|force))(?:[= ](?!--)(.*?))?(?= --[a-z]|$)")


@dataclass(frozen=True)
class QueuedJob:
    id: str
    waits_for: str | None
    """Slurm's reason, while the job is pending."""
    folder: Path
    """Where it was queued."""
    last_event: Name | None = None
    """None until it has launched."""
    arguments: Sequence[str] = ()
    """Empty for a job from plain sbatch that has read its recipe, since the file may have changed."""
    is_submitted: bool = False
    """Whether `pretrain submit` queued it."""
    preparing: str | None = None
    """The id of its prepare job."""

    def load(self) -> LoadedRecipe:
        """The recipe that `arguments` name."""
        pairs = [argument.partition("=")[::2] for argument in self.arguments]
        with chdir(self.folder if self.folder.is_dir() else "."):
            return load_recipe(dict(pairs)["--recipe"], [value for flag, value in pairs if flag == "--set"])


class RunJobs(NamedTuple):
    active: list[QueuedJob]
    """Those that train the run, or have yet to. The ones that have started come first."""
    unidentified: list[str]
    """The ids of jobs that may be for the run, but whose arguments Slurm does not show."""


def jobs_of(run: Path) -> RunJobs | None:
    """Among the jobs of the folder's owner. None if Slurm does not answer."""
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
    """Slurm lists a job for a while after its last event. `scontrol requeue` may also start it again."""
    if last is None:
        return state == "COMPLETING"
    is_of_this_start = not started.isdecimal() or last.time >= int(started)
    return last.event in ("stop", "finish", "give_up") and is_of_this_start


def _is_same_folder(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def batch_script(job: str) -> str:
    """The copy that Slurm keeps, since the file may have changed."""
    return ask("scontrol", "write", "batch_script", job, "-") or ""


def _arguments(job: str, command: str) -> list[str] | None:
    """The script's defaults and arguments. None for another program, and empty if Slurm hides them."""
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
    """The whole sbatch command. Only the accounting database and the latest releases keep it."""
    if line := re.search(r"^ +SubmitLine=(.*)", show_job(job, details=True) or "", re.MULTILINE):
        return line[1]
    query = ("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={job}", "--format=SubmitLine")
    return (ask(*query) or "").partition("\n")[0].strip()
