"""Files of one JSON object a line, which a crash may leave cut or garbled anywhere."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson

log = logging.getLogger(__name__)

Line = dict[str, Any]

_BLOCK_BYTES = 1 << 18
_LINE_START = b'{"step": '


def read_lines(path: Path) -> Iterator[Line]:
    """A missing file has none."""
    for block in Tail(path).blocks():
        yield from block


class Tail:
    """Reads each whole line once, while the file grows."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path, self._offset = path, offset

    def blocks(self) -> Iterator[list[Line]]:
        with suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            file.seek(self._offset if self._offset <= os.fstat(file.fileno()).st_size else 0)
            while block := file.read(_BLOCK_BYTES):
                block += file.readline()
                whole, _, unfinished = block.rpartition(b"\n")
                self._offset = file.tell() - len(unfinished)
                yield _parse_block(whole)
                if unfinished:
                    return


def _parse_block(block: bytes) -> list[Line]:
    try:
        # One call for thousands of lines is what lets a million steps load in seconds.
        parsed = orjson.loads(b"[%s]" % block.replace(b"\n", b","))
    except ValueError:
        parsed = map(_parse, block.split(b"\n"))
    return [line for line in parsed if type(line) is dict]


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        return None


def _backwards(file: BinaryIO) -> Iterator[tuple[Any, int]]:
    """Each whole line from the last to the first, parsed, with the offset at which it ends."""
    start, unread = file.seek(0, os.SEEK_END), b""
    while start:
        size = min(start, _BLOCK_BYTES)
        start = file.seek(start - size)
        unread = file.read(size) + unread
        end = unread.rfind(b"\n") + 1
        while end and ((begin := unread.rfind(b"\n", 0, end - 1) + 1) or not start):
            yield _parse(unread[begin:end]), start + end
            end = begin
        unread = unread[:end]


def lines_after(path: Path, step: int, is_ours: Callable[[Line], bool] = bool) -> tuple[list[Line], int]:
    """Our lines that follow that step, and where our last one before them ends. Reads only from there."""
    later: list[Line] = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line, end in _backwards(file):
            if isinstance(line, dict) and isinstance(line.get("step"), int) and is_ours(line):
                if line["step"] <= step:
                    return later[::-1], end
                later.append(line)
    return later[::-1], 0


def _is_someones(text: bytes, is_ours: Callable[[Line], bool]) -> bool:
    """Whether it is neither a line of ours, nor what a crash left of one."""
    if (line := _parse(text)) is not None:
        return not (isinstance(line, dict) and is_ours(line))
    is_torn = text.startswith(_LINE_START) or _LINE_START.startswith(text.strip())
    return not is_torn and b"\0" not in text


def on_a_new_line(descriptor: int, data: bytes) -> bytes:
    """What to append, so that a torn last line does not spoil this one too."""
    size = os.fstat(descriptor).st_size
    return b"\n" + data if size and os.pread(descriptor, 1, size - 1) != b"\n" else data


class LineFile:
    """For appending. Trouble is only a warning: one rank failing alone would cost the others their steps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._warned = False

    def append(self, line: Mapping[str, object]) -> None:
        data = json.dumps(line).encode() + b"\n"
        try:
            if self._descriptor is None:
                self.path.parent.mkdir(exist_ok=True)
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
                data = on_a_new_line(self._descriptor, data)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._warn(error)
            self.close()  # The next line then starts after whatever part of this one was written.

    def cut(self, size: int, is_ours: Callable[[Line], bool]) -> None:
        """Remove our lines from that offset on. Those that someone else has appended stay."""
        self.close()
        try:
            with self.path.open("r+b") as file:
                file.seek(size)
                kept = [text.removesuffix(b"\n") + b"\n" for text in file if _is_someones(text, is_ours)]
                file.seek(size)
                file.writelines(kept)
                file.truncate()
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn(error)

    def sync(self) -> None:
        try:
            if self._descriptor is not None:
                os.fsync(self._descriptor)
        except OSError as error:
            self._warn(error)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            log.warning("Metrics are being lost: %s cannot be written (%s).", self.path, error.strerror)
        self._warned = True
