"""RUN/submissions/NNN: the recipe, script, code and versions as they were when a job was submitted."""

import hashlib
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from launcher import __version__
from launcher.checkpoint.files import replace, writing
from launcher.errors import PretrainError
from launcher.launch.frozen_code import copy_code
from launcher.launch.script import SCRIPT, frozen_script
from launcher.model.own_modules import factories_of, read_modules
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, dump_recipe
from launcher.recipe.schema import Recipe
from launcher.redaction import redact_options
from launcher.slurm import ask

log = logging.getLogger(__name__)

VERSIONS, COMMAND, CODE = "versions.json", "command.txt", "code"
SUBMITTED_FILES = (
    "logs/slurm-1.out",
    *(f"submissions/001/{name}" for name in (SCRIPT, VERSIONS, COMMAND, f"{CODE}/launcher/api.py")),
)
"""One of each kind that a submission adds to the run's folder."""
_PACKAGE = Path(__file__).resolve().parents[1]


def next_folder(recipe: Recipe) -> Path:
    root = Path(recipe.output).absolute() / "submissions"
    taken = [int(path.name) for path in root.glob("[0-9]*") if path.name.isdecimal()]
    return root / f"{max(taken, default=0) + 1:03d}"


def freeze(recipe: Recipe, as_written: str, folder: Path, code: Path | None = None) -> None:
    """A job may wait for days, and is requeued for weeks. Edits made meanwhile must not reach it.

    `code` is an earlier copy of our code, to take in place of what is installed now.
    """
    with writing(folder):
        folder.mkdir(parents=True)
        # sbatch accepts a log in a missing folder, and the job then fails without a word.
        (Path(recipe.output) / "logs").mkdir(exist_ok=True)
        (folder / RESOLVED_FILE).write_text(dump_recipe(recipe), encoding="utf-8")
        (folder / ORIGINAL_FILE).write_text(as_written, encoding="utf-8")
        copy_code(read_modules(factories_of(recipe)), folder / CODE, code)
        (folder / SCRIPT).write_bytes(os.fsencode(frozen_script(folder / CODE)))
        versions = _versions(folder / CODE / "launcher") | {"git": _git()}
        (folder / VERSIONS).write_text(json.dumps(versions, indent=2) + "\n")


def shown(command: Sequence[str]) -> str:
    """A command as a shell would take it, without its secrets."""
    return shlex.join(redact_options(command))


class Queued(NamedTuple):
    job: str
    preparing: str | None
    """The id of the job or array that it waits for."""


def record_job(folder: Path, queued: Queued, command: Sequence[str]) -> None:
    after = f", after job {queued.preparing}" if queued.preparing else ""
    with suppress(PretrainError):
        replace(folder / COMMAND, f"# job {queued.job}{after}\n{shown(command)}\n")


def recorded_job(folder: Path) -> Queued | None:
    with suppress(OSError):
        text = (folder / COMMAND).read_text(errors="replace")
        if match := re.match(r"# job (\d+)(?:, after job (\d+))?", text):
            return Queued(match[1], match[2])
    return None


def latest_job(run: Path) -> tuple[str, Path] | None:
    """The id of the job that was submitted last, and its folder."""
    folders = (path.parent for path in run.glob(f"submissions/*/{COMMAND}"))
    folder = max(folders, key=lambda path: path.name.zfill(9), default=None)
    return (queued.job, folder) if folder and (queued := recorded_job(folder)) else None


def _versions(package: Path) -> dict[str, Any]:
    code = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        code.update(path.read_bytes())
    packages = {each.name: each.version for each in metadata.distributions() if each.name}
    return {
        "pretrain-launcher": __version__,
        "code_sha256": code.hexdigest(),
        "python": sys.version.split()[0],
        "packages": dict(sorted(packages.items())),
    }


def _git() -> dict[str, Any] | None:
    checkout = str(_PACKAGE.parent)
    if not Path(checkout, ".git").exists():
        return _installed_commit()
    if not (commit := ask("git", "-C", checkout, "rev-parse", "HEAD")):
        return None
    changed = ask("git", "--no-optional-locks", "-C", checkout, "diff", "--name-only", "HEAD") or ""
    return {"commit": commit.strip(), "uncommitted": changed.splitlines()}


def _installed_commit() -> dict[str, Any] | None:
    """pip records it for a git URL (PEP 610)."""
    for each in metadata.distributions(name="pretrain-launcher", path=[str(_PACKAGE.parent)]):
        with suppress(ValueError, KeyError):
            origin = json.loads(each.read_text("direct_url.json") or "{}")
            return {"commit": origin["vcs_info"]["commit_id"]}
    return None


def warn_if_changed(recipe: str) -> None:
    """For a frozen recipe: say what differs between the environment then and now."""
    try:
        then = json.loads(Path(recipe).with_name(VERSIONS).read_text())
        packages, code = dict(then["packages"]), then["code_sha256"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    now = _versions(_PACKAGE)
    changes = ["the launcher's code"] if code != now["code_sha256"] else []
    changes += [
        f"{name} {version} -> {now['packages'].get(name, 'none')}"
        for name, version in packages.items()
        if now["packages"].get(name) != version
    ]
    if changes:
        log.warning("Changed since this job was submitted: %s.", ", ".join(changes))
