"""Refuse an output folder in which a run would harm someone's files or its own inputs. Imports no torch.

The output may be any folder, such as a project's own. These checks write nothing.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import check_replaceable
from launcher.checkpoint.files import check_can_be_folder
from launcher.checkpoint.manifest import MANIFEST
from launcher.data.corpus import keyed_sources
from launcher.data.files import is_hub_dataset
from launcher.errors import InputError, SettingError
from launcher.monitor import signatures
from launcher.monitor.jsonl import METRICS, SAMPLES, SYSTEM
from launcher.monitor.liveness import SUPERVISOR_LOCK
from launcher.monitor.readme import README, is_someones_readme
from launcher.monitor.results import CURVES, REPORT
from launcher.monitor.signatures import is_foreign
from launcher.monitor.summary import SUMMARY
from launcher.monitor.timeline import EVENTS, TIMELINE
from launcher.recipe.hf_config import CONFIG_FILE
from launcher.recipe.load import RESOLVED_FILE, LoadedRecipe
from launcher.recipe.schema import Recipe
from launcher.train.final_model import FINAL
from launcher.train.recipe_files import foreign_recipes, has_recipes

_CHARTS = re.compile(r"loss(_by_epoch)?|lr|grad_norm|tokens_per_s|memory|accuracy|bits_per_byte|.*_by_source")
_ALWAYS_WRITTEN = (
    *(METRICS, TIMELINE, SUMMARY, RESOLVED_FILE, README, "logs/rank-00000.log", f"{FINAL}/{CONFIG_FILE}"),
    f"{store.CHECKPOINTS}/step-000001/{MANIFEST}",
)


def check_output(loaded: LoadedRecipe) -> None:
    recipe, run = loaded.recipe, Path(loaded.recipe.output)
    try:
        for name in ("", store.CHECKPOINTS, "logs", SUPERVISOR_LOCK):
            check_can_be_folder(run / name)
        check_replaceable(run / FINAL, ())
    except InputError as error:
        raise SettingError("output", f"output is {run}. {error}") from None
    has_started = _has_started(run)
    foreign = [*foreign_recipes(loaded), *_foreign_records(recipe, has_started=has_started)]
    if not has_started:
        foreign += _foreign_in_new_run(recipe)
    if foreign:
        names = ", ".join(map(str, foreign[:8])) + (" and more" if len(foreign) > 8 else "")
        raise SettingError(
            "output",
            f"output is {run}, where the run would overwrite {names}, which it did not write. "
            "Choose another output, or move those files away.",
        )
    check_not_in_sources(recipe, [*_ALWAYS_WRITTEN, REPORT] if recipe.log.report else _ALWAYS_WRITTEN)
    _check_places(recipe)


def _foreign_records(recipe: Recipe, *, has_started: bool) -> list[Path]:
    """Checked at every start, since a file may have been put there between two."""
    run = Path(recipe.output)
    records = {
        run / METRICS: signatures.STEPS if has_started else signatures.METRICS,
        run / SAMPLES: signatures.SAMPLES,
        run / TIMELINE: signatures.TIMELINE,
        run / EVENTS: signatures.EVENTS,
        run / SUMMARY: signatures.SUMMARY,
    }
    if recipe.log.system_every_s:
        records[run / SYSTEM] = signatures.READINGS
    if recipe.log.report:
        records[run / REPORT] = signatures.REPORT
        charts = (path for path in sorted(run.glob(f"{CURVES}/*.png")) if _CHARTS.fullmatch(path.stem))
        records |= dict.fromkeys(charts, signatures.CHART)
    return [path for path, signature in records.items() if is_foreign(path, signature)]


def _has_started(run: Path) -> bool:
    """A start's first line goes into the supervisor's events or the timeline."""
    logs = {run / EVENTS: signatures.EVENTS, run / TIMELINE: signatures.TIMELINE}
    has_line = any(path.is_file() and not is_foreign(path, signature) for path, signature in logs.items())
    return has_line or has_recipes(run) or bool(store.ever_committed(run))


def _foreign_in_new_run(recipe: Recipe) -> Iterator[Path]:
    run, log = Path(recipe.output), recipe.log
    for path in sorted(run.glob("logs/rank-[0-9][0-9][0-9][0-9][0-9].log")):
        if is_foreign(path, signatures.LOG):
            yield path
    patterns = {
        f"{store.CHECKPOINTS}/step-{'[0-9]' * 6}*": True,
        f"{store.CHECKPOINTS}/rollback.*": True,
        "nodes/rank-*.jsonl": log.system_every_s,
        "profiles/step-*-rank-*": log.profile_steps,
        # TensorBoard would hide the curves in these behind ours.
        "tensorboard/*tfevents*": log.tensorboard,
    }
    for pattern, is_written in patterns.items():
        yield from sorted(run.glob(pattern)) if is_written else ()


def check_not_in_sources(recipe: Recipe, names: Sequence[str]) -> None:
    """A source that takes in the run's files would be another one at the next start."""
    run = Path(recipe.output).resolve()
    written = [run / name for name in names if name != README or not is_someones_readme(run)]
    for key, source in keyed_sources(recipe.data).items():
        if is_hub_dataset(source.path):
            continue
        pattern = _absolute_pattern(source.path)
        found = [path for path in written if _takes_in(pattern, path.parts)]
        if pattern == _absolute_pattern(str(run / SAMPLES)):
            found.append(run / SAMPLES)
        if found:
            raise SettingError(
                f"{key}.path",
                f"{key} is {source.path}, which would take in files that the run writes, such as {found[0]}. "
                "Choose an output outside of it, or name the data's own folder or files.",
            )


def _absolute_pattern(path: str) -> tuple[str, ...]:
    """A source's path as the parts of a glob, with links resolved up to its first wildcard."""
    place = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    parts = Path(place).parts
    wildcards = [] if os.path.lexists(place) else [n for n, part in enumerate(parts) if glob.has_magic(part)]
    fixed = wildcards[0] if wildcards else len(parts)
    return (*map(glob.escape, Path(os.path.realpath(Path(*parts[:fixed]))).parts), *parts[fixed:])


def _takes_in(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the pattern matches the file or a folder above it. Hidden names match only if spelled out."""
    if not pattern or not path:
        return not pattern and not any(part.startswith(".") for part in path)
    is_hidden = path[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _takes_in(pattern[1:], path) or (not is_hidden and _takes_in(pattern, path[1:]))
    return not is_hidden and fnmatchcase(path[0], pattern[0]) and _takes_in(pattern[1:], path[1:])


def _check_places(recipe: Recipe) -> None:
    """The run needs these at every start, so they cannot lie where it replaces or deletes files."""
    run = Path(recipe.output).resolve()
    places = {"data.cache": recipe.data.cache, "parallel.nvme_path": recipe.parallel.nvme_path}
    for key, place in places.items():
        if place and _real(place).is_relative_to((run / FINAL).resolve()):
            raise SettingError(key, f"{key} is {place}, where the run puts its model. Choose another folder.")
    if recipe.distill:
        teacher = _real(recipe.distill.teacher)
        is_own = teacher.parent == (run / store.CHECKPOINTS).resolve() and teacher.name.startswith("step-")
        is_rotated = is_own and not (teacher / store.MILESTONE).exists()
        if is_rotated or teacher in (run, (run / FINAL).resolve()):
            raise SettingError(
                "distill.teacher",
                f"distill.teacher is {recipe.distill.teacher}, which this run would replace. "
                "Choose another output, or export the teacher to a folder of its own.",
            )


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
