"""Find the file and line of each document in a sample."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from launcher.data.cache import read_json
from launcher.data.corpus import Corpus, Group
from launcher.data.part_file import DOCUMENTS_SUFFIX, holds
from launcher.data.readers.bucket_paths import Location
from launcher.data.readers.files import File, Span, lines_before
from launcher.data.readers.formats import Kind
from launcher.data.stream import DOCUMENT, FileTokens
from launcher.data.workers import read_array

_BY_LINE = (Kind.JSON, Kind.CSV, Kind.TEXT)


@dataclass(frozen=True)
class Origin:
    """A document, or the part of one, in a sample."""

    start: int
    """The place of its first token in the sample."""
    tokens: int
    file: str | None
    """None if the cache has no record of it."""
    line: int | None = None
    row: int | None = None
    offset: int | None = None
    """In a token file, which has no lines: the number of tokens before it."""

    def __str__(self) -> str:
        if self.file is None:
            return "unknown: an earlier release tokenised it, or the cache has lost its record"
        if self.line:
            return f"{self.file}:{self.line}"
        return f"{self.file}, row {self.row}" if self.row else f"{self.file}, token {self.offset}"


@dataclass
class Origins:
    _file_starts: dict[int, list[int]] = field(default_factory=dict)
    _lines: dict[File, dict[int, int]] = field(default_factory=dict)
    """The lines before some of each file's bytes."""

    def of_sample(self, corpus: Corpus, source: str, index: int) -> list[Origin]:
        group, index = corpus.group_of(source, index)
        found: list[Origin] = []
        for start, stop in group.split.training_ranges(index, corpus.seq_len):
            for own, first, last in self._in_files(group, start, stop):
                for number, places in own.stream.overlaps(first, last):
                    done = sum(each.tokens for each in found)
                    found += self._in_shard(own, number, places, done)
        return found

    def _in_files(self, group: Group, start: int, stop: int) -> Iterator[tuple[FileTokens, int, int]]:
        """Yield each file that has some of these tokens, with their range in its own stream."""
        if id(group.files) not in self._file_starts:
            self._file_starts[id(group.files)] = [0, *itertools.accumulate(map(len, group.files))]
        starts = self._file_starts[id(group.files)]
        while start < stop:
            number = bisect.bisect_right(starts, start) - 1
            own, end = group.files[number], min(starts[number + 1], stop)
            shift = own.start.tokens - starts[number]
            yield own, start + shift, end + shift
            start = end

    def _in_shard(self, own: FileTokens, number: int, places: range, done: int) -> Iterator[Origin]:
        shard = own.stream.shards[number]
        if shard.original:
            earlier = (each for each in own.stream.shards[:number] if each.original == shard.original)
            offset = sum(each.digest.tokens for each in earlier) + places.start
            yield Origin(done, len(places), str(shard.path), offset=offset)
            return
        path, written = shard.location, read_json(shard.location.with_suffix(".json")) or {}
        count, listing = written.get("documents"), path.with_suffix(DOCUMENTS_SUFFIX)
        if not count or not holds(listing, count * DOCUMENT.itemsize):
            yield Origin(done, len(places), None)
            return
        document = functools.partial(_document, listing)
        place = places.start
        at = bisect.bisect_right(range(count), place, key=lambda number: document(number)[0]) - 1
        while place < places.stop:
            _, span, line = document(at)
            label, first_byte, _, _ = written["spans"][span]
            at += 1
            end = min(document(at)[0], places.stop) if at < count else places.stop
            where = done + place - places.start, end - place
            if own.file and label.partition(":")[0] in _BY_LINE:
                yield Origin(*where, str(own.file.path), line=self._lines_before(own.file, first_byte) + line)
            elif own.file or label.partition(":")[0] not in tuple(Kind):
                yield Origin(*where, str(own.file.path) if own.file else label, row=line)
            else:
                yield Origin(*where, None)
            place = end

    def _lines_before(self, file: File, first_byte: int) -> int:
        known = self._lines.setdefault(file, {0: 0})
        if first_byte not in known:
            since = max(each for each in known if each < first_byte)
            known[first_byte] = known[since] + lines_before(Span(file, first_byte, first_byte), since)
        return known[first_byte]


def _document(listing: Location, number: int) -> tuple[int, int, int]:
    start, span, line = read_array(listing, DOCUMENT, number, 1, is_searched=True).tolist()[0]
    return start, span, line
