"""Read the bytes of one version of an object in a bucket: an exact range, or through blocks kept in memory.

Every request names the ETag that was listed. So an object that is replaced gives an error, never other bytes.
"""

import io
import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from launcher.core import bucket
from launcher.core.bucket import Object
from launcher.core.errors import InputError, TransientError

BLOCK_BYTES = 1 << 21
# The first and the last block are small, since a start reads headers and Parquet's footers.
_FIRST_BLOCK_BYTES, _LAST_BLOCK_BYTES = 1 << 14, 1 << 16
_BLOCKS_AHEAD = 4
_KEPT_BYTES = 1 << 27
REQUESTS_AT_ONCE = 16


class Outage(TransientError):
    """The bucket gave no whole answer. The same request may succeed later."""


def version_of(found: Object) -> str:
    """Return the ETag without its quotes, which Azure puts in a header but not in a listing."""
    if not found.e_tag:
        raise InputError(f"{found.url} has no ETag, so a change would go unnoticed. Copy it to a disk.")
    return found.e_tag.strip('"')


def read_exactly(found: Object, start: int, stop: int) -> bytes:
    """Fetch these bytes and no others. Like a file, an object gives fewer only where it ends."""
    stop, step = min(stop, found.size), bucket.PART_BYTES
    if stop - start > step:
        return b"".join(read_exactly(found, at, min(at + step, stop)) for at in range(start, stop, step))
    if stop <= start:
        return b""
    try:
        content, now = bucket.read_range(found.url, start, stop, found.e_tag)
    except bucket.Conflict:
        raise _changed(found, "replaced") from None
    except bucket.Missing:
        raise _changed(found, "deleted") from None
    except TransientError as error:
        raise Outage(str(error)) from None
    # Some servers and proxies ignore If-Match.
    if (now.size, version_of(now)) != (found.size, version_of(found)):
        raise _changed(found, "replaced")
    if len(content) != stop - start:
        raise Outage(f"Cannot read {found.url}: {len(content):,} of {stop - start:,} bytes arrived.")
    return bytes(content)


def _changed(found: Object, how: str) -> TransientError:
    # The next start lists it again, and refuses it only if its tokens have changed.
    return TransientError(
        f"{found.url} was {how} while it was in use. Start again once nothing writes there."
    )


def read_kept(found: Object, start: int, stop: int) -> bytes:
    """Like `read_exactly`, but through the blocks, so that nearby bytes then need no request."""
    asked = [(block, _BLOCKS.get(found, block)) for block in _blocks_of(found.size, start, stop)]
    return b"".join(each.result()[max(start - block.start, 0) : stop - block.start] for block, each in asked)


def fetch_ahead(found: Object, start: int, stop: int) -> None:
    """Begin to fetch the blocks that hold these bytes."""
    for block in _blocks_of(found.size, start, stop):
        _BLOCKS.get(found, block)


def _blocks_of(size: int, start: int, stop: int) -> Iterator[range]:
    """Yield the blocks that hold a range. Their edges follow from the size alone, so readers share them."""
    last = max(size - _LAST_BLOCK_BYTES, _FIRST_BLOCK_BYTES)
    while start < min(stop, size):
        if start < _FIRST_BLOCK_BYTES:
            block = range(min(_FIRST_BLOCK_BYTES, size))
        elif start >= last:
            block = range(last, size)
        else:
            edge = start - start % BLOCK_BYTES
            block = range(max(edge, _FIRST_BLOCK_BYTES), min(edge + BLOCK_BYTES, last))
        yield block
        start = block.stop


class _Blocks:
    """The blocks that were asked for last. Readers look at a file's start several times before reading it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Object, range], Future[bytes]] = OrderedDict()
        self._kept_bytes, self._lock = 0, threading.Lock()
        self._threads = ThreadPoolExecutor(REQUESTS_AT_ONCE, "blocks")

    def get(self, found: Object, block: range) -> Future[bytes]:
        with self._lock:
            future = self._kept.pop((found, block), None)
            if future is None:
                self._kept_bytes += len(block)
            if future is None or (future.done() and future.exception()):
                future = self._threads.submit(read_exactly, found, block.start, block.stop)
            self._kept[found, block] = future
            # A small block counts for as much as a first one, or millions of them would be kept.
            while self._kept_bytes > _KEPT_BYTES or len(self._kept) > _KEPT_BYTES // _FIRST_BLOCK_BYTES:
                (_, oldest), _ = self._kept.popitem(last=False)
                self._kept_bytes -= len(oldest)
            return future


_BLOCKS = _Blocks()


class ObjectFile(io.RawIOBase):
    """An object as a file. Once it is read from one large block into the next, later ones are fetched."""

    def __init__(self, found: Object) -> None:
        self._found, self._at = found, 0
        self._block, self._content = range(0), b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._found.size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._found.size:
            return 0
        if self._at not in self._block:
            block = next(_blocks_of(self._found.size, self._at, self._at + 1))
            future = _BLOCKS.get(self._found, block)
            if block.start == self._block.stop > _FIRST_BLOCK_BYTES:
                fetch_ahead(self._found, block.stop, block.stop + _BLOCKS_AHEAD * BLOCK_BYTES)
            self._block, self._content = block, future.result()
        piece = memoryview(self._content)[self._at - self._block.start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)
