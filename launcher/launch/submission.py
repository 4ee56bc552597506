"""A recipe as a Slurm job: the sbatch calls."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launcher.errors import InputError
from launcher.launch.frozen import CODE, SCRIPT, freeze, record_job, shown
from launcher.launch.frozen_code import on_copy
from launcher.recipe.load import RESOLVED_FILE
from launcher.recipe.schema import Recipe
from launcher.recipe.secrets import SECRETS_VARIABLE, secrets_environment
from launcher.slurm import ask, memory_mb_per_core

_PREPARE_CPUS = 16
_PREPARE_BYTES_PER_CORE_S = 500_000
"""Half of the rate in docs/data.md, since downloads take time too."""
_ASSUMED_LIMIT_S = 12 * 3600
_LARGEST_ARRAY = 1000
_WHOLE_NODE_GPUS = 8
_CPUS_PER_GPU = 4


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
    """For the script."""
    prepare_jobs: int = 0

    def queue(self, code: Path | None = None) -> Queued:
        """If Slurm refuses either job, nothing stays queued. `code` is as for `freeze`."""
        if shutil.which("sbatch") is None:
            raise InputError("sbatch is not on the PATH. Submit from a login node, or use `pretrain run`.")
        freeze(self.recipe, self.as_written, self.folder, code)
        preparing = None
        try:
            preparing = _sbatch(self.prepare_command(), self.recipe) if self.prepare_jobs else None
            command = self.train_command(after=preparing)
            job = _sbatch(command, self.recipe)
        except InputError:
            if preparing:
                ask("scancel", preparing)
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        record_job(self.folder, job, command)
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
        options += _exporting_secrets(slurm.options) if secrets_environment(recipe) else slurm.options
        return ["sbatch", *options, str(self.folder / SCRIPT), *self.arguments]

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
        frozen = self.folder / RESOLVED_FILE
        prepare = [sys.executable, "-P", "-m", "launcher", "prepare", f"--recipe={frozen}"]
        prepare += ["--force"] if "--force" in self.arguments else []
        prepare = on_copy(self.folder / CODE, prepare)
        if os.environ.get("PRETRAIN_SITE"):  # It may load the interpreter's libraries, or move the cache.
            prepare = ["bash", "-c", 'set -e; source "$PRETRAIN_SITE"; exec "$0" "$@"', *prepare]
        return ["sbatch", *options, *_memory_for(cores, partition), f"--wrap=exec {shlex.join(prepare)}"]


def _exporting_secrets(options: Sequence[str]) -> list[str]:
    """An `--export` without ALL would keep the recipe's own secrets from the job."""
    changed = list(options)
    for index, option in enumerate(options):
        flag = "--export=" if option.startswith("--export=") else ""
        if flag or (index and options[index - 1] == "--export"):
            names = option.removeprefix(flag)
            if names.upper() in ("NONE", "NIL"):
                changed[index] = flag + SECRETS_VARIABLE
            elif "ALL" not in names.upper().split(","):
                changed[index] = f"{flag}{SECRETS_VARIABLE},{names}"
    return changed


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


def _sbatch(command: list[str], recipe: Recipe) -> str:
    env = os.environ | {"PRETRAIN_PYTHON": sys.executable} | secrets_environment(recipe)
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode or not done.stdout.strip():
        raise InputError(
            f"Slurm refused the job:\n{done.stderr.strip()}\n"
            "If that is about resources or an account, change the recipe's `slurm` section. "
            f"The call was: {shown(command)}"
        )
    sys.stderr.write(done.stderr)
    return done.stdout.split()[-1].partition(";")[0]
