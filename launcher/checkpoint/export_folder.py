"""Puts an export in place, so that it never looks complete before it is, and only our files are replaced."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from launcher.checkpoint.files import (
    DamagedCheckpoint,
    FileName,
    make_folder,
    read_small,
    remove_file,
    remove_if_empty,
    sync_folder,
    write_new,
    writing,
)
from launcher.checkpoint.hf_import import SINGLE_FILE
from launcher.checkpoint.lock import lock_run
from launcher.errors import InputError
from launcher.recipe.hf_config import CONFIG_FILE

RECORD = "pretrain-export.json"
_RECORD_DRAFT = "pretrain-export.draft"
_WORK = ".exporting"
_SCRATCH = ".scratch"


class Record(BaseModel):
    """Marks a folder as our export, and says which of its files are ours."""

    checkpoint: str | None
    """The manifest's checksum. None while the files are being replaced."""
    step: int
    dtype: str
    files: dict[FileName, int]
    """Sizes in bytes."""

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def read_record(folder: Path) -> Record | None:
    try:
        return Record.model_validate_json(read_small(folder / RECORD, 16 << 20))
    except (DamagedCheckpoint, ValidationError):
        return None


@contextmanager
def staged(out: Path, record: Record) -> Iterator[Path]:
    """Yield a folder in which to write the record's files, and then move them to `out`."""
    out = out.resolve()
    with writing(out):
        _check_replaceable(out, record)
        beside = out.with_name(f".{out.name}{_WORK}") if out.name else out
        # An existing folder may be a mount point, or the only place where we may write.
        work = out / _WORK if out.exists() else beside
        try:
            with lock_run(work) as lock:
                stage = work / "model"
                _clear(stage)
                try:
                    make_folder(stage)
                    write_new(stage / RECORD, record.encode())
                    yield stage
                    sync_folder(stage)
                    lock.check()
                    _install(stage, out, record)
                finally:
                    _clear(stage, record)
        finally:
            with suppress(OSError):
                remove_if_empty(work)
        if work != beside and beside.is_dir():
            # Left by a killed export, from before `out` existed.
            with suppress(OSError, InputError):
                with lock_run(beside):
                    _clear(beside / "model")
                remove_if_empty(beside)


@contextmanager
def scratch(stage: Path) -> Iterator[Path]:
    """A folder for another program to write in. All that it leaves there is deleted."""
    try:
        yield stage / _SCRATCH
    finally:
        shutil.rmtree(stage / _SCRATCH, ignore_errors=True)


def adopt(stage: Path, record: Record, paths: list[Path]) -> None:
    """Add files to a staged export. The record names them before they move, so a kill strands none."""
    record.files.update({path.name: path.stat().st_size for path in paths})
    write_new(stage / _RECORD_DRAFT, record.encode())
    (stage / _RECORD_DRAFT).replace(stage / RECORD)
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        path.replace(stage / path.name)


def _check_replaceable(out: Path, record: Record) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is not a folder. Export to a new or empty folder.")
    earlier = read_record(out)
    present = {path.name for path in out.iterdir()} - {_WORK}
    if earlier is None and present:
        raise InputError(
            f"{out} is not empty, and is not an export of ours. Export to a new or empty folder."
        )
    # transformers would load a single file in preference to our shards.
    for name in sorted(present & {*record.files, SINGLE_FILE}):
        if earlier is None or name not in earlier.files or (out / name).is_symlink() or (out / name).is_dir():
            raise InputError(
                f"{out / name} is not from an export, and would clash with this one. Move it away."
            )


def _clear(stage: Path, record: Record | None = None) -> None:
    if stage.is_symlink():
        raise InputError(
            f"{stage} is a symbolic link, where the export wants a folder of its own. Remove it."
        )
    record = record or read_record(stage)
    shutil.rmtree(stage / _SCRATCH, ignore_errors=True)
    for name in (*(record.files if record else ()), _RECORD_DRAFT, RECORD):
        remove_file(stage / name)
    remove_if_empty(stage)


def _install(stage: Path, out: Path, record: Record) -> None:
    if not os.path.lexists(out):
        stage.rename(out)
        sync_folder(out.parent)
        return
    _check_replaceable(out, record)
    earlier = read_record(out)
    replaced = earlier.files if earlier else {}
    unfinished = record.model_copy(update={"checkpoint": None, "files": replaced | record.files})
    write_new(stage / _RECORD_DRAFT, unfinished.encode())
    (stage / _RECORD_DRAFT).replace(out / RECORD)
    # transformers loads nothing without the config, so it goes first and comes back last.
    if CONFIG_FILE in replaced:
        remove_file(out / CONFIG_FILE)
    sync_folder(out)
    for name in replaced:
        remove_file(out / name)
    for name in sorted(record.files.keys() - {CONFIG_FILE}):
        (stage / name).replace(out / name)
    sync_folder(out)
    for name in (CONFIG_FILE, RECORD):
        (stage / name).replace(out / name)
    sync_folder(out)
