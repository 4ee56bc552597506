"""Write files durably, read untrusted ones safely, and recognise the files that we wrote.

Our files are recognised by content, which also works in a copied folder or one from an earlier release.
"""

import errno
import itertools
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Annotated, Any

import xxhash
from pydantic import StringConstraints, ValidationError

from launcher.core.errors import DamagedCheckpoint, InputError, wrap_os_error
from launcher.core.redaction import redact

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
FileName = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
"""A name that cannot lead out of its folder."""
Checksum = Annotated[str, StringConstraints(pattern="^[0-9a-f]{16}$")]
Signature = re.Pattern[bytes]

METRICS = re.compile(rb'^\{"step": \d+, .*"(data_wait_s|eval_s)": ', re.MULTILINE)
STEPS = re.compile(rb'^\{"step": \d+, .*"time": [\d.]+\}$', re.MULTILINE)
"""Any of our metrics files. Other trainers write such lines too, so use it only in a run's folder."""
SAMPLES = re.compile(rb'^\{"step": \d+, "samples": \[\{"prompt": ', re.MULTILINE)
READINGS = re.compile(rb'^\{"step": \d+, ("nodes": \d+|"host": ".*"), "cpu_percent": ', re.MULTILINE)
TIMELINE = re.compile(rb'^\{"time": [\d.]+, "event": "\w+", "(host|step|status)": ', re.MULTILINE)
EVENTS = re.compile(rb'^\{"time":[\d.]+,"event":"\w+","job":', re.MULTILINE)
LOG = re.compile(rb"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (DEBUG|INFO|WARNING|ERROR) ", re.MULTILINE)
SUMMARY = re.compile(rb'\A\{\s*"format_version": \d+,\s*"status": "\w+",\s*"message": ')
REPORT = re.compile(rb"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">\n<title>""")
PLAN = re.compile(rb'<title>Training plan: .*</title>\n<link rel="icon" href="data:,">')
CHART = re.compile(rb"\A\x89PNG.{8}IHDR\0\0\x03\x48\0\0\x01\xd1\x08[\x02\x06].{11}IDAT", re.DOTALL)
"""840 x 465 pixels in RGB or RGBA, without the metadata that matplotlib and other programs add."""
EXPERT_LOADS = re.compile(rb'\A\{"first_step":\d+,"last_step":\d+,"first_layer":')
LADDER = re.compile(rb"\A(\xef\xbb\xbf)?parameters.tokens.loss.run\b")
STOP = re.compile(rb"\A[0-9a-f]{16}\Z")

_READ_BYTES = 1 << 16
_TORN_BYTES = 1 << 10


def checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a missing or linked file as damage. No other read error may cost a good checkpoint."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            raise DamagedCheckpoint(path, "it is missing") from error
        if error.errno == errno.ELOOP:
            raise DamagedCheckpoint(path, "it is a symbolic link, not a file") from error
        raise wrap_os_error(
            error,
            f"Cannot read {path}: {error.strerror}. The file itself may be whole: "
            "check its permissions and its file system, then try again.",
        ) from error


def check_can_be_folder(path: Path) -> None:
    if file := next((each for each in (path, *path.parents) if os.path.isfile(each)), None):  # noqa: PTH113
        raise InputError(f"{file} is a file, but a folder is needed there. Choose another path.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write at or below `path`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileExistsError | NotADirectoryError):
            check_can_be_folder(path)
        disk = next(folder for folder in (path.resolve(), *path.resolve().parents) if os.path.ismount(folder))
        advice = (
            f"The disk mounted at {disk} has no room for it: free some space or raise the quota"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            else f"Check the folder's permissions and the disk mounted at {disk}"
        )
        raise wrap_os_error(
            error, f"Cannot write {path}: {error.strerror}. {advice}, then run the same command again."
        ) from error


def replace(path: Path, content: str | bytes, *, sync: bool = True) -> None:
    """Replace a file atomically: a reader sees the old or the new one, even after a kill.

    With `sync`, that also holds after a power cut.
    """
    draft = path.with_name(f".{path.name}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        if sync:
            _write_synced(draft, data, "wb")
        else:
            draft.write_bytes(data)
        draft.replace(path)


def dated(path: Path) -> Path:
    """Return an unused name for a backup: recipe.yaml gives recipe.20250131-235959.yaml."""
    now = time.strftime("%Y%m%d-%H%M%S")
    stamps = itertools.chain([now], (f"{now}-{n}" for n in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{stamp}{path.suffix}") for stamp in stamps)
    return next(name for name in names if not os.path.lexists(name))


def replace_keeping_copy(path: Path, text: str) -> None:
    """Replace a recipe that someone may have edited. If it differs, keep a copy without its secrets."""
    if path.is_file():
        with reading(path):
            earlier = redact(path.read_bytes().decode(errors="surrogateescape"))
        if earlier != redact(text):
            replace(dated(path), earlier.encode(errors="surrogateescape"))
    replace(path, text)


def open_regular(path: Path) -> FileIO:
    """Open a plain file. A link could lead anywhere, and opening a FIFO would block for ever."""
    with reading(path):
        mode = path.lstat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise DamagedCheckpoint(path, "it is not a regular file")
        return FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def read_small(path: Path, limit_bytes: int) -> bytes:
    with open_regular(path) as file, reading(path):
        size = os.fstat(file.fileno()).st_size
        if size > limit_bytes:
            raise DamagedCheckpoint(path, f"it has {size:,} bytes, and at most {limit_bytes:,} make sense")
        return file.readall()


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report content that does not parse, or does not fit its schema, as damage."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"])[:100] or "its content"
        raise DamagedCheckpoint(path, f"{where} is invalid ({first['msg']})") from error
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(path, f"it does not hold valid JSON ({error})") from error


def detect_encoding(start: bytes, *, needs_bom: bool) -> str:
    """Return the encoding of a text that begins with `start`: UTF-8, UTF-16 or UTF-32.

    Unless `needs_bom`, zero bytes alone also indicate UTF-16 or UTF-32. Binary files have those too.
    """
    encoding = json.detect_encoding(start)
    is_guess = encoding.endswith(("-le", "-be"))
    return "utf-8-sig" if encoding == "utf-8" or (is_guess and needs_bom) else encoding


def compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def write_new(path: Path, content: bytes) -> None:
    """Create a file and sync it. Its name is durable only once the folder is synced too."""
    _write_synced(path, content, "xb")


def _write_synced(path: Path, content: bytes, mode: str) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def remove_file(path: Path) -> None:
    """Delete a plain file. We write nothing else, so a link or a folder in its place is someone else's."""
    if path.is_file() and not path.is_symlink():
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()


def is_external(path: Path, signature: Signature) -> bool:
    """Whether writing to `path` would alter something that we did not write."""
    with reading(path):
        if not path.is_file():
            return path.exists()
        with path.open("rb") as file:
            start = file.read(_READ_BYTES)
            # Earlier releases appended to a file that was already there.
            file.seek(max(os.fstat(file.fileno()).st_size - _READ_BYTES, 0))
            end = file.read(_READ_BYTES)
    if signature.search(start) or signature.search(end):
        return False
    # A power cut can leave zeros in the place of what was written.
    written = start.strip(b"\0")
    return bool(written or end.strip(b"\0")) and not (path.suffix == ".jsonl" and _is_torn_line(written))


def _is_torn_line(content: bytes) -> bool:
    """Whether it may be a first line that a kill or a full disk cut short."""
    if len(content) > _TORN_BYTES or b"\n" in content or not content.startswith((b'{"step', b'{"time')):
        return False
    try:
        json.loads(content)
    except ValueError:
        return True
    return False


def check_ours(path: Path, signature: Signature, advice: str = "Move it away.") -> None:
    if is_external(path, signature):
        raise InputError(f"{path} was not written by pretrain-launcher, and would be overwritten. {advice}")
