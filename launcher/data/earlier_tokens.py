"""Find the tokens that a run began with under an earlier release, which read its sources differently.

Its rules are not kept. Tokenised text is found by the fingerprints of the cache's indexes, and token files
by what the cache recorded of their headers.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core.commits import Commits
from launcher.core.errors import InputError
from launcher.core.hub import is_commit
from launcher.data.cache import examine_once, name_for, read_json, stamp_of
from launcher.data.cache_check import index_shards, open_index
from launcher.data.prepare_limits import PrepareLimits, Progress
from launcher.data.readers.bucket_paths import Location
from launcher.data.readers.files import File, glob_in, is_hub_dataset, list_files
from launcher.data.readers.formats import kinds_of
from launcher.data.readers.selection import select_files
from launcher.data.readers.text import dataset_ref, hash_file
from launcher.data.stream import Digest, Shard, TokenStream, read_digest
from launcher.recipe.sections import Source

log = logging.getLogger(__name__)

_Memo = dict[str, Any]
"""What was found in each file of one source, by its size, times and path."""
_HEADER_KEYS = {"dtype", "tokens", "offset_bytes"}
_SCAN_KEYS = {"digest", "lowest", "highest"}


def open_earlier(
    key: str, source: Source, cache: Location, limits: PrepareLimits, commits: Commits
) -> TokenStream | None:
    """Open the tokens that `source.cached_tokens` names. None if they are gone or the files changed."""
    stream = find_tokens(
        key, source, cache, limits, lambda each: each.fingerprint == source.cached_tokens, commits
    )
    if stream:
        log.info("%s keeps the tokens that the run began with. A new run may read it differently.", key)
    else:
        log.warning(
            "%s is read by this release's rules: its files have changed, or the tokens that the run began "
            "with are not in the cache, %s.",
            key,
            cache,
        )
    return stream


def find_tokens(
    key: str,
    source: Source,
    cache: Location,
    limits: PrepareLimits,
    is_wanted: Callable[[TokenStream], bool],
    commits: Commits | None = None,
) -> TokenStream | None:
    """Find the source's tokens that `is_wanted` accepts. Add a hub dataset's commit to `commits`."""
    files, memos = _listed(key, source), _read_memos(cache)
    for path in glob_in(cache, "tokens/*/index*.json"):
        if not (index := read_json(path)) or not is_wanted(TokenStream(index_shards(path, index))):
            continue
        if _is_same_text(key, source, files, index["source"], memos, cache) and (
            stream := open_index(key, path, limits)
        ):
            version = str(read_json(version_path := path.with_name("version.json")))
            if commits and is_hub_dataset(source.path) and is_commit(version):
                commits.keep(dataset_ref(source), version, str(version_path))
            return stream
    streams = _token_file_streams(key, source, files, list(memos.values()), cache, limits)
    return next(filter(is_wanted, streams), None)


def earlier_files(key: str, source: Source, cache: Location) -> list[File]:
    """List the source's files that the earlier release read, as far as the cache remembers them."""
    files, memos = _listed(key, source), _read_memos(cache)
    names = {_path_in(stamp).name for hashes in _hashes_of(source.path, memos) for stamp in hashes}
    readings = (_headers(memo, files) for memo in _with_keys(list(memos.values()), _HEADER_KEYS))
    return [file for file in files if file.path.name in names] or list(max(readings, key=len, default=()))


def _listed(key: str, source: Source) -> list[File]:
    with suppress(InputError):  # Tokenised text needs its files no more.
        return [] if is_hub_dataset(source.path) else list_files(source.path, key)
    return []


def _read_memos(cache: Location) -> dict[str, _Memo]:
    """Read the cache's memos by name, and join the groups that a large source's memo is cut into."""
    memos: dict[str, _Memo] = defaultdict(dict)
    for path in glob_in(cache, "files/*.json"):
        memos[path.stem.partition("-")[0]] |= read_json(path) or {}
    return {name: memo for name, memo in memos.items() if memo}


def _path_in(stamp: str) -> Path:
    return Path(stamp.split(" ", 3)[3])


def _is_same_text(
    key: str,
    source: Source,
    files: Sequence[File],
    made_from: str,
    memos: Mapping[str, _Memo],
    cache: Location,
) -> bool:
    """Return whether no file is known to be edited. Files at a new path must be known to be the same."""
    has_moved = source.path != made_from and not is_hub_dataset(source.path)
    is_same = not has_moved
    # Projects that share a cache may each have a source with this relative path.
    for hashes in _hashes_of(made_from, memos):
        names = {_path_in(stamp).name for stamp in hashes}
        sizes = {int(stamp.partition(" ")[0]) for stamp in hashes} if has_moved else set()
        if not (known := [file for file in files if file.path.name in names or file.size_bytes in sizes]):
            continue
        now = {hashes[stamp] for stamp in map(stamp_of, known) if stamp in hashes}
        now.update(_hash_files(key, [file for file in known if stamp_of(file) not in hashes], cache))
        if has_moved:
            is_same = now == set(hashes.values()) and not _has_other_data(key, source, known)
        else:
            is_same = now <= set(hashes.values())
        if is_same:
            break
    return is_same


def _hashes_of(path: str, memos: Mapping[str, _Memo]) -> Iterator[_Memo]:
    for name, memo in memos.items():
        if isinstance(next(iter(memo.values())), str):
            first = _path_in(min(memo, key=lambda stamp: stamp.split(" ", 3)[3].split("/")))
            if name == name_for(["bytes", str(first.parent), path]):
                yield memo


def _hash_files(key: str, files: Sequence[File], cache: Location) -> list[str]:
    progress = Progress(f"{key}: checking", "bytes", sum(file.size_bytes for file in files))
    purpose = ["touched", [str(file.path) for file in files]]
    return examine_once(cache, key, purpose, files, lambda file: hash_file(file, progress))


def _has_other_data(key: str, source: Source, known: Collection[File]) -> bool:
    """Return whether the source has data besides these files, which the run's tokens would lack."""
    with suppress(InputError):
        files = select_files(key, source).files
        kinds_of(key, source, files)  # Text beside token files is refused, so it is no further data.
        return not set(files) <= set(known)
    return False


def _token_file_streams(
    key: str,
    source: Source,
    files: Sequence[File],
    memos: Sequence[_Memo],
    cache: Location,
    limits: PrepareLimits,
) -> Iterator[TokenStream]:
    """Yield each stream that these files were once read as. Only touched files are hashed again."""
    readings = [_headers(memo, files) for memo in _with_keys(memos, _HEADER_KEYS)]
    readings = [
        _limited(headers, source.max_tokens)
        for headers in readings
        if headers and not _has_other_data(key, source, headers)
    ]
    for headers in readings:
        for scans in _with_keys(memos, _SCAN_KEYS):
            if all(stamp_of(file) in scans for file in headers):
                yield _stream(headers, [scans[stamp_of(file)]["digest"] for file in headers])
    for headers in readings:
        yield _stream(headers, _digests(key, headers, cache, limits))


def _with_keys(memos: Sequence[_Memo], keys: set[str]) -> list[_Memo]:
    return [
        memo for memo in memos if isinstance(one := next(iter(memo.values())), dict) and one.keys() == keys
    ]


def _headers(memo: _Memo, files: Sequence[File]) -> dict[File, Any]:
    """Return the files' headers in reading order, or nothing unless `files` has all the memo's files."""
    by_name = defaultdict(list)
    for file in files:
        by_name[file.path.name, file.size_bytes].append(file)
    headers = {}
    for stamp in sorted(memo, key=lambda stamp: _path_in(stamp).parts):
        then, header = _path_in(stamp), memo[stamp]
        then = then.with_suffix(".bin") if then.suffix == ".idx" else then
        # Many datasets have a train.bin, so the name alone does not tell whose header this is.
        size_bytes = header["offset_bytes"] + header["tokens"] * np.dtype(header["dtype"]).itemsize
        if not (alike := by_name[then.name, size_bytes]):
            return {}
        headers[max(alike, key=lambda each: _common_suffix_length(each.path, then))] = header
    return headers


def _limited(headers: Mapping[File, Any], max_tokens: int | None) -> dict[File, Any]:
    limited, total = {}, 0
    for file, header in headers.items():
        if tokens := min(header["tokens"], max_tokens - total) if max_tokens else header["tokens"]:
            limited[file], total = header | {"tokens": tokens}, total + tokens
    return limited


def _common_suffix_length(path: Location, other: Path) -> int:
    """Count the trailing parts that two paths share, since a source's folder may have moved."""
    pairs = list(zip(reversed(path.parts), reversed(other.parts), strict=False))
    return next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def _digests(key: str, headers: Mapping[File, Any], cache: Location, limits: PrepareLimits) -> list[int]:
    progress = Progress(f"{key}: checking", "tokens", sum(header["tokens"] for header in headers.values()))

    def digest(file: File) -> int:
        dtype, tokens, offset_bytes = (headers[file][name] for name in ("dtype", "tokens", "offset_bytes"))
        return read_digest(file.path, dtype, tokens, progress, limits.workers, offset_bytes).value

    def check(unread: Sequence[File]) -> None:
        limits.check_reading(key, sum(file.size_bytes for file in unread))

    purpose = ["digests", [[str(file.path), header] for file, header in headers.items()]]
    return examine_once(cache, key, purpose, list(headers), digest, check)


def _stream(headers: Mapping[File, Any], digests: Sequence[int]) -> TokenStream:
    return TokenStream(
        [
            Shard(file.path, header["dtype"], Digest(header["tokens"], digest), header["offset_bytes"], file)
            for (file, header), digest in zip(headers.items(), digests, strict=True)
        ]
    )
