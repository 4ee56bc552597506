"""Whether this node can read a recipe's data and write its output, with room to spare."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.data.cache import cache_folder
from launcher.data.corpus import estimate_text_bytes, keyed_sources, needs_tokenizer
from launcher.data.files import is_hub_dataset, list_files
from launcher.data.prepare import USUAL_BYTES_PER_TOKEN
from launcher.data.selection import select_files
from launcher.doctor.findings import Finding
from launcher.errors import InputError, PretrainError
from launcher.plan.subject import shape_of
from launcher.recipe.pace import Pace
from launcher.recipe.schema import Recipe
from launcher.train.resume import with_own_tokens

_CHECKPOINT_BYTES = 12
"""For each parameter: the fp32 master and Adam's two moments."""
_EXPORT_BYTES = 4


def nearest_folder(path: Path) -> Path:
    """The doctor makes no folders, so it examines the one in which they would be made."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.isdir(each))  # noqa: PTH112


def check_data(recipe: Recipe) -> tuple[list[Finding], dict[str, str]]:
    """Also what other nodes must see alike."""
    findings, alike, recipe = [], {}, with_own_tokens(recipe)
    for key, source in keyed_sources(recipe.data).items():
        if is_hub_dataset(source.path):
            remedy = "Run `pretrain prepare` first, on a machine that reaches the hub."
            findings.append(Finding.warn(key, f"{source.path} is on the hub, which was not asked", remedy))
            continue
        try:
            # Today's rules do not choose the files of a source that an earlier release read.
            files = list_files(source.path, key) if source.cached_tokens else select_files(key, source).files
            for file in files:
                file.path.open("rb").close()
        except (PretrainError, OSError) as error:
            findings.append(Finding.fail(key, str(error), "Mount it on every node, or correct the path."))
        else:
            alike[key] = f"{sum(file.size_bytes for file in files):,} bytes in {len(files)} file(s)"
            findings.append(Finding.ok(key, alike[key]))
    with suppress(PretrainError):  # A source that cannot be read is named above.
        if needs_tokenizer(recipe.data):
            cache = cache_folder(recipe.data.cache)
            findings.append(
                _check_folder("data.cache", cache, _cache_bytes_needed(recipe, cache), "set max_tokens")
            )
    return findings, alike


def check_output(recipe: Recipe, marker: Path | None) -> Iterator[Finding]:
    """`marker` is a file that the first node has just put beside the output."""
    run = Path(recipe.output)
    yield _check_folder("output", run, _bytes_needed(recipe), "lower checkpoint.keep_last, raise keep_every")
    if marker and not marker.exists():
        yield Finding.fail(
            "output",
            f"{marker.parent} is not the folder that the other nodes see",
            "Checkpoints need a file system that all nodes share. Set output to a folder on one.",
        )


def _bytes_needed(recipe: Recipe) -> int:
    try:
        parameters = shape_of(recipe, read_tokenizer=False).parameters
    except InputError:
        return 0
    # A new checkpoint is whole before an old one goes.
    copies = max(recipe.checkpoint.keep_last, 1) + recipe.checkpoint.keep_best + 1
    if every := recipe.checkpoint.keep_every:
        copies += _steps(recipe) // every
    held = 0
    with suppress(OSError):
        held = sum(shard.stat().st_size for shard in Path(recipe.output).glob("checkpoints/step-*/*"))
    return max(
        parameters * (copies * _CHECKPOINT_BYTES + _EXPORT_BYTES) - held, parameters * _CHECKPOINT_BYTES
    )


def _steps(recipe: Recipe) -> int:
    """0 for a run in epochs, whose length only the tokens can tell."""
    train = recipe.train
    return train.steps or Pace.of(train, recipe.data.seq_len).steps_to_reach(train.tokens or 0, 0)


def _cache_bytes_needed(recipe: Recipe, cache: Path) -> int:
    """A low estimate: two bytes to a token, and all that the cache holds is taken to be this recipe's."""
    with suppress(PretrainError, OSError):
        held = sum(part.stat().st_size for part in cache.glob("tokens/*/*/part-*.bin"))
        return max(2 * estimate_text_bytes(recipe.data, ask_hub=False) // USUAL_BYTES_PER_TOKEN - held, 0)
    return 0


def _check_folder(key: str, path: Path, needed_bytes: int, to_need_less: str) -> Finding:
    folder = nearest_folder(path)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        detail = f"{folder} cannot be written: {error.strerror}"
        return Finding.fail(
            key, detail, f"Check its permissions and its disk, or set {key} to another folder."
        )
    free_bytes = shutil.disk_usage(folder).free
    detail = f"{folder} has {free_bytes / 2**30:,.0f} GiB free"
    detail += f", and the run needs {needed_bytes / 2**30:,.2f} GiB" if needed_bytes else ""
    if free_bytes < 1.2 * needed_bytes:
        remedy = f"Free some space, {to_need_less}, or set {key} to a larger disk."
        return (Finding.fail if free_bytes < needed_bytes else Finding.warn)(key, detail, remedy)
    return Finding.ok(key, detail)
