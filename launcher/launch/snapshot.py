"""Keep the recipe and the code that a command began with, for its restarts and requeues."""

import hashlib
import itertools
import json
import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from launcher.core.errors import InputError
from launcher.model.external.user_code import Module, Modules, use_modules
from launcher.recipe.load import RecipeFile

CODE_VARIABLE = "PRETRAIN_CODE"
"""The folder of the copy that this process runs."""
_INDEX, _MODULES = "modules.json", "own-modules"
JOBS_FOLDER = ".pretrain-jobs"
log = logging.getLogger(__name__)


class Snapshot(BaseModel):
    """The recipe's files and its factories' modules, as they were first read."""

    files: tuple[RecipeFile, ...]
    modules: Modules = {}
    taken_at: float = Field(default_factory=time.time)
    """When the command was given. `--allow-change` does not cover data files that were added later."""

    def to_json(self) -> str:
        # pydantic's own JSON cannot hold a path that is not UTF-8.
        return json.dumps(self.model_dump(mode="json"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls.model_validate(json.loads(text))


class _StoredJob(Snapshot):
    run: str | None = None
    """The run's folder, as an absolute path."""
    command: str | None = None
    """The command as Slurm shows it, which tells the job from an earlier one with the same id."""


class JobRecord:
    """A stored snapshot for the requeues of a job that was queued with plain `sbatch`.

    A requeued job knows only its id and arguments, since the recipe that names the run's folder may have
    changed. So the record is in the working folder, which all nodes share, or else in the home folder.
    """

    def __init__(self, job: str, arguments: Sequence[str]) -> None:
        about = json.dumps([os.environ.get("SLURM_CLUSTER_NAME"), str(Path.cwd()), *arguments])
        name = f"{job}-{hashlib.sha256(about.encode()).hexdigest()[:12]}.json"
        self._paths = [folder / JOBS_FOLDER / name for folder in (Path.cwd(), Path.home())]

    def read(self) -> Snapshot | None:
        """Return None at a job's first start, even if an old job with the same id has left a record."""
        if not int(os.environ.get("SLURM_RESTART_COUNT") or 0):
            return None
        for path in self._paths:
            try:
                return Snapshot.from_json(path.read_bytes())
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            except (OSError, ValueError):
                raise InputError(
                    f"{path}, with the recipe that this job began with, cannot be read. Submit the job again."
                ) from None
        log.warning("This job was requeued without a record of its recipe, so it reads the file.")
        return None

    def write(self, snapshot: Snapshot, run: Path, command: str | None) -> None:
        """Write the record privately and outside the run's folder, because the recipe may hold secrets."""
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
                draft.write_text(stored.to_json())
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


def recorded_run(ids: Sequence[str], folder: Path, command: str) -> Path | None:
    """Return the run of a job that plain `sbatch` queued in `folder`, once the job has read its recipe."""
    for parent, job in itertools.product((folder, Path.home()), set(ids)):
        with suppress(OSError, ValueError):
            for path in (parent / JOBS_FOLDER).glob(f"{job}-*.json"):
                stored = _StoredJob.from_json(path.read_bytes())
                if stored.run and stored.command == command:
                    return Path(stored.run)
    return None


def copy_code(modules: Modules, folder: Path, source: Path | None = None) -> None:
    """Copy our packages and the recipe's modules. `source` is an earlier copy to take our packages from."""
    for name in ("launcher", "pretrain_kernels"):
        _copy_tree(source / name if source else _package_folder(name), folder / name)
    _write_modules(modules, folder)


def on_copy(folder: Path, command: Sequence[str]) -> list[str]:
    """Wrap a command so that it puts the copy in front of the PYTHONPATH that it finds when it runs."""
    path = str(folder.absolute())
    # An entry of PYTHONPATH cannot have a colon, so such a folder is reached through a descriptor.
    opening, entry = ('exec 9<"$0"; ', "/proc/$$/fd/9") if ":" in path else ("", "$0")
    variables = f'{CODE_VARIABLE}="$0" PYTHONPATH="{entry}${{PYTHONPATH:+:$PYTHONPATH}}"'
    return ["sh", "-c", f'{opening}export {variables}; exec "$@"', path, *command]


def running_copy() -> Path | None:
    return Path(name) if (name := os.environ.get(CODE_VARIABLE)) else None


def submitted_at() -> float | None:
    """Return when the copy that this process runs was made."""
    return (folder / _INDEX).stat().st_mtime if (folder := running_copy()) else None


def use_copied_modules() -> None:
    """If this process runs a copy, import the recipe's modules from it too."""
    if (folder := running_copy()) is None:
        return
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        modules = {
            name: Module(path=path, source=(folder / copy).read_bytes() if copy else None)
            for name, (path, copy) in index.items()
        }
        use_modules(modules)
    except (OSError, ValueError) as error:
        raise InputError(f"The code in {folder} cannot be read: {error}. Submit the job again.") from None


def _write_modules(modules: Modules, folder: Path) -> None:
    parents = [Path(module.path).absolute().parent for module in modules.values()]
    index: dict[str, tuple[str, str | None]] = {}
    for name, module in modules.items():
        copy = None
        if module.source is not None:
            copy = Path(_MODULES, os.path.relpath(module.path, os.path.commonpath(parents)))
            (folder / copy).parent.mkdir(parents=True, exist_ok=True)
            (folder / copy).write_bytes(module.source)
        index[name] = module.path, str(copy) if copy else None
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _copy_tree(source: Path, target: Path) -> None:
    """Copy without file modes: read-only files of an installation would make the run hard to delete."""
    for path in source.rglob("*"):
        relative = path.relative_to(source)
        if path.is_file() and "__pycache__" not in relative.parts and not path.name.startswith("."):
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / relative)


def _package_folder(name: str) -> Path:
    spec = find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent
