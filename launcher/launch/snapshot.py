"""The recipe's files and modules as a command first read them. Restarts and requeues read none again."""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from launcher.errors import InputError
from launcher.model.own_modules import Modules
from launcher.recipe.load import RecipeFile

log = logging.getLogger(__name__)

JOBS_FOLDER = ".pretrain-jobs"


class Snapshot(BaseModel):
    files: tuple[RecipeFile, ...]
    modules: Modules = {}


class _StoredJob(Snapshot):
    run: str | None = None
    """The run's folder, as an absolute path."""
    command: str | None = None
    """As Slurm shows it. It tells the job from an earlier one that had the same id."""


def recorded_run(ids: Sequence[str], folder: Path, command: str) -> Path | None:
    """The run of a job that plain `sbatch` queued in `folder`, once the job has read its recipe."""
    for parent, job in itertools.product((folder, Path.home()), set(ids)):
        with suppress(OSError, ValidationError):
            for path in (parent / JOBS_FOLDER).glob(f"{job}-*.json"):
                stored = _StoredJob.model_validate_json(path.read_bytes())
                if stored.run and stored.command == command:
                    return Path(stored.run)
    return None


class JobRecord:
    """Keeps a snapshot for the requeues of a job that was queued with plain `sbatch`.

    A requeued job knows only its id and arguments, since the recipe that names the run's folder may have
    changed. So the record is in the working folder, which all nodes share, or else in the home folder.
    """

    def __init__(self, job: str, arguments: Sequence[str]) -> None:
        about = json.dumps([os.environ.get("SLURM_CLUSTER_NAME"), str(Path.cwd()), *arguments])
        name = f"{job}-{hashlib.sha256(about.encode()).hexdigest()[:12]}.json"
        self._paths = [folder / JOBS_FOLDER / name for folder in (Path.cwd(), Path.home())]

    def read(self) -> Snapshot | None:
        """None at a job's first start, whatever an old job with the same id has left."""
        if not int(os.environ.get("SLURM_RESTART_COUNT") or 0):
            return None
        for path in self._paths:
            try:
                return Snapshot.model_validate_json(path.read_bytes())
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            except (OSError, ValidationError):
                raise InputError(
                    f"{path}, with the recipe that this job began with, cannot be read. Submit the job again."
                ) from None
        log.warning("This job was requeued without a record of its recipe, so it reads the file.")
        return None

    def write(self, snapshot: Snapshot, run: Path, command: str | None) -> None:
        """The recipe may hold secrets, so the record is private, and is never among the run's files."""
        self.remove()
        stored = _StoredJob(**dict(snapshot), run=str(run.absolute()), command=command)
        for path in self._paths:
            if path.resolve().is_relative_to(run.resolve()):
                continue
            with suppress(OSError):
                path.parent.mkdir(exist_ok=True)
                (path.parent / ".gitignore").write_text("*\n")
                draft = path.with_suffix(".tmp")
                draft.touch(mode=0o600)
                draft.write_text(stored.model_dump_json(), encoding="utf-8")
                draft.replace(path)
                return
        raise InputError(
            f"The job cannot keep its recipe for requeues: neither {Path.cwd()} nor {Path.home()} is a "
            "writable folder outside the run's. Start it from one, or use `pretrain submit`."
        )

    def remove(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                path.unlink()
                if [each.name for each in path.parent.iterdir()] == [".gitignore"]:
                    (path.parent / ".gitignore").unlink()
                    path.parent.rmdir()
