"""Files of token ids, checked once and then read in place: .npy, Megatron's .bin, and raw arrays."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from launcher.data.allowance import Allowance
from launcher.data.cache import examine_once
from launcher.data.files import File, unreadable
from launcher.data.progress import Progress
from launcher.data.stream import Digest, Shard, TokenStream
from launcher.errors import InputError
from launcher.recipe.schema import Source

_CHUNK_TOKENS = 1 << 22
_NPY_MARK = b"\x93NUMPY"
# Mark, version, code of the ids' type, sequences, documents. Then come the sequences' lengths and offsets.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MARK = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Header(TypedDict):
    dtype: str
    tokens: int
    offset_bytes: int


class _Content(TypedDict):
    digest: int
    lowest: int
    highest: int


def open_token_files(
    label: str, source: Source, files: Sequence[File], cache: Path, vocab: int, allowance: Allowance
) -> TokenStream:
    place = [str(Path(source.path).absolute()), source.dtype]
    described = [_megatron_index(file) or file for file in files]
    found = examine_once(
        cache, label, ["header", place], described, lambda f: _header(label, f, source.dtype)
    )
    headers: dict[File, _Header] = {}
    total = 0
    for file, description, header in zip(files, described, found, strict=True):
        if description is not file and file.size_bytes != _size_bytes(header):
            raise InputError(
                f"{file.path} has {file.size_bytes:,} bytes, but {description.path.name} describes "
                f"{_size_bytes(header):,}. Copy both files again."
            )
        if source.max_tokens is not None:
            header["tokens"] = min(header["tokens"], source.max_tokens - total)
        if header["tokens"]:
            headers[file] = header
            total += header["tokens"]

    progress = Progress(f"{label}: checking", "tokens", total)
    # Under a limit, how much of a file counts depends on the files before it.
    limits = source.max_tokens and [header["tokens"] for header in headers.values()]
    contents = examine_once(
        cache,
        label,
        ["ids", place, limits, sorted({header["dtype"] for header in headers.values()})],
        list(headers),
        lambda file: _scan(file, headers[file], progress),
        lambda unread: allowance.check_reading(label, sum(_size_bytes(headers[file]) for file in unread)),
    )

    shards = []
    for (file, header), content in zip(headers.items(), contents, strict=True):
        if content["lowest"] < 0 or content["highest"] >= vocab:
            outside = content["lowest"] if content["lowest"] < 0 else content["highest"]
            raise InputError(
                f"{file.path} holds token id {outside}, but the vocabulary has ids 0 to {vocab - 1}. "
                "Raise model.vocab, or check the tokenizer and the integer type that made the file."
            )
        digest = Digest(header["tokens"], content["digest"])
        shards.append(Shard(file.path, header["dtype"], digest, header["offset_bytes"], file))
    return TokenStream(shards)


def _size_bytes(header: _Header) -> int:
    return header["tokens"] * np.dtype(header["dtype"]).itemsize


def _megatron_index(file: File) -> File | None:
    index = file.path.with_suffix(".idx")
    return File.of(index) if file.path.suffix == ".bin" and index.exists() else None


def _header(label: str, file: File, stated: str | None) -> _Header:
    try:
        with file.path.open("rb") as raw:
            start = raw.read(1 << 14)
        if file.path.suffix == ".idx":
            header = _megatron_header(file, start)
        elif stated is None or start.startswith(_NPY_MARK):
            header = _npy_header(label, file)
        else:
            header = _raw_header(label, file, start, stated)
    except OSError as error:
        raise unreadable(file.path, error) from None
    if stated not in (None, own := np.dtype(header["dtype"]).name):
        raise InputError(
            f"{file.path} says that its ids are {own}, but {label}.dtype is {stated}. Remove it."
        )
    return header


def _raw_header(label: str, file: File, start: bytes, stated: str) -> _Header:
    dtype = np.dtype(stated).newbyteorder("<")
    tokens, left_over = divmod(file.size_bytes, dtype.itemsize)
    if left_over:
        raise InputError(
            f"{file.path} has {file.size_bytes:,} bytes, which is not a whole number of {stated} ids. "
            f"Check {label}.dtype, or copy the file again."
        )
    ids = np.frombuffer(start, dtype)
    # Too narrow a type gives ids that are all in the vocabulary, so no other check would notice.
    if len(ids) >= 256 and ids[1::2].max() <= 3 < ids[::2].max() and len(set(ids[::2].tolist())) > 8:
        raise InputError(
            f"In {file.path}, read as {stated}, every second id is 0 or nearly so: its ids seem to be wider. "
            f"Correct {label}.dtype."
        )
    return {"dtype": dtype.str, "tokens": tokens, "offset_bytes": 0}


def _megatron_header(index: File, start: bytes) -> _Header:
    mark, version, code, sequences, _ = _MEGATRON_HEADER.unpack_from(
        start.ljust(_MEGATRON_HEADER.size, b"\0")
    )
    if (mark, version) != (_MEGATRON_MARK, 1) or code not in _MEGATRON_TYPES:
        raise InputError(
            f"{index.path} is not a Megatron index of token ids. If the .bin file beside it is a raw array, "
            "move the index away and set the source's dtype."
        )
    if index.size_bytes < _MEGATRON_HEADER.size + 12 * sequences:
        raise InputError(f"{index.path} is cut short. Copy it again.")
    tokens = 0
    with index.path.open("rb") as raw:
        raw.seek(_MEGATRON_HEADER.size)
        for done in range(0, sequences, _CHUNK_TOKENS):
            tokens += int(np.fromfile(raw, "<i4", min(_CHUNK_TOKENS, sequences - done)).sum(dtype=np.int64))
    return {"dtype": _MEGATRON_TYPES[code], "tokens": tokens, "offset_bytes": 0}


def _npy_header(label: str, file: File) -> _Header:
    try:
        array = np.lib.format.open_memmap(file.path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(
            f"{file.path} is not a whole .npy file of numbers ({error}). Write it again with numpy.save. "
            f"If it is a raw array, set {label}.dtype."
        ) from None
    if array.dtype.kind not in "iu":
        raise InputError(f"{file.path} holds {array.dtype} values, not token ids. Save them as integers.")
    if not array.flags.c_contiguous:
        raise InputError(f"{file.path} is stored column by column. Save array.ravel() instead.")
    return {"dtype": array.dtype.str, "tokens": array.size, "offset_bytes": array.offset}


def _scan(file: File, header: _Header, progress: Progress) -> _Content:
    digest, lowest, highest = Digest(), 0, 0
    try:
        with file.path.open("rb") as raw:
            raw.seek(header["offset_bytes"])
            for start in range(0, header["tokens"], _CHUNK_TOKENS):
                chunk = np.fromfile(
                    raw, np.dtype(header["dtype"]), min(_CHUNK_TOKENS, header["tokens"] - start)
                )
                digest += Digest.of(chunk)
                lowest, highest = (
                    min(lowest, int(chunk.min(initial=0))),
                    max(highest, int(chunk.max(initial=0))),
                )
                progress.add(len(chunk))
    except OSError as error:
        raise unreadable(file.path, error) from None
    return {"digest": digest.value, "lowest": lowest, "highest": highest}
