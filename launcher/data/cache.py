"""The cache folder: what many processes need is made by one of them, and then kept."""

import contextlib
import fcntl
import hashlib
import json
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from launcher.data.files import File
from launcher.data.progress import say, shown_on, touch_locks
from launcher.errors import PassingError, PretrainError, SettingError

FORMAT_VERSION = 1
# Raise this when the same files and settings come to give other tokens. It is part of the cache's keys.
RULES_VERSION = 2

# Some file systems keep times in whole seconds, so a second edit this soon could go unnoticed.
_SETTLE_NS = 2_000_000_000
_SAVE_INTERVAL_S = 30.0
_LONGEST_POLL_S = 2.0
_STUCK_S = 3600.0
# Files of more bytes than this, together, are examined in groups, which processes share out.
_GROUPED_BYTES = 1 << 33
_GROUPS = 64

T = TypeVar("T")


def cache_folder(setting: str | None) -> Path:
    if setting is not None:
        return Path(setting).expanduser().absolute() / f"v{FORMAT_VERSION}"
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (
        (base if base.is_absolute() else Path.home() / ".cache") / "pretrain-launcher" / f"v{FORMAT_VERSION}"
    )


def name_for(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def read_json(path: Path) -> Any:
    """The file's content, or None if it is missing or damaged, so that it is made again."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that it is there whole or not at all. The caller holds the lock."""
    # Named for the host, so that two cannot spoil one file where a mount's locks reach one host only.
    partial = path.with_name(f"{path.name}.{socket.gethostname()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def once(lock_path: Path, label: str, find: Callable[[], T | None], make: Callable[[], T]) -> T:
    """Return what `find` finds. If it finds nothing, one process calls `make` while the others wait.

    Finding takes no lock, so warm starts do not queue and work on a read-only cache. The lock is the
    kernel's, which releases it however its holder ends. One that lives but gets nowhere is an error.
    """
    poll_s, waited_s, touched, touched_at_s = 0.02, 0.0, 0, 0.0
    while (found := _unless_busy(lock_path, find, make)) is None:
        if waited_s < _LONGEST_POLL_S <= waited_s + poll_s:
            say(f"{label}: waiting for another process that is preparing it")
        with contextlib.suppress(OSError):
            if (latest := lock_path.stat().st_mtime_ns) != touched:
                touched, touched_at_s = latest, waited_s
                touch_locks()  # Others may be waiting for this process in turn.
        if waited_s - touched_at_s > _STUCK_S:
            raise PassingError(
                f"{label}: the process that holds {lock_path} has made no progress for "
                f"{_STUCK_S / 60:.0f} minutes. End it, and run the same command again."
            )
        time.sleep(poll_s)
        poll_s, waited_s = min(poll_s * 1.5, _LONGEST_POLL_S), waited_s + poll_s
    return found


def _unless_busy(lock_path: Path, find: Callable[[], T | None], make: Callable[[], T]) -> T | None:
    if (found := find()) is not None:
        return found
    with _writing(lock_path.parent):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        with lock_path.open("ab") as lock:
            if not _try_lock(lock):
                return None
            with shown_on(lock_path):
                found = find()
                return make() if found is None else found


def _try_lock(lock: IO[bytes]) -> bool:
    # Not the filelock package: where flock is missing, it falls back on a marker that outlives its holder.
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise SettingError(
            "data.cache",
            f"Cannot write the token cache in {folder}: {error.strerror}. Set data.cache elsewhere.",
        ) from None
    except OSError as error:
        raise PretrainError(
            f"Cannot write the token cache in {folder}: {error}. Set data.cache to a writable folder that "
            "has room and supports file locks."
        ) from error


def examine_once(
    cache: Path,
    label: str,
    purpose: object,
    files: Sequence[File],
    examine: Callable[[File], T],
    before: Callable[[Sequence[File]], None] = lambda unexamined: None,
) -> list[T]:
    """`examine` of each file, remembered as JSON for as long as the file's size and times stay the same.

    `before` is told which files have to be read, and may refuse.
    """
    groups = _GROUPS if sum(file.size_bytes for file in files) > _GROUPED_BYTES else 1
    members: dict[int, list[File]] = {}
    for file in files:
        members.setdefault(zlib.crc32(os.fsencode(file.path)) % groups, []).append(file)
    name = name_for(purpose)
    memos = [_Memo(cache / "files" / f"{name}-{n}.json", members[n], examine) for n in sorted(members)]
    if unexamined := [file for memo in memos for file in memo.unexamined()]:
        before(unexamined)
    # First whatever no other process is busy with, and only then wait.
    found = [_unless_busy(memo.lock, memo.find, memo.make) for memo in memos]
    results: dict[File, T] = {}
    for memo, own in zip(memos, found, strict=True):
        results |= once(memo.lock, label, memo.find, memo.make) if own is None else own
    return [results[file] for file in files]


class _Memo(Generic[T]):
    def __init__(self, path: Path, files: Sequence[File], examine: Callable[[File], T]) -> None:
        self._path, self._examine, self.lock = path, examine, path.with_suffix(".lock")
        self._stamps = {f: f"{f.size_bytes} {f.modified_ns} {f.changed_ns} {f.path}" for f in files}

    def unexamined(self) -> list[File]:
        known = read_json(self._path) or {}
        return [file for file, stamp in self._stamps.items() if stamp not in known]

    def find(self) -> dict[File, T] | None:
        known = read_json(self._path) or {}
        results = {file: known[stamp] for file, stamp in self._stamps.items() if stamp in known}
        return results if len(results) == len(self._stamps) else None

    def make(self) -> dict[File, T]:
        earlier = read_json(self._path) or {}
        known = {stamp: earlier[stamp] for stamp in self._stamps.values() if stamp in earlier}
        results = {}
        saved = time.monotonic()
        for file, stamp in self._stamps.items():
            settled = time.time_ns() - file.changed_ns > _SETTLE_NS
            results[file] = known[stamp] if stamp in known else self._examine(file)
            file.check_unchanged()
            if settled:
                known[stamp] = results[file]
            if time.monotonic() - saved > _SAVE_INTERVAL_S:
                write_json(self._path, known)
                saved = time.monotonic()
        write_json(self._path, known)
        return results
