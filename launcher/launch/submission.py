"""A recipe as a Slurm job: the sbatch calls, and a frozen record of what was submitted."""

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
from launcher.checkpoint.files import writing
from launcher.errors import InputError
from launcher.recipe.load import dump_recipe
from launcher.recipe.schema import Recipe
from launcher.slurm import ask, memory_mb_per_core

log = logging.getLogger(__name__)

RECIPE, SCRIPT, VERSIONS, COMMAND = "recipe.yaml", "pretrain.sh", "versions.json", "command.txt"
_PACKAGE = Path(__file__).resolve().parents[1]
_RESOURCE_LINE = re.compile(r"^#SBATCH --(nodes|gpus-per-node|cpus-per-task|mem)\b.*\n", re.MULTILINE)
_PREPARE_CPUS = 16
_PREPARE_BYTES_PER_CORE_S = 500_000
"""Half of the rate in docs/data.md, since downloads take time too."""
_ASSUMED_LIMIT_S = 12 * 3600
_LARGEST_ARRAY = 1000
_WHOLE_NODE_GPUS = 8
_CPUS_PER_GPU = 4


def script_path() -> Path:
    """A wheel carries the script inside this package; a checkout has it at its top."""
    packaged = _PACKAGE / "launch" / SCRIPT
    return packaged if packaged.exists() else _PACKAGE.parent / "slurm" / SCRIPT


def gpus_per_node(recipe: Recipe) -> int:
    if recipe.slurm.gpus_per_node is not None:
        return recipe.slurm.gpus_per_node
    return 0 if recipe.train.device == "cpu" else _WHOLE_NODE_GPUS


def prepare_jobs_for(recipe: Recipe, text_bytes: int) -> int:
    """How many jobs tokenise that much within the recipe's time limit."""
    cores = recipe.slurm.cpus_per_task or _PREPARE_CPUS
    each_bytes = _PREPARE_BYTES_PER_CORE_S * cores * (_seconds(recipe.slurm.time) or _ASSUMED_LIMIT_S)
    return min(max(math.ceil(text_bytes / each_bytes), 1), _LARGEST_ARRAY)


def _seconds(limit: str | None) -> int:
    """Slurm reads `M`, `M:S`, `H:M:S`, and `D-H` with or without more. 0 stands for no limit."""
    if limit is None or not limit[0].isdecimal():
        return 0
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def next_folder(recipe: Recipe) -> Path:
    root = Path(recipe.output).absolute() / "submissions"
    taken = [int(path.name) for path in root.glob("[0-9]*") if path.name.isdecimal()]
    return root / f"{max(taken, default=0) + 1:03d}"


class Queued(NamedTuple):
    job: str
    preparing: str | None
    """The id of the job or array that it waits for."""


@dataclass(frozen=True)
class Submission:
    recipe: Recipe
    folder: Path
    """Where the recipe, the script and the versions are frozen."""
    arguments: Sequence[str]
    """For the script."""
    prepare_jobs: int = 0

    def queue(self) -> Queued:
        """If Slurm refuses either job, nothing stays queued."""
        if shutil.which("sbatch") is None:
            raise InputError("sbatch is not on the PATH. Submit from a login node, or use `pretrain run`.")
        _freeze(self.recipe, self.folder)
        preparing = None
        try:
            preparing = _sbatch(self.prepare_command()) if self.prepare_jobs else None
            command = self.train_command(after=preparing)
            job = _sbatch(command)
        except InputError:
            if preparing:
                ask("scancel", preparing)
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        with suppress(OSError):
            (self.folder / COMMAND).write_text(f"# job {job}\n{shlex.join(command)}\n", encoding="utf-8")
        return Queued(job, preparing)

    def train_command(self, after: str | None) -> list[str]:
        recipe, slurm, gpus = self.recipe, self.recipe.slurm, gpus_per_node(self.recipe)
        options = _options(
            recipe,
            job_name=Path(recipe.output).name,
            output=_log_file(recipe, "slurm-%j.out"),
            nodes=slurm.nodes + recipe.recovery.spare_nodes,
            gpus_per_node=gpus or None,
            partition=slurm.partition,
            constraint=slurm.constraint,
            dependency=after and f"afterok:{after}",
            kill_on_invalid_dep=after and "yes",
        )
        cores = slurm.cpus_per_task or _CPUS_PER_GPU * max(gpus, 1)
        # --exclusive grants every GPU of a node, so it is only for a recipe that asks for a whole one.
        if slurm.cpus_per_task is None and gpus >= _WHOLE_NODE_GPUS:
            options += ["--exclusive"]
        elif not any(each.startswith("--cpus-per-gpu") for each in slurm.options):
            options += [f"--cpus-per-task={cores}"]
        if not any(re.match(r"--mem($|[= ]|-per-)", each) for each in slurm.options):
            options += ["--mem=0"] if gpus >= _WHOLE_NODE_GPUS else _memory_for(cores, slurm.partition)
        return ["sbatch", *options, *slurm.options, str(self.folder / SCRIPT), *self.arguments]

    def prepare_command(self) -> list[str]:
        recipe, jobs = self.recipe, self.prepare_jobs
        cores = recipe.slurm.cpus_per_task or _PREPARE_CPUS
        partition = recipe.slurm.prepare_partition or recipe.slurm.partition
        options = _options(
            recipe,
            job_name=f"{Path(recipe.output).name}-prepare",
            output=_log_file(recipe, "prepare-%j.out"),
            cpus_per_task=cores,
            partition=partition,
            array=f"0-{jobs - 1}" if jobs > 1 else None,
        )
        prepare = [sys.executable, "-P", "-m", "launcher", "prepare", f"--recipe={self.folder / RECIPE}"]
        return ["sbatch", *options, *_memory_for(cores, partition), f"--wrap=exec {shlex.join(prepare)}"]


def _memory_for(cores: int, partition: str | None) -> list[str]:
    """The cores' share of a node. A site's default may be far less, or all of a node that others share."""
    share_mb = memory_mb_per_core(partition)
    return [f"--mem={cores * share_mb}M"] if share_mb else []


def _options(recipe: Recipe, **own: object) -> list[str]:
    given = {"account": recipe.slurm.account, "qos": recipe.slurm.qos, "time": recipe.slurm.time, **own}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None)
    return ["--parsable", *flags]


def _log_file(recipe: Recipe, pattern: str) -> str:
    return f"{str(Path(recipe.output).absolute()).replace('%', '%%')}/logs/{pattern}"


def _freeze(recipe: Recipe, folder: Path) -> None:
    """A job may wait for days, and is requeued for weeks. Edits made meanwhile must not reach it."""
    with writing(folder):
        folder.mkdir(parents=True)
        # sbatch accepts a log in a missing folder, and the job then fails without a word.
        (Path(recipe.output) / "logs").mkdir(exist_ok=True)
        (folder / RECIPE).write_text(dump_recipe(recipe), encoding="utf-8")
        # The recipe decides the resources, and the script's own would clash with some of its flags.
        (folder / SCRIPT).write_text(_RESOURCE_LINE.sub("", script_path().read_text()))
        (folder / VERSIONS).write_text(json.dumps(_versions() | {"git": _git()}, indent=2) + "\n")


def _sbatch(command: list[str]) -> str:
    env = os.environ | {"PRETRAIN_PYTHON": sys.executable}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode or not done.stdout.strip():
        raise InputError(
            f"Slurm refused the job:\n{done.stderr.strip()}\n"
            f"Change the recipe's `slurm` section. The call was: {shlex.join(command)}"
        )
    sys.stderr.write(done.stderr)
    return done.stdout.split()[-1].partition(";")[0]


def _versions() -> dict[str, Any]:
    code = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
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
    if not Path(checkout, ".git").exists() or not (commit := ask("git", "-C", checkout, "rev-parse", "HEAD")):
        return None
    changed = ask("git", "--no-optional-locks", "-C", checkout, "diff", "--name-only", "HEAD") or ""
    return {"commit": commit.strip(), "uncommitted": changed.splitlines()}


def warn_if_changed(recipe: str) -> None:
    """For a frozen recipe: say what differs between the environment then and now."""
    try:
        then = json.loads(Path(recipe).with_name(VERSIONS).read_text())
        packages, code = dict(then["packages"]), then["code_sha256"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    now = _versions()
    changes = ["the launcher's code"] * (code != now["code_sha256"])
    changes += [
        f"{name} {version} -> {now['packages'].get(name, 'none')}"
        for name, version in packages.items()
        if now["packages"].get(name) != version
    ]
    if changes:
        log.warning("Changed since this job was submitted: %s.", ", ".join(changes))
