"""Opening a file as people save it: in any compression and Unicode encoding, whole or in part."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from launcher.data.files import File, unreadable
from launcher.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READ_BYTES = 1 << 16
# The second mark of zstd is a skippable frame's, with which pzstd begins.
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\0)|(?P<bz2>BZh\d1AY&SY)"
)
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Span(NamedTuple):
    """A range of a file's bytes. A reader takes the lines or groups of rows that fall into it."""

    file: File
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.file.size_bytes

    def share_of(self, count: int) -> range:
        return range(count * self.start // self.file.size_bytes, count * self.stop // self.file.size_bytes)


def first_bytes(path: Path, count: int = 16) -> bytes:
    with _explained(path), path.open("rb") as raw:
        return raw.read(count)


def is_compressed(start: bytes) -> bool:
    return _COMPRESSION.match(start) is not None


def encoding_of(start: bytes) -> str:
    return next((name for name, marks in _ENCODINGS.items() if start.startswith(marks)), "utf-8-sig")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The decompressed content, as a stream that can `peek`. Its first bytes decide, not its name."""
    with _explained(path), io.BufferedReader(io.FileIO(path), _READ_BYTES) as raw:
        match (found := _COMPRESSION.match(raw.peek(16))) and found.lastgroup:
            case "gzip":
                stream: Any = gzip.GzipFile(fileobj=raw)
            case "xz":
                stream = lzma.LZMAFile(raw)  # noqa: SIM115 (closed below)
            case "bz2":
                stream = bz2.BZ2File(raw)
            case "zstd":
                # By default, zstd refuses windows over 128 MiB. `--long=31` writes the largest there is.
                stream = zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
            case _:
                yield raw
                return
        with io.BufferedReader(stream, _READ_BYTES) as content:
            yield content


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as content, _decoded(content, encoding_of(content.peek(4))) as text:
        yield text


@contextlib.contextmanager
def open_lines(span: Span) -> Iterator[IO[str]]:
    """The lines that begin within a span. Only plain UTF-8 has spans that are not whole."""
    if span.is_whole:
        with open_text(span.file.path) as text:
            yield text
        return
    with _explained(span.file.path), span.file.path.open("rb") as raw:
        yield _decoded(_stretch(raw, _line_start(raw, span.start), _line_start(raw, span.stop)), "utf-8")


def lines_before(span: Span) -> int:
    """It reads the file up to the span, so it is for messages only."""
    with _explained(span.file.path), span.file.path.open("rb") as raw:
        text = _decoded(_stretch(raw, 0, _line_start(raw, span.start)), "latin-1")
        return sum(chunk.count("\n") for chunk in iter(lambda: text.read(1 << 20), ""))


def first_flaw(text: str) -> tuple[int, str] | None:
    """The place of the first byte that was not text, and a message about it."""
    if ("\0" in text or not is_unicode(text)) and (bad := _NOT_TEXT.search(text)):
        byte = ord(bad[0]) & 0xFF
        return bad.start(), f"byte 0x{byte:02x} is not UTF-8 text. Save the file as UTF-8, if it is text."
    return None


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _decoded(content: Any, encoding: str) -> IO[str]:
    # Bad bytes come through as surrogates, so that the reader can say which line has them.
    return io.TextIOWrapper(content, encoding, "surrogateescape")


def _line_start(raw: IO[bytes], offset: int) -> int:
    """Where the first line begins that begins at `offset` or later."""
    raw.seek(max(offset - 1, 0))
    while offset and (chunk := raw.readline(_READ_BYTES)) and not chunk.endswith(b"\n"):
        pass
    return raw.tell()


def _stretch(raw: IO[bytes], start: int, stop: int) -> IO[bytes]:
    class Stretch(io.RawIOBase):
        def readable(self) -> bool:
            return True

        def readinto(self, buffer: Any) -> int:
            chunk = raw.read(min(len(buffer), stop - raw.tell()))
            buffer[: len(chunk)] = chunk
            return len(chunk)

    raw.seek(start)
    return io.BufferedReader(Stretch(), _READ_BYTES)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, UnicodeError) as error:
        # The system's errors have a number, and the decompressors' have none.
        if isinstance(error, OSError) and error.errno:
            raise unreadable(path, error) from None
        raise damaged(path, error) from None


def damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged or cut short: {str(error).rstrip('. ')}. Copy or download it again."
    )
