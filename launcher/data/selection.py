"""Choose a source's data among the files that its path matches, and say what was chosen."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.data.files import BUILTIN_PYTHON, File, list_files, root_of
from launcher.data.folder_splits import Layout, canonical, choose_config, choose_split, find_splits
from launcher.data.formats import Kind
from launcher.data.stand_ins import LARGEST_BYTES, stand_in_problem
from launcher.data.strays import Sieve, check_copies, leave_other_kinds, leave_strays
from launcher.errors import InputError, SettingError
from launcher.recipe.schema import Source

_NAMED_FILES = 8
_CHECKED_FILES = 64
_LEFT_OUT: dict[object, dict[str, list[File]]] = {}


@dataclass(frozen=True)
class Selection:
    root: Path
    files: list[File]
    left: dict[str, list[File]]
    """The files that are left out, by reason."""

    def describe(self, key: str) -> str:
        size = f"{len(self.files):,} file(s), {sum(file.size_bytes for file in self.files):,} bytes"
        lines = [f"{key}: took {size}: {self._names(self.files)}"]
        lines += [
            f"{key}: left {len(files):,} ({reason}): {self._names(files)}"
            for reason, files in self.left.items()
        ]
        return "\n".join(lines)

    def _names(self, files: Sequence[File]) -> str:
        is_long = len(files) > _NAMED_FILES
        shown = [*files[: _NAMED_FILES - 1], files[-1]] if is_long else files
        names = [_printable(os.path.relpath(file.path, self.root)) for file in shown]
        return ", ".join([*names[:-1], "...", names[-1]] if is_long else names)


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def select_files(key: str, source: Source) -> Selection:
    """The files of a local source, in the order of their names. `key` is the source's recipe key."""
    sieve, root = Sieve(list_files(source.path, f"{key}.path")), root_of(source.path)
    if sieve.files and source.path != BUILTIN_PYTHON and root.is_dir():
        try:
            _sift_once(key, source, root, sieve)
        except SettingError as error:
            # What was left out often explains the refusal.
            left = Selection(root, sieve.files, sieve.left).describe(key).splitlines()[1:]
            raise SettingError(error.key, "\n".join([error.message, *left])) from None
    elif sieve.files:
        root = Path(os.path.commonpath([file.path.parent for file in sieve.files]))
        # Named files have no configs or splits, so these only refuse the settings.
        if source.config:
            choose_config(key, source, root, [])
        choose_split(key, source, sieve.files, Layout({}, []))
    if not any(file.size_bytes for file in sieve.files):
        raise SettingError(
            f"{key}.path", f"{key}.path is {source.path!r}, which is empty. Point it at files that hold data."
        )
    if source.format != "text" and source.path != BUILTIN_PYTHON:
        _check_stand_ins(key, sieve.files)
    return Selection(root, sieve.files, sieve.left)


def _sift_once(key: str, source: Source, root: Path, sieve: Sieve) -> None:
    """A start chooses a source's files several times, and that takes much longer than listing them."""
    listing = key, source.model_dump_json(), root, hash(tuple(sieve.files))
    if listing not in _LEFT_OUT:
        _sift(key, source, root, sieve)
        _LEFT_OUT[listing] = sieve.left
    elif left := {file for files in _LEFT_OUT[listing].values() for file in files}:
        sieve.files, sieve.left = [file for file in sieve.files if file not in left], _LEFT_OUT[listing]


def _sift(key: str, source: Source, root: Path, sieve: Sieve) -> None:
    is_folder = root == Path(source.path).expanduser().absolute()
    # `*.md` asks for READMEs too, and `*` no more than the folder does.
    kinds = leave_strays(key, source, sieve, is_glob_of_names=not is_folder and source.path[-1] not in "*/")
    leave_other_kinds(key, source, sieve, kinds)
    if not sieve.files:
        raise SettingError(
            f"{key}.path",
            f"{key}.path is {source.path!r}, which is empty of data. Point it at data, or name the files "
            "that are meant with a glob such as folder/*.log.",
        )
    layout = None
    if is_folder or source.config:
        files, layout = choose_config(key, source, root, sieve.files)
        in_config = set(files)
        sieve.leave("not in the config", lambda file: file not in in_config)
    layout = layout or find_splits(
        root, {file: Kind.TOKENS if source.dtype else kinds[file] for file in sieve.files}
    )
    chosen = choose_split(key, source, sieve.files, layout)
    for split in sorted({layout.splits.get(file, "") for file in sieve.files if file not in chosen}):
        others = {file for file in sieve.files if file not in chosen and layout.splits.get(file, "") == split}
        sieve.leave(
            f"split {split}" if split else f"not in split {canonical(source.split)}", others.__contains__
        )
    first: dict[object, File] = {}
    sieve.leave(
        "link to a file that is taken", lambda file: first.setdefault(file.identity, file) is not file
    )
    check_copies(key, sieve.files)


def _check_stand_ins(key: str, files: Sequence[File]) -> None:
    """Stand-ins are small, so the smallest files show them early. Readers of text check the rest."""
    small = (file for file in files if file.size_bytes <= LARGEST_BYTES)
    for file in heapq.nsmallest(_CHECKED_FILES, small, key=lambda file: file.size_bytes):
        try:
            problem = stand_in_problem(file)
        except InputError as error:
            raise SettingError(f"{key}.path", str(error)) from None
        if problem:
            raise SettingError(f"{key}.path", f"{file.path} {problem}")
