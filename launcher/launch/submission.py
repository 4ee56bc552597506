"""Submit a recipe to Slurm: freeze it in RUN/submissions/NNN, and call sbatch."""

import hashlib
import json
import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from launcher import __version__
from launcher.core.errors import InputError, PretrainError, SettingError
from launcher.core.files import replace, writing
from launcher.core.redaction import redact_options
from launcher.core.slurm import ask, time_limit_s
from launcher.launch import script
from launcher.launch.snapshot import copy_code, on_copy
from launcher.model.external.user_code import code_of, read_modules
from launcher.recipe.load import (
    ORIGINAL_FILE,
    RESOLVED_FILE,
    SECRETS_VARIABLE,
    dump_recipe,
    secrets_environment,
)
from launcher.recipe.sbatch import SbatchOptions
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

VERSIONS, COMMAND, CODE = "versions.json", "command.txt", "code"
SUBMITTED_FILES = (
    "logs/slurm-1.out",
    *(f"submissions/001/{name}" for name in (script.SCRIPT, VERSIONS, COMMAND, f"{CODE}/launcher/api.py")),
)
"""One example of each kind of file that a submission adds to the run's folder."""
_PACKAGE = Path(__file__).resolve().parents[1]
_PREPARE_BYTES_PER_CORE_S = 500_000
"""Half of the rate in docs/reference/performance.md, since downloads take time too."""
_ASSUMED_LIMIT_S = 12 * 3600
_LARGEST_ARRAY = 1000
_SET_BY_A_JOB = re.compile(r"(SLURMD?|PMIX?)_.*|SRUN_(CPUS_PER_TASK|DEBUG)|(CUDA|ROCR)_VISIBLE_DEVICES")
_FINDS_THE_CLUSTER = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_\w+)")


class Queued(NamedTuple):
    job: str
    preparing: str | None
    """The id of the job or array that it waits for."""


@dataclass(frozen=True)
class Submission:
    recipe: Recipe
    as_written: str
    """The text of the user's file."""
    folder: Path
    """Where the recipe, the script, the code and the versions are frozen."""
    arguments: Sequence[str]
    """The script's arguments."""
    prepare_jobs: int = 0

    def __post_init__(self) -> None:
        dependency = SbatchOptions(self.recipe.slurm.options).get("dependency") or ""
        SbatchOptions(self.recipe.slurm.prepare_options, "slurm.prepare_options")
        if self.prepare_jobs and "?" in dependency:
            raise SettingError(
                "slurm.options",
                f"slurm.options has --dependency={dependency}. The job must also wait for its data, and "
                "Slurm cannot combine `?` (any of) with `,` (all of). Use commas, or run `pretrain prepare` "
                "first and submit without --prepare.",
            )

    def queue(self, code: Path | None = None) -> Queued:
        """Freeze and submit. If Slurm refuses either job, nothing stays queued. `code` is as for `freeze`."""
        if shutil.which("sbatch") is None:
            raise InputError("sbatch is not on the PATH. Submit from a login node, or use `pretrain run`.")
        freeze(self.recipe, self.as_written, self.folder, code)
        preparing = None
        try:
            if self.prepare_jobs:
                preparing = _sbatch(self.prepare_command(), self.recipe, "slurm.prepare_options")
            command = self.train_command(after=preparing)
            job = _sbatch(command, self.recipe, "the recipe's `slurm` section")
        except InputError:
            if preparing:
                ask("scancel", preparing)
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        after = f", after job {preparing}" if preparing else ""
        with suppress(PretrainError):
            replace(self.folder / COMMAND, f"# job {job}{after}\n{shown(command)}\n")
        return Queued(job, preparing)

    def train_command(self, after: str | None) -> list[str]:
        recipe, given = self.recipe, SbatchOptions(self.recipe.slurm.options)
        names = script.flags(job_name=Path(recipe.output).name, output=_log_file(recipe, "slurm-%j.out"))
        options = script.training_options(recipe)
        if after:
            dependency = ",".join(filter(None, [f"afterok:{after}", given.get("dependency")]))
            options += script.flags(dependency=dependency, kill_on_invalid_dep="yes")
            options += given.without("dependency")
        else:
            options += given.words
        path = str(self.folder / script.SCRIPT)
        return ["sbatch", "--parsable", *names, *_exporting_secrets(options, recipe), path, *self.arguments]

    def prepare_command(self) -> list[str]:
        recipe, jobs = self.recipe, self.prepare_jobs
        options = script.flags(
            job_name=f"{Path(recipe.output).name}-prepare",
            output=_log_file(recipe, "prepare-%j.out"),
            array=f"0-{jobs - 1}" if jobs > 1 else None,
        )
        options += _exporting_secrets(script.prepare_options(recipe), recipe)
        frozen = self.folder / RESOLVED_FILE
        prepare = [sys.executable, "-P", "-m", "launcher", "prepare", f"--recipe={frozen}"]
        prepare += ["--force"] if "--force" in self.arguments else []
        prepare = on_copy(self.folder / CODE, prepare)
        if site := script.kept_variables().get("PRETRAIN_SITE"):  # It may load libraries, or move the cache.
            prepare = ["bash", "-c", 'set -e; source "$0"; exec "$@"', site, *prepare]
        return ["sbatch", "--parsable", *options, f"--wrap=exec {shlex.join(prepare)}"]


def next_folder(recipe: Recipe) -> Path:
    root = Path(recipe.output).absolute() / "submissions"
    taken = [int(path.name) for path in root.glob("[0-9]*") if path.name.isdecimal()]
    return root / f"{max(taken, default=0) + 1:03d}"


def freeze(recipe: Recipe, as_written: str, folder: Path, code: Path | None = None) -> None:
    """Copy the recipe, script and code, so that later edits cannot reach a queued or requeued job.

    `code` is an earlier copy of our code, to take in place of what is installed now.
    """
    with writing(folder):
        folder.mkdir(parents=True)
        # sbatch accepts a log in a missing folder, and the job then fails silently.
        (Path(recipe.output) / "logs").mkdir(exist_ok=True)
        (folder / RESOLVED_FILE).write_text(dump_recipe(recipe), encoding="utf-8")
        (folder / ORIGINAL_FILE).write_text(as_written, encoding="utf-8")
        copy_code(read_modules(code_of(recipe)), folder / CODE, code)
        (folder / script.SCRIPT).write_bytes(os.fsencode(script.frozen_script(folder / CODE)))
        versions = _versions(folder / CODE / "launcher") | {"git": _git()}
        (folder / VERSIONS).write_text(json.dumps(versions, indent=2) + "\n")


def shown(command: Sequence[str]) -> str:
    """Quote a command for a shell, with its secrets redacted."""
    return shlex.join(redact_options(command))


def recorded_job(folder: Path) -> Queued | None:
    with suppress(OSError):
        text = (folder / COMMAND).read_text(errors="replace")
        if match := re.match(r"# job (\d+)(?:, after job (\d+))?", text):
            return Queued(match[1], match[2])
    return None


def latest_job(run: Path) -> tuple[str, Path] | None:
    """Return the id of the last submitted job, and its submission folder."""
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
    """Return the commit that pip recorded when it installed from a git URL (PEP 610)."""
    for each in metadata.distributions(name="pretrain-launcher", path=[str(_PACKAGE.parent)]):
        with suppress(ValueError, KeyError):
            direct_url = json.loads(each.read_text("direct_url.json") or "{}")
            return {"commit": direct_url["vcs_info"]["commit_id"]}
    return None


def warn_if_changed(recipe: str) -> None:
    """Warn of code or packages that have changed since this frozen recipe was submitted."""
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


def prepare_jobs_for(recipe: Recipe, text_bytes: int) -> int:
    """Return how many jobs it takes to tokenise this much text within their time limit."""
    limit_s = time_limit_s(script.prepare_time(recipe)) or _ASSUMED_LIMIT_S
    each_bytes = _PREPARE_BYTES_PER_CORE_S * script.prepare_cpus(recipe) * limit_s
    return min(max(math.ceil(text_bytes / each_bytes), 1), _LARGEST_ARRAY)


def _exporting_secrets(options: Sequence[str], recipe: Recipe) -> list[str]:
    """Add the variables that carry secrets to an `--export` or SBATCH_EXPORT that would drop them."""
    given = SbatchOptions(options)
    names = [SECRETS_VARIABLE] if secrets_environment(recipe) else []
    names += script.secret_variables()
    export = given.get("export") or os.environ.get("SBATCH_EXPORT") or "ALL"
    if not names or "ALL" in export.upper().split(","):
        return list(options)
    names += [] if export.upper() in ("NONE", "NIL") else [export]
    return [*given.without("export"), f"--export={','.join(names)}"]


def _log_file(recipe: Recipe, pattern: str) -> str:
    return f"{str(Path(recipe.output).absolute()).replace('%', '%%')}/logs/{pattern}"


def _environment() -> dict[str, str]:
    """Return the environment without an enclosing job's variables, which the new job would inherit."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if _FINDS_THE_CLUSTER.fullmatch(name) or not _SET_BY_A_JOB.fullmatch(name)
    }


def _sbatch(command: list[str], recipe: Recipe, to_change: str) -> str:
    env = _environment() | secrets_environment(recipe)
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode or not done.stdout.strip():
        raise InputError(
            f"Slurm refused the job:\n{done.stderr.strip()}\n"
            f"If that is about resources or an account, change {to_change}. The call was: {shown(command)}"
        )
    sys.stderr.write(done.stderr)
    return done.stdout.split()[-1].partition(";")[0]
