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
from launcher.launch.events import Name, read_events
from launcher.launch.script import SCRIPT, default_arguments
from launcher.launch.snapshot import recorded_run
from launcher.recipe.load import LoadedRecipe, load_recipe
from launcher.slurm import ask, release, show_job

_FIELDS = ("%i", "%A", "%T", "%r", "%Z", "%o")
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
    submission: Path | None = None
    """The folder of its frozen recipe, if `pretrain submit` queued it."""
    arguments: Sequence[str] = ()
    """Of a job from plain sbatch that has yet to read its recipe."""

    def load(self) -> LoadedRecipe:
        """The recipe that `arguments` name."""
        pairs = [argument.partition("=")[::2] for argument in self.arguments]
        with chdir(self.folder):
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
        shown_id, number, state, reason, folder, command = fields
        ids = (shown_id, number)  # They differ for the tasks of an array.
        last_event = next((each.event for each in reversed(events) if each.job in ids), None)
        # Slurm lists a job for a while after its last word.
        has_ended = last_event in ("stop", "finish", "give_up") or (state == "COMPLETING" and not last_event)
        if has_ended and state != "PENDING":
            continue
        job = QueuedJob(shown_id, reason if state == "PENDING" else None, Path(folder), last_event)
        if frozen := _FROZEN_SCRIPT.match(command):
            job = replace(job, submission=Path(frozen[0]).parent)
            output: Path | None = Path(frozen[0]).parents[2]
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


def _is_same_folder(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def script_defaults(job: str) -> list[str] | None:
    """`default_arguments` of the copy that Slurm keeps, since the file may have changed."""
    return default_arguments(ask("scontrol", "write", "batch_script", job, "-") or "")


def _arguments(job: str, command: str) -> list[str] | None:
    """The script's defaults and arguments. None for another program, and empty if Slurm hides them."""
    script = Path(command.partition(" -")[0])
    with suppress(OSError):  # This spares the controller a question for each of the user's other jobs.
        if script.is_file() and (script.stat().st_size > 2**22 or b"launcher.cli" not in script.read_bytes()):
            return None
    if (defaults := script_defaults(job)) is None:
        return None
    if release() >= (23, 2) and not (command := _submit_line(job)):
        return []
    given = _ARGUMENT.findall(" ".join(["", *defaults])) + _ARGUMENT.findall(command)
    return [f"{flag}={value}" if value else flag for flag, value in given]


def _submit_line(job: str) -> str:
    """The whole sbatch command. Only the accounting database and the latest releases keep it."""
    if line := re.search(r"^ +SubmitLine=(.*)", show_job(job, details=True) or "", re.MULTILINE):
        return line[1]
    query = ("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={job}", "--format=SubmitLine")
    return (ask(*query) or "").partition("\n")[0].strip()
