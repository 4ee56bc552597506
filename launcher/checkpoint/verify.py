"""Verify a checkpoint in full: every byte matches its checksum, and every element is stored once."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from launcher.checkpoint import store
from launcher.checkpoint.fetch import (
    as_folder,
    checked_url,
    fetch,
    listed_steps,
    manifest_at,
    no_checkpoint_error,
    step_url,
)
from launcher.checkpoint.manifest import (
    ELEMENT_BYTES,
    MANIFEST,
    Manifest,
    Span,
    coverage_problem,
    first_mismatch,
    number_tensors,
    read_extra_files,
    read_manifest,
    remote_of,
    spans_of,
)
from launcher.checkpoint.shard import MAX_PIECE_BYTES, open_shard
from launcher.core import bucket
from launcher.core.errors import InputError
from launcher.core.files import DamagedCheckpoint
from launcher.core.slices import Box
from launcher.core.stand_ins import stand_in_for


def verify_index(folder: Path, manifest: Manifest) -> None:
    kinds = {name: manifest.kinds_of(name) for name in manifest.tensors}
    if problem := coverage_problem(manifest.tensors, kinds, manifest.holdings):
        raise DamagedCheckpoint(folder / MANIFEST, problem)


def verify_shard(folder: Path, manifest: Manifest, file: str, *, prefer_bucket: bool = False) -> None:
    """Check each piece's checksum, and that the pieces cover what the index lists for this shard."""
    path, saved = folder / file, manifest.files[file]
    numbers = number_tensors(manifest.tensors)
    scratch = np.empty(MAX_PIECE_BYTES // ELEMENT_BYTES, np.float32)
    found: defaultdict[str, list[Box]] = defaultdict(list)
    with closing(open_shard(path, saved, prefer_bucket=prefer_bucket)) as shard:
        for (name, kind), pieces in shard.read_header().items():
            if name not in numbers or kind not in manifest.kinds_of(name):
                raise DamagedCheckpoint(path, f"it holds {name} ({kind}), which the manifest does not list")
            for piece in pieces:
                shard.read_piece(piece, scratch[: piece.box.numel], f"{name} ({kind})")
                found[kind].append(Span(numbers[name], 1, piece.box.offset, piece.box.shape).stacked)
    for kind in manifest.kinds:
        if mismatch := first_mismatch(found[kind], (span.stacked for span in spans_of(saved.holds, kind))):
            number, *element = mismatch.element
            raise DamagedCheckpoint(
                path, f"element {element} of {list(numbers)[number]} ({kind}) {mismatch.problem}"
            )


def find_damage(folder: Path, manifest: Manifest) -> list[DamagedCheckpoint]:
    """List every damaged file of a checkpoint, so that all can be restored at once."""
    damage = []

    def attempt(check: Callable[..., object], *arguments: str) -> None:
        try:
            check(folder, manifest, *arguments)
        except DamagedCheckpoint as error:
            damage.append(error)

    attempt(verify_index)
    attempt(read_extra_files)
    for file in manifest.files:
        attempt(verify_shard, file)
    return damage


def describe(manifest: Manifest) -> list[str]:
    position, size = manifest.position, sum(file.size for file in manifest.files.values())
    loss = "" if manifest.eval_loss is None else f", validation loss {manifest.eval_loss:.4f}"
    kinds, ranks = ", ".join(manifest.kinds), len(manifest.files)
    return [
        f"step {position.step:,}, {position.tokens:,} tokens{loss}",
        f"{manifest.parameters:,} parameters in {len(manifest.tensors):,} tensors: {kinds}",
        f"{size / 2**20:,.1f} MiB from {ranks:,} rank(s), format version {manifest.format_version}",
        f"tokenizer: {', '.join(manifest.extra_files) or 'no files'}",
    ]


def _checkpoints(location: str) -> Iterator[tuple[Path, bool]]:
    """Yield each checkpoint's folder, and whether it is one of a run that was named."""
    url = checked_url(location) if bucket.is_url(location) else None
    if url is None or manifest_at(url):
        path = as_folder(location)
        yield from ((folder, folder != path) for folder in store.find_checkpoints(path))
        return
    run, count = stand_in_for(url), 0
    for step in listed_steps(url):
        if fetch(step_url(url, step), folder := store.step_folder(run, step)):
            count += 1
            yield folder, True
            shutil.rmtree(folder)  # Each has a copy of the tokenizer.
    if not count:
        raise no_checkpoint_error(url)


def _is_gone(folder: Path, location: str) -> bool:
    if bucket.is_url(location):
        return manifest_at(remote_of(folder) or location) is None
    return not folder.is_symlink() and not store.was_committed(folder)


def verify(location: str | Path, report: Callable[[str], None]) -> None:
    """Check one checkpoint, or all of a run's. Raises InputError at the end if any cannot be used."""
    location, count, unusable = str(location), 0, []
    for folder, is_of_run in _checkpoints(location):
        lines: list[str] = []
        problems: list[InputError] = []
        try:
            manifest = read_manifest(folder)
            lines = describe(manifest)
            problems.extend(find_damage(folder, manifest))
            if is_of_run and not problems:
                store.read_whole(folder)  # Resuming also requires the folder's name to match its step.
        except InputError as error:
            problems.append(error)
        if problems and is_of_run and _is_gone(folder, location):
            continue  # A running job has just rotated it away.
        count += 1
        report(f"{folder}: {'FAILED' if problems else 'ok'}")
        for line in (*lines, *problems):
            report(f"  {line}")
        if problems:
            unusable.append(folder.name)
    if unusable:
        raise InputError(
            f"{len(unusable)} of {count} checkpoint(s) cannot be used: {', '.join(unusable)}. "
            "Restore damaged files from a copy, or let the run resume from the newest whole checkpoint."
        )
