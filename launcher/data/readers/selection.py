"""Select a source's data files among those that its path matches, by split and config."""

import heapq
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, SkipValidation

from launcher.core.errors import InputError, SettingError
from launcher.data.readers.bucket_paths import BucketPath, Location
from launcher.data.readers.card import card_configs
from launcher.data.readers.files import (
    BUILTIN_PYTHON,
    File,
    common_folder,
    fetch_starts,
    list_files,
    location_of,
    relative_name,
    root_of,
    suffix_of,
    uncompressed,
)
from launcher.data.readers.formats import LARGEST_BYTES, Kind, kind_by_name, placeholder_problem
from launcher.data.readers.strays import (
    CODE,
    FileFilter,
    check_copies,
    exclude_non_data,
    exclude_other_formats,
    printable,
    some_names,
)
from launcher.recipe.sections import Source

TRAIN, ALL = "train", "all"
SCORED_KEY = "data.sources.scored"
"""The key of the data that `pretrain eval` is given, which has no `split` to set."""
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(rf"(?<![^-._= \d/*])({'|'.join(_SPLITS)})(?=(?:data|set)*(?![^-._ \d/*]))", re.IGNORECASE)
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_NUMBERS = re.compile(r"-of-\d+(-[0-9a-f]+)?|[-._ \d]")
# Words that may follow a split's name, as in test_data.jsonl or Megatron's val_text_document.bin.
_FILLERS = re.compile(r"^(data|set|split|dataset|tokens|ids|part|shard|textdocument)+$", re.IGNORECASE)
_MARKUP_SUFFIXES = {".md", ".rst", ".html", ".htm", ".tex"}
_NAMED_FILES = 8
_CHECKED_FILES = 64
_selected: ContextVar[dict[tuple[str, str], "Selection"] | None] = ContextVar("selected", default=None)


class FolderSplits(NamedTuple):
    """The splits of a folder's files."""

    splits: dict[File, str]
    """The split of each file that has one."""
    unclear: list[tuple[list[File], list[File]]]
    """For each folder that mixes them, files without a split and the held-out files beside them."""


class _Entry(NamedTuple):
    """A file or sub-folder whose name contains a split's name."""

    split: str
    before: str
    after: str
    """`before` and `after` are the rest of the name, without numbers, separators or suffix."""
    is_numbered: bool


def canonical(split: str) -> str:
    return _SPLITS.get(split.lower(), split)


def splits_in(path: str) -> set[str]:
    """Return the splits whose names occur in a path."""
    return {canonical(word) for word in _WORD.findall(path)}


def find_splits(root: Location, kinds: Mapping[File, Kind]) -> FolderSplits:
    found = FolderSplits({}, [])
    # A word in a document's name is weaker evidence than one in a table's.
    is_text = set(kinds.values()) == {Kind.TEXT}
    _visit(root, list(kinds), is_text, found)
    return found


def _visit(folder: Location, files: list[File], is_text: bool, found: FolderSplits) -> None:
    depth = len(folder.parts)
    members: dict[str, list[File]] = {}
    for file in files:
        members.setdefault(file.path.parts[depth], []).append(file)
    folders = {name for name, own in members.items() if len(own[0].path.parts) > depth + 1}
    if folders and (folder / "dataset_dict.json").exists():
        splits = {name: name for name in folders if (folder / name / "state.json").exists()}
    else:
        splits = _named_splits(members, folders, is_text)
    if not splits or ({canonical(split) for split in splits.values()} == {TRAIN} and folders):
        for name in sorted(folders):
            _visit(folder / name, members[name], is_text, found)
        for name, split in splits.items():
            found.splits.update({file: split for file in members[name] if file not in found.splits})
        return
    found.splits.update({file: split for name, split in splits.items() for file in members[name]})
    held_out = [file for name, split in splits.items() if canonical(split) != TRAIN for file in members[name]]
    if held_out and (unnamed := [file for name in members if name not in splits for file in members[name]]):
        found.unclear.append((unnamed, held_out))


def _named_splits(members: Mapping[str, list[File]], folders: set[str], is_text: bool) -> dict[str, str]:
    """Map the names in one folder to their splits. Empty unless together they show that it has splits."""
    entries = {name: entry for name in members if (entry := _entry(name, name in folders, is_text))}
    train = [entry for entry in entries.values() if canonical(entry.split) == TRAIN]
    held_out = [entry for entry in entries.values() if canonical(entry.split) != TRAIN]
    is_whole = len(entries) == len(members)
    has_bare = any(not entry.before and not entry.after for entry in held_out)
    has_pair = bool({entry[1:3] for entry in train} & {entry[1:3] for entry in held_out})
    if not held_out:
        has_splits = bool(train)
    elif is_text:
        # In a source tree, train/ and test/ are ordinary folders. A script or two is not a source tree.
        named_bytes = sum(file.size_bytes for name in entries for file in members[name])
        others = (file for name, own in members.items() if name not in entries for file in own)
        is_tree = sum(file.size_bytes for file in others if _is_code_or_markup(file.name)) > named_bytes
        has_several = len({canonical(entry.split) for entry in entries.values()}) > 1
        has_one_stem = len({entry[1:3] for entry in entries.values()}) == 1
        has_splits = (
            (has_several and (has_pair or has_bare or has_one_stem))
            if is_whole
            else (has_pair and not is_tree)
        )
    else:
        stems = {_NUMBERS.sub("", _stem(name, name in folders)) for name in members if name not in entries}
        has_splits = (
            has_bare
            or bool(train)
            or (is_whole and len({canonical(entry.split) for entry in held_out}) > 1)
            or any(not entry.after and (entry.is_numbered or entry.before in stems) for entry in held_out)
        )
    if not has_splits:
        return {}
    # Beside train-00000-of-00001, the same form with any other word is a split too, such as `unsupervised`.
    shards = {name: shard[1] for name in members if (shard := _HUB_SHARD.fullmatch(name))}
    unknown = {name: split for name, split in shards.items() if name not in entries}
    return (unknown if len(unknown) < len(shards) else {}) | {
        name: entry.split for name, entry in entries.items()
    }


def _entry(name: str, is_folder: bool, is_text: bool) -> _Entry | None:
    # The suffix counts: some corpora are named corpus.train and corpus.dev.
    words = list(_WORD.finditer(name))
    if not words or (is_text and not is_folder and _is_code_or_markup(name)):
        return None
    word, stem = words[-1], _stem(name, is_folder)
    if (shard := _HUB_SHARD.fullmatch(name)) and _WORD.match(name):
        return _Entry(shard[1], "", "", True)  # The hub's own names, such as train_sft.
    before, after = name[: word.start()], stem[word.end() :]
    rest = _NUMBERS.sub("", after)
    return _Entry(word[0].lower(), _NUMBERS.sub("", before), _FILLERS.sub("", rest), bool(after) and not rest)


def _stem(name: str, is_folder: bool) -> str:
    return name if is_folder else os.path.splitext(uncompressed(name))[0].lower()  # noqa: PTH122


def _is_code_or_markup(name: str) -> bool:
    return bool(CODE.fullmatch(name)) or suffix_of(name) in _MARKUP_SUFFIXES


def choose_config(
    key: str, source: Source, root: Location, files: list[File]
) -> tuple[list[File], FolderSplits | None]:
    """Return the files of a folder's chosen config, and their splits if the dataset card gives them."""
    cards, default = card_configs(key, root, files)
    folders = _config_folders(root, files, source.config)
    configs = {name: list(splits) for name, splits in cards.items()} or folders
    if not configs and source.config in (None, "default"):
        return files, None
    name = source.config or (next(iter(configs)) if len(configs) == 1 else default)
    if name in cards:
        return configs[name], FolderSplits(cards[name], []) if any(cards[name].values()) else None
    if name in folders:
        return folders[name], None
    listed = ", ".join(list(configs)[:20]) + (", ..." if len(configs) > 20 else "")
    if source.config:
        advice = f"It has: {listed}." if configs else "It has no configs, so remove that."
        raise SettingError(f"{key}.config", f"{key}.config is {name}, which {source.path} lacks. {advice}")
    raise SettingError(
        f"{key}.path",
        f"{source.path} holds several configs, which may repeat each other's text: {listed}. Choose one with "
        f"{key}.config, or take them all with the glob {source.path.rstrip('/')}/*.",
    )


def _config_folders(root: Location, files: list[File], wanted: str | None) -> dict[str, list[File]]:
    """Return the `wanted` sub-folder, or else those that are datasets of their own, if there are several."""
    depth = len(root.parts)
    members: dict[str, list[File]] = {}
    for file in files:
        if len(file.path.parts) > depth + 1:
            members.setdefault(file.path.parts[depth], []).append(file)
    found = {
        name: own
        for name, own in members.items()
        if not splits_in(name)
        and (
            (root / name / "dataset_dict.json").exists()
            or any(_HUB_SHARD.fullmatch(file.name) and _WORD.match(file.name) for file in own)
        )
    }
    if wanted in members:
        return {wanted: members[wanted]}
    return found if len(found) > 1 else {}


def choose_split(key: str, source: Source, files: list[File], found: FolderSplits) -> set[File]:
    """Return the files of the source's split. Files outside any split count as training data."""
    wanted, present = source.split, sorted(set(found.splits.values()))
    if wanted == ALL:
        return set(files)
    if canonical(wanted) == TRAIN:
        if found.unclear:
            unnamed, held_out = found.unclear[0]
            raise SettingError(
                f"{key}.path",
                f"{key}.path includes {some_names(held_out)}, named like held-out data, beside "
                f"{some_names(unnamed)}, named for no split. Choose the files to train on with a glob, or "
                f"set {key}.split to all if they are all meant.",
            )
        chosen = {file for file in files if canonical(found.splits.get(file, TRAIN)) == TRAIN}
        # Without a training split here, `split` is not needed for validation or for a glob that names one.
        is_spelled = splits_in(Path(source.path).name) and root_of(source.path) != location_of(source.path)
        is_scored = key in ("data.validation", SCORED_KEY) or key.startswith("eval.sets.")
        if not chosen and (is_scored or is_spelled):
            return set(files)
        if key == SCORED_KEY and len(chosen) < len(files):
            raise SettingError(
                f"{key}.path",
                f"{source.path} has the splits {', '.join(present)}. Name the folder or the files of one.",
            )
    else:
        names = [wanted] if wanted in present else [s for s in present if canonical(s) == canonical(wanted)]
        chosen = {file for file, split in found.splits.items() if split in names}
        if not present and canonical(wanted) in splits_in("/".join(Path(source.path).parts[-2:])):
            return set(files)
    if chosen:
        return chosen
    if not present:
        raise SettingError(
            f"{key}.split",
            f"{key}.split applies to hub datasets and to folders with splits, but {source.path} has no split "
            f"{wanted}. Remove it, and name the files themselves.",
        )
    raise SettingError(
        f"{key}.split",
        f"{source.path} has no split {wanted}, only {', '.join(present)}. Set {key}.split to one of those, "
        "or name the files with a glob.",
    )


@dataclass(frozen=True)
class Selection:
    root: Location
    files: list[File]
    excluded: dict[str, list[File]]
    """The excluded files, by reason."""

    def describe(self, key: str) -> str:
        size = f"{len(self.files):,} file(s), {sum(file.size_bytes for file in self.files):,} bytes"
        lines = [f"{key}: took {size}: {self._names(self.files)}"]
        lines += [
            f"{key}: left {len(files):,} ({reason}): {self._names(files)}"
            for reason, files in self.excluded.items()
        ]
        return "\n".join(lines)

    def _names(self, files: Sequence[File]) -> str:
        is_long = len(files) > _NAMED_FILES
        shown = [*files[: _NAMED_FILES - 1], files[-1]] if is_long else files
        names = [printable(relative_name(file.path, self.root)) for file in shown]
        return ", ".join([*names[:-1], "...", names[-1]] if is_long else names)


class ChosenSource(Source):
    """A source whose files are already known. It is stored as a plain `Source`."""

    files: SkipValidation[Sequence[File]] = Field(exclude=True)


@contextmanager
def listing_once() -> Iterator[None]:
    """Select each source's files only once within this block.

    A start asks for them at several stages, and each listing looks up every file. The block must not span
    two starts, since the second would miss what was added or edited after the first.
    """
    token = _selected.set({})
    try:
        yield
    finally:
        _selected.reset(token)


def select_files(key: str, source: Source) -> Selection:
    """Select the files of a local source, sorted by name. `key` is the source's recipe key."""
    if isinstance(source, ChosenSource):
        root = _root_among(source, source.files)
        return Selection(root if root.is_dir() else root.parent, list(source.files), {})
    if (known := _selected.get()) is None:
        return _select(key, source)
    if (asked := (key, source.model_dump_json())) not in known:
        known[asked] = _select(key, source)
    return known[asked]


def _select(key: str, source: Source) -> Selection:
    file_filter = FileFilter(list_files(source.path, f"{key}.path"))
    root = _root_among(source, file_filter.files)
    if file_filter.files and source.path != BUILTIN_PYTHON and root.is_dir():
        try:
            _filter(key, source, root, file_filter)
        except SettingError as error:
            # What was left out often explains the refusal.
            left = Selection(root, file_filter.files, file_filter.excluded).describe(key).splitlines()[1:]
            raise SettingError(error.key, "\n".join([error.message, *left])) from None
    elif file_filter.files:
        root = common_folder(file_filter.files[0].path, file_filter.files[-1].path)
        # Files named directly have no configs or splits, so these calls only refuse those settings.
        if source.config:
            choose_config(key, source, root, [])
        choose_split(key, source, file_filter.files, FolderSplits({}, []))
    if not any(file.size_bytes for file in file_filter.files):
        raise SettingError(
            f"{key}.path", f"{key}.path is {source.path!r}, which is empty. Point it at files that hold data."
        )
    if source.format != "text" and source.path != BUILTIN_PYTHON:
        _check_placeholders(key, file_filter.files)
    return Selection(root, file_filter.files, file_filter.excluded)


def _root_among(source: Source, files: Sequence[File]) -> Location:
    """Return the source's root. In a bucket it shares the files' listing, so looking around costs nothing."""
    root = root_of(source.path)
    if isinstance(root, BucketPath) and files and isinstance(files[0].path, BucketPath):
        return BucketPath(root.url, files[0].path.listing)
    return root


def _filter(key: str, source: Source, root: Location, file_filter: FileFilter) -> None:
    is_folder = root == location_of(source.path)
    # `*.md` asks for READMEs too, but `*` is the same as the folder.
    kinds = exclude_non_data(
        key, source, file_filter, is_glob_of_names=not is_folder and source.path[-1] not in "*/"
    )
    exclude_other_formats(key, source, file_filter, kinds)
    if not file_filter.files:
        raise SettingError(
            f"{key}.path",
            f"{key}.path is {source.path!r}, which is empty of data. Point it at data, or name the files "
            "that are meant with a glob such as folder/*.log.",
        )
    found = None
    if is_folder or source.config:
        files, found = choose_config(key, source, root, file_filter.files)
        in_config = set(files)
        file_filter.exclude("not in the config", lambda file: file not in in_config)
    found = found or find_splits(
        root, {file: Kind.TOKENS if source.dtype else kinds[file] for file in file_filter.files}
    )
    chosen = choose_split(key, source, file_filter.files, found)
    left: dict[str, list[File]] = {}
    for file in file_filter.files:
        if file not in chosen:
            left.setdefault(found.splits.get(file, ""), []).append(file)
    file_filter.files = [file for file in file_filter.files if file in chosen]
    for split, files in sorted(left.items()):
        file_filter.excluded[f"split {split}" if split else f"not in split {canonical(source.split)}"] = files
    first: dict[object, File] = {}
    file_filter.exclude(
        "link to a file that is taken", lambda file: first.setdefault(file.identity, file) is not file
    )
    check_copies(key, file_filter.files)


def _check_placeholders(key: str, files: Sequence[File]) -> None:
    """Check the smallest files, to catch placeholders early. The text readers check the rest."""
    small = (file for file in files if file.size_bytes <= LARGEST_BYTES)
    # Every start of every rank would download these again, although their reader has checked them.
    small = (f for f in small if not (f.e_tag and kind_by_name(f.name) in (Kind.JSON, Kind.CSV)))
    fetch_starts(smallest := heapq.nsmallest(_CHECKED_FILES, small, key=lambda file: file.size_bytes))
    for file in smallest:
        try:
            problem = placeholder_problem(file)
        except InputError as error:
            raise SettingError(f"{key}.path", str(error)) from None
        if problem:
            raise SettingError(f"{key}.path", f"{file.path} {problem}")
