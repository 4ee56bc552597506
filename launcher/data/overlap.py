"""Refuse sources that hold the same text, since one would train on what is held out of the other."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence

from launcher.data.files import HUB_PREFIX, File, is_hub_dataset, unreadable
from launcher.data.selection import select_files
from launcher.errors import SettingError
from launcher.recipe.schema import Data, Source
from launcher.recipe.schema.data import template_parts

_COMPARED_FILES = 64
_MOST_ALIKE = 16
_SAMPLE_BYTES = 1 << 12
# Copies below this share of the compared bytes are no copied data, but a licence in two source trees.
_COPIED_SHARE = 0.1


def check_shared_files(data: Data, earlier: Data | None) -> None:
    """Refuse a shared file, copy or hub split. Overlaps in a checkpoint's `earlier` data may stay."""
    if isinstance(data.validation, Source):
        _check_validation_copies(data, data.validation, earlier)
    pairs = list(_pairs(data, earlier))
    files = {
        name: _files(f"data.sources.{name}", data.sources[name])
        for name in sorted({name for pair in pairs for name in pair})
        if not is_hub_dataset(data.sources[name].path)
    }
    for first, second in pairs:
        one, other = data.sources[first], data.sources[second]
        if _fields(one) and _fields(other) and not _fields(one) & _fields(other):
            continue
        if first in files and second in files:
            if shared := _shared(files[first], files[second]):
                raise _refusal(first, second, shared)
        elif first not in files and second not in files and hub_split(one) == hub_split(other):
            raise _refusal(first, second, f"the split {one.split} of {one.path}")


def check_shared_tokens(data: Data, fingerprints: Mapping[str, str], earlier: Data | None) -> None:
    for first, second in _pairs(data, earlier):
        if fingerprints[first] == fingerprints[second]:
            raise _refusal(first, second, "the same tokens")


def hub_split(source: Source) -> tuple[str, str, str]:
    return source.path.removeprefix(HUB_PREFIX).lower(), source.config or "default", source.split


def _check_validation_copies(data: Data, validation: Source, earlier: Data | None) -> None:
    known = earlier.sources if earlier and isinstance(earlier.validation, Source) else {}
    local = {n: each for n, each in data.sources.items() if n not in known and not is_hub_dataset(each.path)}
    if not local or is_hub_dataset(validation.path):
        return
    held_out = _files("data.validation", validation)
    for name, source in local.items():
        if shared := _shared(held_out, _files(f"data.sources.{name}", source)):
            raise validation_refusal(f"data.sources.{name}", shared)


def _files(key: str, source: Source) -> list[File]:
    try:
        return select_files(key, source).files
    except SettingError:
        if source.cached_tokens:
            return []  # An earlier release read it, and the run has its tokens.
        raise


def _holds_out_share(data: Data) -> bool:
    return not isinstance(data.validation, Source) and data.validation > 0


def _pairs(data: Data, earlier: Data | None) -> Iterator[tuple[str, str]]:
    """The pairs of sources that must not overlap: none, unless a share of each is held out."""
    known = earlier.sources if earlier and _holds_out_share(earlier) else {}
    if _holds_out_share(data):
        for first, second in itertools.combinations(data.sources, 2):
            if first not in known or second not in known:
                yield first, second


def _fields(source: Source) -> set[str]:
    """Empty if whole files are read."""
    if source.format == "text":
        return set()
    names = [name for _, name in template_parts(source.template)] if source.template else [source.text_field]
    return {name.strip().casefold() for name in names if name}


def _shared(first: Sequence[File], second: Sequence[File]) -> str | None:
    identities = {file.identity for file in second}
    if same := next((file for file in first if file.size_bytes and file.identity in identities), None):
        return str(same.path)
    smaller, larger = sorted((first, second), key=lambda files: sum(file.size_bytes for file in files))
    by_size: dict[int, list[File]] = {}
    for file in larger:
        by_size.setdefault(file.size_bytes, []).append(file)
    compared = heapq.nlargest(_COMPARED_FILES, smaller, key=lambda file: file.size_bytes)
    copies = [(file, copy) for file in compared if (copy := _copy_of(file, by_size.get(file.size_bytes, [])))]
    copied_bytes = sum(file.size_bytes for file, _ in copies)
    if copied_bytes > _COPIED_SHARE * sum(file.size_bytes for file in compared):
        return f"the text of {copies[0][0].path}, which {copies[0][1].path} is a copy of"
    return None


def _copy_of(file: File, same_size: Sequence[File]) -> File | None:
    # Token shards all have one size, and a copy usually keeps its name.
    named = [other for other in same_size if other.path.name == file.path.name]
    candidates = (named if len(same_size) > _MOST_ALIKE else same_size)[:_MOST_ALIKE]
    sample = _sample(file) if candidates else None
    return next((other for other in candidates if _sample(other) == sample), None)


def _sample(file: File) -> list[bytes]:
    """The start, the middle and the end."""
    pieces = []
    try:
        with file.path.open("rb") as raw:
            for offset in (0, file.size_bytes // 2, max(file.size_bytes - _SAMPLE_BYTES, 0)):
                raw.seek(offset)
                pieces.append(raw.read(_SAMPLE_BYTES))
    except OSError as error:
        raise unreadable(file.path, error) from None
    return pieces


def validation_refusal(key: str, what: str) -> SettingError:
    return SettingError(
        "data.validation",
        f"data.validation and {key} both hold {what}, so validation would score training data. Separate "
        "them, name another split with data.validation.split, or hold out a share instead, as in "
        "data.validation: 0.001.",
    )


def _refusal(first: str, second: str, what: str) -> SettingError:
    return SettingError(
        f"data.sources.{second}",
        f"data.sources.{first} and data.sources.{second} both hold {what}, so validation would score text "
        "that the other source trains on. Give each file to one source, and use weights to repeat it. Or "
        "give data.validation a source of its own, or set it to 0.",
    )
