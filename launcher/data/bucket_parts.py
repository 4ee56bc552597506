"""Keep the parts of a source in a bucket, where no lock reaches from one node to another.

A part is written on the node's disk, uploaded under a name of its own, and read back. Then a conditional put
of its `.head` object makes it the part. So no tokens are ever overwritten: of two nodes that made the same
part, one finds the other's and deletes its own.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from launcher.core import bucket
from launcher.core.errors import TransientError
from launcher.data.cache import stand_in
from launcher.data.part_file import DOCUMENTS_SUFFIX, PartFile, Written
from launcher.data.readers.bucket_paths import BucketPath, Location, listed
from launcher.data.readers.objects import REQUESTS_AT_ONCE, version_of
from launcher.data.stream import Digest, Shard
from launcher.data.workers import Encoded, read_digest

_SUFFIXES = (".bin", DOCUMENTS_SUFFIX, ".json")
_TRIES = 10


class _Head(NamedTuple):
    """Which upload is the part."""

    file: str
    e_tag: str
    """Of the version of `file` that was read back."""
    written: Written


class BucketPart(PartFile):
    def __init__(self, folder: BucketPath, number: int, dtype: str) -> None:
        super().__init__(folder, number, dtype)
        self._folder, self._number = BucketPath(folder.url), number
        self._plain = self._folder / self.path.name
        self._head_url = self._plain.with_suffix(".head").url
        self._head: _Head | None = None
        self._head_version: bucket.Object | None = None
        if (folder / self._plain.with_suffix(".head").name).exists():
            self._look(folder)

    @property
    def lock(self) -> Location:
        return self._plain.with_suffix(".lock")

    def written(self) -> Written:
        """Return what was uploaded when the bucket was last asked."""
        return self._written

    def latest(self) -> Written:
        if not self._written.complete:
            self._look(self._folder)
        return self._written

    def resume(self) -> Written:
        """Go on from this node's draft, or from an upload that `max_tokens` ended, whichever is further."""
        draft = self._draft()
        if draft.written().items >= self._written.items:
            return draft.written()
        assert isinstance(self.path, BucketPath)
        for suffix in _SUFFIXES:
            bucket.download(self.path.with_suffix(suffix).version(), draft.local.with_suffix(suffix))
        return self._written

    def extend(
        self,
        written: Written,
        batches: Iterable[Encoded],
        labels: Sequence[tuple[str, int]],
        enough: Callable[[int], bool],
        check: Callable[[], None],
    ) -> Written:
        draft = self._draft()
        written = draft.extend(written, batches, labels, enough, check)
        is_intact = _holds_all(self.latest(), written) or self._publish(draft, written)
        for suffix in reversed(_SUFFIXES):
            draft.local.with_suffix(suffix).unlink(missing_ok=True)
        if not is_intact:
            raise TransientError(
                f"The upload of {self._plain} did not hold the tokens that were written to {draft.path}. "
                "Both are deleted. Run the same command again."
            )
        return self._written

    def shard(self, tokens: int | None = None) -> Shard:
        return replace(super().shard(tokens), checked_e_tag=self._head.e_tag if self._head else "")

    def _draft(self) -> PartFile:
        return PartFile(stand_in(self._plain).parent, self._number, self._dtype.str)

    def _look(self, folder: BucketPath) -> None:
        self._head, self._head_version, self._written = None, None, Written()
        # A damaged head counts as none, and is replaced.
        with suppress(bucket.Missing, ValueError, TypeError, KeyError):
            content, self._head_version = bucket.read(self._head_url)
            stored = json.loads(content)
            self._head = _Head(stored["file"], stored["e_tag"], Written(**stored["written"]))
        if self._head:
            folder = (
                folder if (folder / self._head.file).exists() else self._folder
            )  # Newer than the listing.
            self.path = (folder / self._head.file).pinned()
            documents = (folder / self._head.file).with_suffix(DOCUMENTS_SUFFIX)
            self._written = self._head.written if self._is_whole(self._head.written, documents) else Written()

    def _publish(self, draft: PartFile, written: Written) -> bool:
        """Upload the draft and make it the part, unless another node's is. False if it was damaged."""
        own = self._plain.with_name(f"{self._plain.stem}-{secrets.token_hex(6)}.bin")
        urls = [own.with_suffix(suffix).url for suffix in _SUFFIXES]
        for suffix, url in zip(_SUFFIXES, urls, strict=True):
            bucket.upload(draft.local.with_suffix(suffix), url)
        own = own.pinned()
        found = read_digest(own, self._dtype.str, written.tokens, threads=REQUESTS_AT_ONCE)
        if found != Digest(written.tokens, written.digest):
            bucket.delete(urls)
            return False
        head = json.dumps({"file": own.name, "e_tag": version_of(own.version()), "written": vars(written)})
        for tries in range(_TRIES):
            self._look(self._folder)
            if self._head and self._head.file == own.name:
                return True
            if _holds_all(self._written, written):
                # A put that seemed to fail may have arrived. If a longer upload has then taken the place
                # of ours, an index may name ours. Nothing takes the place of a complete one.
                if not tries or written.complete:
                    bucket.delete(urls)
                return True
            with suppress(bucket.Conflict):
                bucket.write(self._head_url, head.encode(), self._head_version or "nothing")
        raise TransientError(f"Cannot write {self._head_url}: it keeps changing. Run the same command again.")


def parts_in(folder: Location, count: int, dtype: str) -> list[PartFile]:
    """Return a source's parts, on a disk or in a bucket."""
    place = listed(folder)
    if isinstance(place, BucketPath):
        return bucket.in_parallel(lambda number: BucketPart(place, number, dtype), range(count))
    return [PartFile(place, number, dtype) for number in range(count)]


def _holds_all(one: Written, other: Written) -> bool:
    return (one.complete, one.items) >= (other.complete, other.items)
