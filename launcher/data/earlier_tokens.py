"""Finding the tokens that a run began with under an earlier release, whose rules read its sources otherwise.

Those rules are not kept. Tokenised text is found by the fingerprints of the cache's indexes, and token files
by what the cache recorded of their headers.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.data.allowance import Allowance
from launcher.data.cache import examine_once, name_for, read_json, stamp_of
from launcher.data.cache_check import index_stream, open_index
from launcher.data.files import File, is_hub_dataset, list_files
from launcher.data.local import hash_file
from launcher.data.progress import Progress
from launcher.data.reading import read_digest
from launcher.data.stream import Digest, Shard, TokenStream
from launcher.errors import InputError
from launcher.recipe.schema import Source

log = logging.getLogger(__name__)

_Memo = dict[str, Any]
"""What was found in each file of one source, by its size, times and path."""
_HEADER_KEYS = {"dtype", "tokens", "offset_bytes"}
_SCAN_KEYS = {"digest", "lowest", "highest"}


def open_earlier(key: str, source: Source, cache: Path, allowance: Allowance) -> TokenStream | None:
    """The tokens that `source.cached_tokens` names. None if they are gone, or the source's files changed."""
    stream = find_tokens(key, source, cache, allowance, lambda each: each.fingerprint == source.cached_tokens)
    if stream:
        log.info("%s keeps the tokens that the run began with. A new run may read it otherwise.", key)
    return stream


def find_tokens(
    key: str, source: Source, cache: Path, allowance: Allowance, is_wanted: Callable[[TokenStream], bool]
) -> TokenStream | None:
    files = []
    with suppress(InputError):  # Tokenised text needs its files no more.
        files = [] if is_hub_dataset(source.path) else list_files(source.path, key)
    memos = _read_memos(cache)
    for path in sorted(cache.glob("tokens/*/index*.json")):
        if not (index := read_json(path)) or not is_wanted(index_stream(path, index)):
            continue
        if _is_same_text(key, source, files, index["source"], memos, cache) and (
            stream := open_index(key, path, allowance)
        ):
            return stream
    streams = _token_file_streams(key, source, files, list(memos.values()), cache, allowance)
    return next(filter(is_wanted, streams), None)


def _read_memos(cache: Path) -> dict[str, _Memo]:
    """By name. A large source's memo is cut into groups, which are joined here."""
    memos: dict[str, _Memo] = defaultdict(dict)
    for path in sorted(cache.glob("files/*.json")):
        memos[path.stem.partition("-")[0]] |= read_json(path) or {}
    return {name: memo for name, memo in memos.items() if memo}


def _path_in(stamp: str) -> Path:
    return Path(stamp.split(" ", 3)[3])


def _is_same_text(
    key: str, source: Source, files: Sequence[File], made_from: str, memos: Mapping[str, _Memo], cache: Path
) -> bool:
    """Whether no file is known to have been edited. At a new path, the files must be known to be the same."""
    hashes: dict[str, str] = {}
    for name, memo in memos.items():
        if isinstance(next(iter(memo.values())), str):
            first = min(map(_path_in, memo), key=lambda path: path.parts)
            hashes |= memo if name == name_for(["bytes", str(first.parent), made_from]) else {}
    names = {_path_in(stamp).name for stamp in hashes}
    known = [file for file in files if file.path.name in names or (hashes and len(files) == 1)]
    if not known:
        return source.path == made_from or is_hub_dataset(source.path)
    touched = [file for file in known if stamp_of(file) not in hashes]
    progress = Progress(f"{key}: checking", "bytes", sum(file.size_bytes for file in touched))
    purpose = ["touched", str(files[0].path), source.path]
    now = examine_once(cache, key, purpose, touched, lambda file: hash_file(file, progress))
    return set(now) <= set(hashes.values())


def _token_file_streams(
    key: str, source: Source, files: Sequence[File], memos: Sequence[_Memo], cache: Path, allowance: Allowance
) -> Iterator[TokenStream]:
    """Each way in which these files were once read. They are read through again only if they were touched."""
    for memo in _with_keys(memos, _HEADER_KEYS):
        if not (headers := _headers(memo, files, source.max_tokens)):
            continue
        for scans in _with_keys(memos, _SCAN_KEYS):
            if all(stamp_of(file) in scans for file in headers):
                yield _stream(headers, [scans[stamp_of(file)]["digest"] for file in headers])
        yield _stream(headers, _digests(key, headers, cache, allowance))


def _with_keys(memos: Sequence[_Memo], keys: set[str]) -> list[_Memo]:
    return [
        memo for memo in memos if isinstance(one := next(iter(memo.values())), dict) and one.keys() == keys
    ]


def _headers(memo: _Memo, files: Sequence[File], max_tokens: int | None) -> dict[File, Any]:
    """In the order in which they were read. Empty unless all of the memo's files are among `files`."""
    by_name = defaultdict(list)
    for file in files:
        by_name[file.path.name].append(file)
    headers, total = {}, 0
    for stamp in sorted(memo, key=lambda stamp: _path_in(stamp).parts):
        then = _path_in(stamp)
        then = then.with_suffix(".bin") if then.suffix == ".idx" else then
        if then.name not in by_name:
            return {}
        file = max(by_name[then.name], key=lambda each: _shared_ending(each.path, then))
        tokens = min(memo[stamp]["tokens"], max_tokens - total) if max_tokens else memo[stamp]["tokens"]
        if tokens:
            headers[file], total = memo[stamp] | {"tokens": tokens}, total + tokens
    return headers


def _shared_ending(path: Path, other: Path) -> int:
    """The folder that holds a source may have moved."""
    pairs = list(zip(reversed(path.parts), reversed(other.parts), strict=False))
    return next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def _digests(key: str, headers: Mapping[File, Any], cache: Path, allowance: Allowance) -> list[int]:
    progress = Progress(f"{key}: checking", "tokens", sum(header["tokens"] for header in headers.values()))

    def digest(file: File) -> int:
        dtype, tokens, offset_bytes = (headers[file][name] for name in ("dtype", "tokens", "offset_bytes"))
        return read_digest(file.path, dtype, tokens, progress, allowance.workers, offset_bytes).value

    def check(unread: Sequence[File]) -> None:
        allowance.check_reading(key, sum(file.size_bytes for file in unread))

    purpose = ["digests", [[str(file.path), header] for file, header in headers.items()]]
    return examine_once(cache, key, purpose, list(headers), digest, check)


def _stream(headers: Mapping[File, Any], digests: Sequence[int]) -> TokenStream:
    return TokenStream(
        [
            Shard(file.path, header["dtype"], Digest(header["tokens"], digest), header["offset_bytes"], file)
            for (file, header), digest in zip(headers.items(), digests, strict=True)
        ]
    )
