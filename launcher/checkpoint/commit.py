"""The steps of a save that rank 0 takes alone, before and after the ranks write their shards."""

import itertools
import os
import time
from collections.abc import Mapping
from pathlib import Path

from launcher.checkpoint import journal, store
from launcher.checkpoint.files import DamagedCheckpoint, make_folder, sync_folder, write_new, writing
from launcher.checkpoint.index import coverage_problem
from launcher.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER,
    ExtraFile,
    Manifest,
    RunState,
    ShardFile,
    check_files,
    read_extra_files,
    read_manifest,
)
from launcher.errors import PretrainError
from launcher.slices import WEIGHT, Shape

VISIBLE_WITHIN_S = 60.0
"""NFS may show a folder's old content for this long."""


def shard_name(rank: int, generation: int) -> str:
    """Saving a step again takes new names, so that the earlier save stays whole until the commit."""
    return f"rank-{rank:05d}{f'.{generation}' if generation else ''}.safetensors"


def prepare_folder(run: Path, step: int, ranks: int, extra_files: Mapping[str, bytes]) -> int:
    """Make the folder ready for shards, and return the generation that names them."""
    folder = store.step_folder(run, step)
    with writing(folder):
        store.sweep_leftovers(run)
        earlier = _earlier_save(folder)
        if earlier:  # Its manifest, which is about to be replaced, may be the only record of `keep_every`.
            store.mark_milestones(run, store.whole_checkpoints(run))
        make_folder(folder)
        taken = {path.name for path in folder.iterdir()}
        generation = next(
            n for n in itertools.count() if taken.isdisjoint(shard_name(rank, n) for rank in range(ranks))
        )
        shards = [shard_name(rank, generation) for rank in range(ranks)]
        journal.begin(folder, [*shards, *(earlier.files if earlier else ())], list(extra_files))
        if lacking := [name for name in extra_files if not earlier or name not in earlier.extra_files]:
            make_folder(folder / TOKENIZER)
            for name in lacking:
                write_new(folder / TOKENIZER / name, extra_files[name])
            sync_folder(folder / TOKENIZER)
    return generation


def _earlier_save(folder: Path) -> Manifest | None:
    """The whole checkpoint that this save replaces. Anything else in the way is set aside."""
    if not os.path.lexists(folder):
        return None
    try:
        earlier = store.read_whole(folder)
    except DamagedCheckpoint:
        ours = (TOKENIZER, journal.JOURNAL, journal.MANIFEST_DRAFT)
        in_the_way = store.was_committed(folder) or any(os.path.lexists(folder / name) for name in ours)
        if in_the_way or folder.is_symlink() or not folder.is_dir():
            store.set_aside(folder)
        return None
    if folder.is_symlink():
        raise PretrainError(f"{folder} links to a checkpoint elsewhere. Remove the link to save this step.")
    return earlier


def inherited_files(folder: Path, tokenizer: str | None) -> dict[str, bytes]:
    """The extra files of a step that is saved again, as after a rollback. They stay as they are.

    They may be spelled otherwise than ours, by another release of a library or with another chat template.
    """
    if not (folder / MANIFEST).exists():
        return {}
    earlier = read_manifest(folder)
    if earlier.tokenizer not in (None, tokenizer):
        raise PretrainError(f"{folder} was saved with another tokenizer. Move it away to save this step.")
    return read_extra_files(folder, earlier)


def build_manifest(
    state: RunState,
    tensors: Mapping[str, Shape],
    files: dict[str, ShardFile],
    extra_files: Mapping[str, bytes],
) -> Manifest:
    """Raises unless the shards hold every element of every kind exactly once."""
    holdings = [holding for file in files.values() for holding in file.holds]
    kinds = tuple(dict.fromkeys([WEIGHT, *(kind for holding in holdings for kind in holding.kinds)]))
    if problem := coverage_problem(tensors, kinds, holdings):
        raise PretrainError(
            f"The ranks' slices do not make up the model: {problem}. "
            "This is a fault in the engine: please report it, and try another layout."
        )
    return Manifest(
        **{field: getattr(state, field) for field in RunState.model_fields},
        tensors=dict(tensors),
        kinds=kinds,
        files=files,
        extra_files={name: ExtraFile.of(content) for name, content in extra_files.items()},
    )


def check_visible(folder: Path, manifest: Manifest) -> None:
    """Raise unless this rank can see every shard that the others wrote."""
    deadline = time.monotonic() + VISIBLE_WITHIN_S
    while True:
        try:
            return check_files(folder, manifest)
        except DamagedCheckpoint as error:
            if time.monotonic() >= deadline:
                raise PretrainError(
                    f"Rank 0 cannot see {error.path} as it was written: {error.problem}. "
                    "Set `output` to a folder on a file system that all nodes share."
                ) from error
        time.sleep(0.5)


def write_draft(folder: Path, manifest: Manifest) -> None:
    with writing(folder / MANIFEST):
        write_new(folder / journal.MANIFEST_DRAFT, manifest.encode())
        sync_folder(folder)


def publish(folder: Path) -> None:
    """The commit."""
    with writing(folder / MANIFEST):
        (folder / journal.MANIFEST_DRAFT).replace(folder / MANIFEST)
        sync_folder(folder)
