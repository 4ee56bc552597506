"""Copies of slurm/pretrain.sh that are made for one recipe, and what such a copy will run."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError
from launcher.launch.frozen_code import on_copy
from launcher.launch.resources import flags, training_options
from launcher.recipe.lookup import shipped_folder
from launcher.recipe.sbatch import JobRequest
from launcher.recipe.schema import Recipe
from launcher.redaction import redact_options

SCRIPT = "pretrain.sh"
DEFAULT_RECIPE = "7b"

_RESOURCE_LINES = re.compile(r"(^#SBATCH --(job-name|nodes|gpus-per-node|cpus-per-task|mem)\b.*\n)+", re.M)
_USAGE = re.compile(r"^#   sbatch .*?(?= Flags given to sbatch)", re.M | re.S)
_DEFAULTS = re.compile(r"^defaults=\((.*?)\)$", re.M | re.S)
_ON_COPY = re.compile(r"^on_copy=.*", re.M)
_SETTINGS = "# Your site's set-up goes here"
_KEPT_VARIABLES = ("PRETRAIN_SITE", "PRETRAIN_NODE_PYTHON", "PRETRAIN_SRUN_OPTIONS")


def script_for(recipe: Recipe, arguments: Sequence[str]) -> str:
    """The script with the recipe's resources in its #SBATCH lines, and `arguments` as its defaults."""
    options = [*flags(job_name=Path(recipe.output).name), *training_options(recipe)]
    lines = "".join(f"#SBATCH {_directive(each)}\n" for each in options + JobRequest.of(recipe).options.words)
    usage = (
        "#   sbatch [SBATCH FLAGS] THIS_FILE [--set KEY=VALUE]...\n#\n# It trains the recipe in `defaults`."
    )
    script = _USAGE.sub(usage, _template())
    # The recipe's options go last, since they may override the script's own, such as --requeue.
    script = _RESOURCE_LINES.sub("", script).replace("set -eo pipefail\n", f"{lines}set -eo pipefail\n")
    python = f"PRETRAIN_PYTHON=${{PRETRAIN_PYTHON:-{shlex.quote(sys.executable)}}}"
    return _DEFAULTS.sub(lambda _: f"defaults=({shlex.join(arguments)})\n{python}", script)


def frozen_script(code: Path) -> str:
    """The script for `submit`, which runs the copy in `code` and gets its resources from sbatch's flags."""
    script = _RESOURCE_LINES.sub("", _template())
    script = _ON_COPY.sub(lambda _: f"on_copy=({shlex.join(on_copy(code, []))})", script)
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in kept_variables().items())
    return script.replace(_SETTINGS, f"{exports}\n{_SETTINGS}", 1)


def kept_variables() -> dict[str, str]:
    """Ours, to write into a submitted job's commands, since `--export` or SBATCH_EXPORT may drop them.

    One that holds a secret is left out, because those commands are stored.
    """
    variables = {name: value for name, value in _own_variables().items() if not _has_secret(value)}
    if "PRETRAIN_SITE" in variables:
        variables["PRETRAIN_SITE"] = str(Path(variables["PRETRAIN_SITE"]).absolute())
    return {"PRETRAIN_PYTHON": sys.executable, **variables}


def secret_variables() -> list[str]:
    """The names of those that `kept_variables` leaves out."""
    return [name for name, value in _own_variables().items() if _has_secret(value)]


def default_arguments(script: str) -> list[str] | None:
    """What a script puts before its arguments. None unless it is ours, and runs them where it was queued."""
    code = re.sub(r"^\s*#.*", "", script, flags=re.M)
    passes_on = re.search(r'-m launcher\.cli\.batch ("\$\{defaults\[@\]\}" )?"\$@"$', code, re.M)
    defaults = _DEFAULTS.search(code)
    if not passes_on or re.search(
        r"(^|[;&|]\s*)\s*(cd|pushd|shift|set --)(\s|$)", _DEFAULTS.sub("", code), re.M
    ):
        return None
    # What is left outside single quotes, the shell would expand.
    if defaults and re.search(r"[$`]", re.sub("'[^']*'|\"'\"", "", defaults[1])):
        return None
    try:
        return [f"--recipe={DEFAULT_RECIPE}", *(shlex.split(defaults[1]) if defaults else [])]
    except ValueError:
        return None


def _template() -> str:
    return (shipped_folder("slurm") / SCRIPT).read_text(encoding="utf-8")


def _directive(option: str) -> str:
    """Quoted as sbatch reads a #SBATCH line, where `#` begins a comment and no value can span lines."""
    if not option.isprintable():
        raise InputError(f"{option!r} cannot stand in a #SBATCH line. Use `pretrain submit`.")
    if not re.search(r"[\s#'\"\\]", option):
        return option
    return '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'


def _own_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _KEPT_VARIABLES if os.environ.get(name)}


def _has_secret(value: str) -> bool:
    return redact_options(value.split()) != value.split()
