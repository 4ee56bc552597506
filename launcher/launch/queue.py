"""Where the job is now that `pretrain submit` last queued for a run."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.launch.events import Name, read_events
from launcher.launch.frozen import SCRIPT, latest_job
from launcher.slurm import ask


class SubmittedJob(NamedTuple):
    id: str
    folder: Path
    """Of its frozen recipe."""
    is_active: bool
    """It trains, or has yet to."""
    last_event: Name | None
    """None until it has launched."""
    waits_for: str | None = None
    """Slurm's reason, while the job is pending."""


def submitted_job(run: Path) -> SubmittedJob | None:
    """None if there is none, or Slurm does not answer."""
    if (latest := latest_job(run)) is None:
        return None
    job, folder = latest
    listed = ask("squeue", "--noheader", "--all", f"--user={folder.stat().st_uid}", "--format=%i|%T|%r|%o")
    if listed is None:
        return None
    last = next((each.event for each in reversed(read_events(run)) if each.job == job), None)
    for line in listed.splitlines():
        fields = line.split("|", 3)
        if fields[0] != job or not _runs_script(fields[-1], folder / SCRIPT):
            continue
        if fields[1] == "PENDING":
            return SubmittedJob(job, folder, True, last, waits_for=fields[2])
        # Slurm lists a job for a while after its last word.
        if last not in ("stop", "finish", "give_up"):
            return SubmittedJob(job, folder, True, last)
    return SubmittedJob(job, folder, False, last)


def _runs_script(command: str, script: Path) -> bool:
    """In a copy of a run's folder, or on another cluster, the recorded id may be another run's job."""
    with suppress(OSError):
        return script.samefile(command.partition(f"/{SCRIPT}")[0] + f"/{SCRIPT}")
    return False
