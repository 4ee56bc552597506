"""The record of files that are being written to a checkpoint's folder, or deleted from it.

A file is deleted only if the journal names it and the manifest does not. That one rule cleans up
after a killed save, a killed deletion and a replaced checkpoint, and spares whatever else is there.
It also tells an unfinished checkpoint, which has a journal, from one that has lost its manifest.
"""

import os
from pathlib import Path

from pydantic import BaseModel, JsonValue, ValidationError

from launcher.checkpoint.files import (
    FileName,
    compact_json,
    read_small,
    remove_file,
    remove_if_empty,
    sync_folder,
    write_new,
)
from launcher.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, TOKENIZER, ShardName, read_manifest

JOURNAL = "unfinished.json"
MANIFEST_DRAFT = "manifest.json.draft"


class _Journal(BaseModel):
    """The keys are the manifest's, so a renamed manifest is a journal: deleting needs no free space."""

    files: dict[ShardName, JsonValue] = {}
    extra_files: dict[FileName, JsonValue] = {}


def is_unfinished(folder: Path) -> bool:
    return (folder / JOURNAL).is_file()


def begin(folder: Path, shards: list[str], extra_files: list[str]) -> None:
    """Record the files that will be ours to delete, before any of them is created."""
    names = {"files": dict.fromkeys(shards), "extra_files": dict.fromkeys(extra_files)}
    write_new(folder / JOURNAL, compact_json(names))
    sync_folder(folder)


def uncommit(folder: Path) -> None:
    """In one step, make a checkpoint cease to be one and mark its files for `sweep`."""
    (folder / MANIFEST).replace(folder / JOURNAL)


def sweep(folder: Path) -> None:
    """Delete what the journal names and the manifest does not, then the journal."""
    if folder.is_symlink() or not is_unfinished(folder):
        return
    # A power cut must not bring back a manifest whose files are gone.
    sync_folder(folder)
    try:
        journal = _Journal.model_validate_json(read_small(folder / JOURNAL, MAX_MANIFEST_BYTES))
    except ValidationError:
        journal = _Journal()  # Cut short itself, so nothing was written after it.
    kept = read_manifest(folder) if os.path.lexists(folder / MANIFEST) else _Journal()
    for name in sorted(journal.files.keys() - kept.files.keys()):
        remove_file(folder / name)
    if not (folder / TOKENIZER).is_symlink():
        for name in sorted(journal.extra_files.keys() - kept.extra_files.keys()):
            remove_file(folder / TOKENIZER / name)
        remove_if_empty(folder / TOKENIZER)
    remove_file(folder / MANIFEST_DRAFT)
    sync_folder(folder)
    remove_file(folder / JOURNAL)
    remove_if_empty(folder)
