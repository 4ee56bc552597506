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

from launcher.errors import InputError, SettingError
from launcher.launch.frozen import CODE, Queued, freeze, record_job, shown
from launcher.launch.frozen_code import on_copy
from launcher.launch.resources import flags, prepare_cpus, prepare_options, prepare_time, training_options
from launcher.launch.script import SCRIPT, kept_variables, secret_variables
from launcher.recipe.load import RESOLVED_FILE
from launcher.recipe.sbatch import SbatchOptions
from launcher.recipe.schema import Recipe
from launcher.recipe.secrets import SECRETS_VARIABLE, secrets_environment
from launcher.slurm import ask, time_limit_s

_PREPARE_BYTES_PER_CORE_S = 500_000
"""Half of the rate in docs/data.md, since downloads take time too."""
_ASSUMED_LIMIT_S = 12 * 3600
_LARGEST_ARRAY = 1000
_SET_BY_A_JOB = re.compile(r"(SLURMD?|PMIX?)_.*|SRUN_(CPUS_PER_TASK|DEBUG)|(CUDA|ROCR)_VISIBLE_DEVICES")
_FINDS_THE_CLUSTER = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_\w+)")


def prepare_jobs_for(recipe: Recipe, text_bytes: int) -> int:
    """How many jobs tokenise that much within their time limit."""
    limit_s = time_limit_s(prepare_time(recipe)) or _ASSUMED_LIMIT_S
    each_bytes = _PREPARE_BYTES_PER_CORE_S * prepare_cpus(recipe) * limit_s
    return min(max(math.ceil(text_bytes / each_bytes), 1), _LARGEST_ARRAY)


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
        """If Slurm refuses either job, nothing stays queued. `code` is as for `freeze`."""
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
        record_job(self.folder, queued := Queued(job, preparing), command)
        return queued

    def train_command(self, after: str | None) -> list[str]:
        recipe, given = self.recipe, SbatchOptions(self.recipe.slurm.options)
        options = flags(job_name=Path(recipe.output).name, output=_log_file(recipe, "slurm-%j.out"))
        options += training_options(recipe)
        if after:
            dependency = ",".join(filter(None, [f"afterok:{after}", given.get("dependency")]))
            options += [
                *flags(dependency=dependency, kill_on_invalid_dep="yes"),
                *given.without("dependency"),
            ]
        else:
            options += given.words
        script = str(self.folder / SCRIPT)
        return ["sbatch", "--parsable", *_exporting_secrets(options, recipe), script, *self.arguments]

    def prepare_command(self) -> list[str]:
        recipe, jobs = self.recipe, self.prepare_jobs
        options = flags(
            job_name=f"{Path(recipe.output).name}-prepare",
            output=_log_file(recipe, "prepare-%j.out"),
            array=f"0-{jobs - 1}" if jobs > 1 else None,
        )
        options = _exporting_secrets(options + prepare_options(recipe), recipe)
        frozen = self.folder / RESOLVED_FILE
        prepare = [sys.executable, "-P", "-m", "launcher", "prepare", f"--recipe={frozen}"]
        prepare += ["--force"] if "--force" in self.arguments else []
        prepare = on_copy(self.folder / CODE, prepare)
        if site := kept_variables().get("PRETRAIN_SITE"):  # It may load libraries, or move the cache.
            prepare = ["bash", "-c", 'set -e; source "$0"; exec "$@"', site, *prepare]
        return ["sbatch", "--parsable", *options, f"--wrap=exec {shlex.join(prepare)}"]


def _exporting_secrets(options: Sequence[str], recipe: Recipe) -> list[str]:
    """Secrets travel in the environment, which an `--export` or SBATCH_EXPORT without ALL would drop."""
    given = SbatchOptions(options)
    names = [SECRETS_VARIABLE] if secrets_environment(recipe) else []
    names += secret_variables()
    export = given.get("export") or os.environ.get("SBATCH_EXPORT") or "ALL"
    if not names or "ALL" in export.upper().split(","):
        return list(options)
    names += [] if export.upper() in ("NONE", "NIL") else [export]
    return [*given.without("export"), f"--export={','.join(names)}"]


def _log_file(recipe: Recipe, pattern: str) -> str:
    return f"{str(Path(recipe.output).absolute()).replace('%', '%%')}/logs/{pattern}"


def _environment() -> dict[str, str]:
    """Without the variables of a job that we are in. The new job would take them for its own."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if _FINDS_THE_CLUSTER.fullmatch(name) or not _SET_BY_A_JOB.fullmatch(name)
    }


def _sbatch(command: list[str], recipe: Recipe, to_change: str) -> str:
    env = _environment() | secrets_environment(recipe)
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode or not done.stdout.strip():
        raise InputError(
            f"Slurm refused the job:\n{done.stderr.strip()}\n"
            f"If that is about resources or an account, change {to_change}. The call was: {shown(command)}"
        )
    sys.stderr.write(done.stderr)
    return done.stdout.split()[-1].partition(";")[0]
