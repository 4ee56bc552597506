"""List the files that a source's path matches. `selection` decides which of them are its data."""

from __future__ import annotations

import functools
import glob
import itertools
import os
import re
import stat
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import PASSING_ERRNOS, InputError, PassingError, PretrainError, SettingError

BUILTIN_PYTHON = "builtin:python"
HUB_PREFIX = "hf://datasets/"

_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_DATA_SUFFIXES = {".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"}
_DATA_SUFFIXES |= {".npy", ".bin", ".idx", ".zip", ".tar"}
# Tests, installed packages, and the files in which a build records the paths of its machine.
_NOT_LIBRARY = re.compile(
    r"tests?|idle_test|\w+-packages|__pycache__|config-.*|_sysconfig.*|sitecustomize.py"
)


@dataclass(frozen=True)
class File:
    """A file as it was when it was listed."""

    path: Path
    size_bytes: int
    modified_ns: int
    changed_ns: int
    """The inode's change time, which tools such as `cp -p` cannot set back."""
    inode: tuple[int, int] = field(default=(0, 0), compare=False)
    """The device and the inode's number."""

    @classmethod
    def of(cls, path: Path) -> File:
        status = _status(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file. Save its content to one, and use that.")
        inode = status.st_dev, status.st_ino
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, inode)

    @property
    def identity(self) -> object:
        """The same for all links to one file. Some FUSE mounts have no inode numbers, or repeat them."""
        return (self.inode, self.size_bytes, self.modified_ns) if self.inode[1] else self.path.resolve()

    def check_unchanged(self) -> None:
        now = _status(self.path)
        # Not the change time: a `chmod` or a new hard link is no reason to stop a run.
        if (now.st_size, now.st_mtime_ns) != (self.size_bytes, self.modified_ns):
            # The next start reads it through, and refuses it only if its content is new.
            raise PassingError(
                f"{self.path} changed while it was in use. Start again once nothing writes to it."
            )


def is_hub_dataset(path: str) -> bool:
    """Whether a path has the form owner/name, and nothing suggests that a local one was meant."""
    if path.startswith(HUB_PREFIX):
        return True
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        return False
    return not (Path(path).parent.is_dir() or suffix_of(path) in _DATA_SUFFIXES or uncompressed(path) != path)


def list_files(path: str, key: str) -> list[File]:
    """All files that a local path matches, in the order of their names. `key` is the recipe key of `path`."""
    if path == BUILTIN_PYTHON:
        return _distinct(_standard_library())
    if path.startswith("builtin:"):
        raise SettingError(key, f"{key} is {path}, but the only built-in source is {BUILTIN_PYTHON}.")

    place = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    # A name that exists is never a pattern, even if it has brackets in it.
    matches = [Path(place)] if path and os.path.lexists(place) else _glob(place)
    if not matches and os.path.lexists(f"{place}.idx"):
        # Megatron names a pair of files by their common prefix.
        matches = [Path(f"{place}.idx")]
    if not matches:
        raise SettingError(
            key,
            f"{key} is {path!r}, but no file or folder matches that (the working folder is {Path.cwd()}). "
            f"Correct the path, or name a hub dataset as {HUB_PREFIX}OWNER/NAME.",
        )
    try:
        matches = [match.absolute() for match in matches]
        paths = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
        return _distinct(map(_ids_for_index, paths))
    except InputError as error:
        raise SettingError(key, str(error)) from None


def root_of(path: str) -> Path:
    """The file or folder that a path names. For a glob, the folder above its first wildcard."""
    place = Path(os.path.expanduser(path))  # noqa: PTH111
    if not os.path.lexists(place):
        place = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), place.parts))
    return place.absolute()


def suffix_of(path: Path | str) -> str:
    """In lower case, and after taking off that of a compression."""
    # Not pathlib, which is several times slower, and a source may have millions of files.
    stem, dot, suffix = uncompressed(str(path)).rpartition("/")[2].rpartition(".")
    return dot + suffix.lower() if stem else ""


def uncompressed(name: str) -> str:
    """The name without the suffix of a compression."""
    return name.rpartition(".")[0] if name.lower().endswith(_COMPRESSIONS) else name


def _ids_for_index(path: Path) -> Path:
    is_megatron = path.suffix == ".idx" and path.with_suffix(".bin").exists()
    return path.with_suffix(".bin") if is_megatron else path


def _glob(pattern: str) -> list[Path]:
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207 (it may be absolute)


def _walk(folder: Path) -> list[Path]:
    """A folder's files at any depth, except hidden ones."""

    def refuse(error: OSError) -> None:
        if error.errno in PASSING_ERRNOS:
            raise unreadable(Path(error.filename), error)
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    paths = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if name[0] != "."
            and name != "__pycache__"
            and os.path.realpath(Path(parent, name)) not in visited
        ]
        paths += [Path(parent, name) for name in names if name[0] != "."]
    return paths


def _standard_library() -> list[Path]:
    paths = []
    for parent, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if not _NOT_LIBRARY.fullmatch(name)]
        paths += [Path(parent, n) for n in names if n.endswith(".py") and not _NOT_LIBRARY.fullmatch(n)]
    return paths


def _distinct(paths: Iterable[Path]) -> list[File]:
    """Sorted, and each once: `**` matches a folder and what is in it, and a link gives a folder two names."""
    real_folder = functools.cache(os.path.realpath)
    first: dict[tuple[str, str], Path] = {}
    for path in sorted(paths, key=lambda path: path.parts):
        first.setdefault((real_folder(path.parent), path.name), path)
    return [File.of(path) for path in first.values()]


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        if os.path.islink(path) and "annex/objects/" in str(path.readlink()):  # noqa: PTH114 (it never raises)
            raise InputError(
                f"{path} is a git-annex link, and its content is missing. Fetch it with `git annex get`."
            ) from None
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> PretrainError:
    if error.errno in PASSING_ERRNOS:
        return PassingError(f"Cannot read {path}: {error.strerror}. Check its file system, and try again.")
    return InputError(f"Cannot read {path}: {error.strerror or error}. Restore it, or leave it out.")
