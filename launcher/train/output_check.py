"""Check that a run may write to its output folder.

The output may be any folder, such as a project's own. An external file is one that the run did not write.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import FINAL, check_replaceable
from launcher.checkpoint.manifest import MANIFEST
from launcher.core import files
from launcher.core.bucket import is_url
from launcher.core.errors import InputError, SettingError
from launcher.core.files import check_can_be_folder, is_external
from launcher.core.lock import SUPERVISOR_LOCK
from launcher.data.readers.bucket_paths import would_match
from launcher.data.readers.files import is_hub_dataset
from launcher.monitor.expert_loads import EXPERT_LOADS
from launcher.monitor.results import CURVES, README, REPORT, is_someones_readme
from launcher.monitor.summary import SUMMARY
from launcher.monitor.timeline import EVENTS, METRICS, SAMPLES, SYSTEM, TIMELINE, read_timeline
from launcher.recipe.hf_config import CONFIG_FILE
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, LoadedRecipe, is_as_dumped
from launcher.recipe.schema import Recipe
from launcher.train.output import as_written, is_resolved, recipe_text

_CHARTS = re.compile(r"loss(_by_epoch)?|lr|grad_norm|tokens_per_s|memory|accuracy|bits_per_byte|.*_by_source")
_ALWAYS_WRITTEN = (
    *(METRICS, TIMELINE, SUMMARY, RESOLVED_FILE, README, "logs/rank-00000.log", f"{FINAL}/{CONFIG_FILE}"),
    f"{store.CHECKPOINTS}/step-000001/{MANIFEST}",
)


def check_output(loaded: LoadedRecipe) -> None:
    """Refuse an output where the run would overwrite external files, or its own inputs. Writes nothing."""
    recipe, run = loaded.recipe, Path(loaded.recipe.output)
    try:
        for name in ("", store.CHECKPOINTS, "logs", SUPERVISOR_LOCK):
            check_can_be_folder(run / name)
        check_replaceable(run / FINAL, ())
    except InputError as error:
        raise SettingError("output", f"output is {run}. {error}") from None
    has_started = _has_started(run)
    external = [*_external_recipes(loaded), *_external_records(recipe, has_started=has_started)]
    if not has_started:
        external += _external_in_new_run(recipe)
    if external:
        names = ", ".join(map(str, external[:8])) + (" and more" if len(external) > 8 else "")
        raise SettingError(
            "output",
            f"output is {run}, where the run would overwrite {names}, which it did not write. "
            "Choose another output, or move those files away.",
        )
    check_not_in_sources(recipe, [*_ALWAYS_WRITTEN, REPORT] if recipe.log.report else _ALWAYS_WRITTEN)
    _check_input_paths(recipe)


def check_not_in_sources(recipe: Recipe, names: Sequence[str]) -> None:
    """Refuse a data source that matches the run's own files, since it would change at the next start."""
    run = Path(recipe.output).resolve()
    written = [run / name for name in names if name != README or not is_someones_readme(run)]
    for key, source in recipe.data.keyed_sources().items():
        if is_hub_dataset(source.path):
            continue
        if is_url(source.path):
            _check_not_in_bucket_source(recipe, key, source.path, names)
            continue
        pattern = _absolute_pattern(source.path)
        found = [path for path in written if _matches(pattern, path.parts)]
        if pattern == _absolute_pattern(str(run / SAMPLES)):
            found.append(run / SAMPLES)
        if found:
            raise SettingError(
                f"{key}.path",
                f"{key} is {source.path}, which would take in files that the run writes, such as {found[0]}. "
                "Choose an output outside of it, or name the data's own folder or files.",
            )


def _check_not_in_bucket_source(recipe: Recipe, key: str, url: str, names: Sequence[str]) -> None:
    written = {"checkpoint.remote": (recipe.checkpoint.remote, names)}
    written["data.cache"] = recipe.data.cache, ["v1/files/a-0.json", "v1/tokens/a/b/part-00000-c.bin"]
    for setting, (place, own) in written.items():
        if place and any(would_match(url, f"{place.rstrip('/')}/{name}") for name in own):
            raise SettingError(
                f"{key}.path",
                f"{key} is {url}, which would take in objects that the run writes in {place}. "
                f"Set {setting} to a place outside of it, or name the data's own prefix or objects.",
            )


def _has_recipes(run: Path) -> bool:
    """Whether the run has written both its original and its resolved recipe there."""
    return (run / ORIGINAL_FILE).is_file() and is_as_dumped(recipe_text(run / RESOLVED_FILE) or "")


def _external_recipes(loaded: LoadedRecipe) -> list[Path]:
    """List the external files that have the recipes' names, and that would be overwritten without a copy."""
    run = Path(loaded.recipe.output)
    paths = [run / RESOLVED_FILE, run / ORIGINAL_FILE]
    # A queued job is not refused for an edit that was made while it waited. `write_recipes` keeps that.
    if is_resolved(loaded) or _has_recipes(run) or store.ever_committed(run) or read_timeline(run):
        return [path for path in paths if path.is_dir()]
    return [path for path in paths if path.exists() and recipe_text(path) != as_written(loaded)]


def _external_records(recipe: Recipe, *, has_started: bool) -> list[Path]:
    """List external files with the names of the run's records. One may appear between any two starts."""
    run = Path(recipe.output)
    records = {
        run / METRICS: files.STEPS if has_started else files.METRICS,
        run / SAMPLES: files.SAMPLES,
        run / TIMELINE: files.TIMELINE,
        run / EVENTS: files.EVENTS,
        run / SUMMARY: files.SUMMARY,
    }
    if recipe.model.moe:
        records[run / EXPERT_LOADS] = files.EXPERT_LOADS
    if recipe.log.system_every_s:
        records[run / SYSTEM] = files.READINGS
    if recipe.log.report:
        records[run / REPORT] = files.REPORT
        charts = (path for path in sorted(run.glob(f"{CURVES}/*.png")) if _CHARTS.fullmatch(path.stem))
        records |= dict.fromkeys(charts, files.CHART)
    return [path for path, signature in records.items() if is_external(path, signature)]


def _has_started(run: Path) -> bool:
    """Whether a run has started here. Its first write is to the supervisor's events or the timeline."""
    logs = {run / EVENTS: files.EVENTS, run / TIMELINE: files.TIMELINE}
    has_line = any(path.is_file() and not is_external(path, signature) for path, signature in logs.items())
    has_shards = any(run.glob(f"{store.NODE_PREFIX}*"))
    return has_line or has_shards or _has_recipes(run) or bool(store.ever_committed(run))


def _external_in_new_run(recipe: Recipe) -> Iterator[Path]:
    run, log = Path(recipe.output), recipe.log
    logs = sorted(run.glob("logs/rank-[0-9][0-9][0-9][0-9][0-9].log"))
    yield from (path for path in logs if is_external(path, files.LOG))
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


def _absolute_pattern(path: str) -> tuple[str, ...]:
    """Split a source's path into the parts of a glob, with links resolved up to its first wildcard."""
    location = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    parts = Path(location).parts
    is_glob = not os.path.lexists(location)
    fixed = next((n for n, part in enumerate(parts) if is_glob and glob.has_magic(part)), len(parts))
    return (*map(glob.escape, Path(os.path.realpath(Path(*parts[:fixed]))).parts), *parts[fixed:])


def _matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the pattern matches the file or a folder above it. Hidden names match only if spelled out."""
    if not pattern or not path:
        return not pattern and not any(part.startswith(".") for part in path)
    is_hidden = path[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:], path) or (not is_hidden and _matches(pattern, path[1:]))
    return not is_hidden and fnmatchcase(path[0], pattern[0]) and _matches(pattern[1:], path[1:])


def _check_input_paths(recipe: Recipe) -> None:
    """Refuse a cache, swap folder or teacher that lies where the run replaces or deletes files."""
    run = Path(recipe.output).resolve()
    places = {"data.cache": recipe.data.cache, "parallel.nvme_path": recipe.parallel.nvme_path}
    for key, location in places.items():
        if location and _real(location).is_relative_to((run / FINAL).resolve()):
            raise SettingError(
                key, f"{key} is {location}, where the run puts its model. Choose another folder."
            )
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
