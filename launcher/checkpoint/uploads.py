"""Rank 0's part of uploading: choose, commit and rotate a run's checkpoints in its bucket. Imports no torch.

Only the holder of the lease does this.

As on a disk, an object is deleted only if a journal names it and the manifest does not. A journal is a copy
of a manifest in `checkpoints/unfinished/`. The server commits a checkpoint by copying its journal to
`manifest.json`, and a job that takes the lease first removes all journals. So a job that has lost the lease
cannot commit, however late its request arrives.
"""

import logging
import re
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.checkpoint import rotation, store
from launcher.checkpoint.fetch import listed_steps, manifest_at, mark_remote, parsed, step_url
from launcher.checkpoint.lease import Lease
from launcher.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER,
    Manifest,
    parse_manifest,
    read_extra_files,
    remote_of,
)
from launcher.checkpoint.rotation import Outline
from launcher.checkpoint.shard import ShardInBucket
from launcher.core import bucket
from launcher.core.errors import DamagedCheckpoint, PretrainError, TransientError
from launcher.core.files import reading
from launcher.core.position import Position
from launcher.recipe.sections import Checkpoint

log = logging.getLogger(__name__)

_JOURNALS = f"{store.CHECKPOINTS}/{store.UPLOAD_JOURNALS}"
_JOURNAL_NAME = re.compile(r"step-(\d+)\.[0-9a-f]{16}\.json")
_LOOKUPS_AT_ONCE = 64


def is_undone(position: Position, by: Position) -> bool:
    """Whether a rollback on the way to `by` returned to before this position."""
    return any(skip.step < position.step for skip in by.skips if skip not in position.skips)


def has_passed(ours: Manifest | None, theirs: Manifest | None) -> bool:
    """Whether the way to our newest checkpoint led through theirs, so that our curve does for both."""
    if ours is None or theirs is None:
        return theirs is None
    return theirs.position.step <= ours.position.step and not is_undone(theirs.position, by=ours.position)


class RemoteStore:
    """The checkpoints that the bucket holds."""

    def __init__(self, lease: Lease) -> None:
        self.url, self.lease = lease.url, lease
        self.steps: set[int] = set()
        """Of the committed checkpoints. Nobody else writes, so they are listed only once."""
        self._outlines: dict[int, Outline | None] = {}
        self._last_manifest: Manifest | None = None
        self._begun: tuple[str, str] | None = None
        """The checksum and the journal of the upload that is under way."""
        self.sweep()
        listed = listed_steps(self.url)
        self.steps, self.milestones = self._having(MANIFEST, listed), self._having(store.MILESTONE, listed)

    def manifest(self, step: int) -> Manifest | None:
        """Return None if the step is not committed, or its manifest is damaged."""
        if (outline := self._outline(step)) is None:
            return None
        last = self._last_manifest
        return last if last and last.checksum == outline.checksum else self._read_manifest(step)

    def newest(self) -> Manifest | None:
        return next(filter(None, map(self.manifest, sorted(self.steps, reverse=True))), None)

    def has(self, manifest: Manifest | Outline) -> bool:
        theirs = self._outline(manifest.position.step)
        return theirs is not None and theirs.checksum == manifest.checksum

    def begin(self, manifest: Manifest, content: bytes, extra_files: Mapping[str, bytes]) -> list[str]:
        """Upload the journal and the tokenizer, and return the shards that are still to come."""
        step = manifest.position.step
        self.set_aside_undone(by=manifest.position)  # First, or a kill would leave them with the new curve.
        if self._begun is None or self._begun[0] != manifest.checksum:
            self._begun = None
            self.sweep()
            self._begun = manifest.checksum, self._new_journal(step)
        bucket.write(self._begun[1], content)
        self.lease.renew()
        for name, content in extra_files.items():
            self._write_extra_file(step, name, content)
        lacking = self._lacking(manifest)
        # Shards that were saved without checkpoint.remote have no random number, so names may recur.
        present = [name for name in manifest.files if name not in lacking]
        is_same = bucket.in_parallel(partial(self._has_shard, manifest), present)
        return lacking + [name for name, same in zip(present, is_same, strict=True) if not same]

    def commit(self, manifest: Manifest) -> None:
        assert self._begun
        step, target = manifest.position.step, f"{step_url(self.url, manifest.position.step)}/{MANIFEST}"
        if lacking := self._lacking(manifest):
            raise TransientError(f"{lacking[0]} of step {step} is not in {self.url}, though it was uploaded.")
        if step in self.steps:
            bucket.copy(target, self._new_journal(step))
        self.lease.renew(as_writer=True)
        bucket.copy(self._begun[1], target)
        self.steps.add(step)
        self._outlines[step], self._last_manifest = Outline.of(manifest), manifest
        journal, self._begun = self._begun[1], None
        bucket.delete([journal])

    def set_aside_undone(self, by: Position) -> None:
        """Set aside what a rollback on the way to `by` has undone, unless no checkpoint would be left."""
        undone = []
        for step in sorted(self.steps, reverse=True):
            if (theirs := self._outline(step)) and is_undone(theirs.position, by):
                undone.append(step)
            elif theirs and step != by.step:
                break
        for step in undone if len(undone) < len(self.steps) else ():
            self._set_aside(step, "diverged")

    def tidy(self, newest: Outline, policy: Checkpoint, milestones: Collection[int]) -> None:
        """Set aside what a rollback has undone, and apply the keeping rules. `newest` is committed."""
        self.set_aside_undone(by=newest.position)
        earlier = sorted(step for step in self.steps if step <= newest.position.step)
        # Of a long run's many milestones, only the latest bear on what else is kept.
        steps = {*earlier[-policy.keep_last - 1 :], *(set(earlier) - self.milestones)}
        bucket.in_parallel(self._outline, steps - self._outlines.keys())
        states = {step: state for step in steps if (state := self._outline(step))}
        marks = rotation.milestones_by_recipes(states, policy.keep_every) | (self.steps & set(milestones))
        for step in sorted(marks - self.milestones):
            bucket.write(f"{step_url(self.url, step)}/{store.MILESTONE}", b"")
            self.milestones.add(step)
        for step in sorted(states.keys() - self.milestones - rotation.steps_to_keep(states, policy)):
            self._uncommit(step, self._new_journal(step))
        self.sweep()

    def sweep(self) -> None:
        """Delete what the journals name and the manifests do not, then the journals."""
        for journal in bucket.children(f"{self.url}/{_JOURNALS}")[1]:
            named = _JOURNAL_NAME.fullmatch(journal.name)
            if named is None or (self._begun and journal.url == self._begun[1]):
                continue
            self.lease.renew()  # After the listing, which so has none of a later holder's journals.
            step, (content, _) = int(named[1]), bucket.read(journal.url)
            # Under a new name it cannot be committed any more, so the manifest is then final.
            bucket.write(renamed := self._new_journal(step), content)
            bucket.delete([journal.url])
            kept = self._read_manifest(step)
            if kept or step not in self.steps:  # A damaged manifest may name anything.
                unneeded = _objects_of(parsed(content)) - _objects_of(kept)
                bucket.delete([f"{step_url(self.url, step)}/{name}" for name in sorted(unneeded)])
            bucket.delete([renamed])

    def _having(self, name: str, steps: list[int]) -> set[int]:
        # One listing of all objects would have a key for each rank of each checkpoint.
        urls = [f"{step_url(self.url, step)}/{name}" for step in steps]
        found = bucket.in_parallel(bucket.stat, urls, _LOOKUPS_AT_ONCE)
        return {step for step, stored in zip(steps, found, strict=True) if stored}

    def _outline(self, step: int) -> Outline | None:
        if step in self.steps and step not in self._outlines:
            self._read_manifest(step)
        return self._outlines.get(step)

    def _read_manifest(self, step: int) -> Manifest | None:
        content = manifest_at(step_url(self.url, step))
        (self.steps.discard if content is None else self.steps.add)(step)
        manifest = None if content is None else parsed(content)
        self._outlines[step] = Outline.of(manifest) if manifest else None
        self._last_manifest = manifest or self._last_manifest
        return manifest

    def _new_journal(self, step: int) -> str:
        return f"{self.url}/{_JOURNALS}/{store.step_folder(Path(), step).name}.{secrets.token_hex(8)}.json"

    def _lacking(self, manifest: Manifest) -> list[str]:
        _, stored = bucket.children(step_url(self.url, manifest.position.step))
        sizes = {each.name: each.size for each in stored}
        return [name for name, file in manifest.files.items() if sizes.get(name) != file.size]

    def _has_shard(self, manifest: Manifest, name: str) -> bool:
        shard = ShardInBucket(Path(name), manifest.files[name], step_url(self.url, manifest.position.step))
        with suppress(DamagedCheckpoint):
            shard.read_header()  # It holds the checksums of the data.
            return True
        return False

    def _write_extra_file(self, step: int, name: str, content: bytes) -> None:
        url = f"{step_url(self.url, step)}/{TOKENIZER}/{name}"
        with suppress(bucket.Conflict):
            bucket.write(url, content, "nothing")
            return
        earlier, stored = bucket.read(url)
        if earlier != content:
            if step in self.steps:
                self._set_aside(step, "replaced")
            self.lease.renew()
            bucket.write(url, content, stored)

    def _set_aside(self, step: int, why: str) -> None:
        """Rename the manifest. The shards stay, since a bucket could only copy them."""
        aside = f"{step_url(self.url, step)}/{why}-manifest.{secrets.token_hex(4)}.json"
        self._uncommit(step, aside)
        bucket.delete([f"{step_url(self.url, step)}/{store.MILESTONE}"])
        self.milestones.discard(step)
        log.warning(
            "Step %d is no longer part of the run in the bucket. Its manifest is now %s.", step, aside
        )

    def _uncommit(self, step: int, new_name: str) -> None:
        manifest = f"{step_url(self.url, step)}/{MANIFEST}"
        self.lease.renew(as_writer=True)
        with suppress(bucket.Missing):  # An earlier try has deleted it.
            bucket.copy(manifest, new_name)
        bucket.delete([manifest])
        self.steps.discard(step)
        self._outlines.pop(step, None)


def _objects_of(manifest: Manifest | None) -> set[str]:
    return {*manifest.files, *(f"{TOKENIZER}/{name}" for name in manifest.extra_files)} if manifest else set()


class Uploads:
    """Chooses which of the folder's checkpoints goes to the bucket next, and begins and commits it."""

    def __init__(
        self, run: Path, remote: RemoteStore, policy: Checkpoint, send_records: Callable[[], None]
    ) -> None:
        self.remote, self.send_records = remote, send_records
        self.choosing = threading.Lock()
        self.under_way: set[int] = set()
        """The step whose files rotation must spare. Were it deleted, a slow bucket would never get one."""
        self._run, self._policy = run, policy
        self._manifest: Manifest | None = None
        self._settled: set[str] = set()
        """The checksums of checkpoints that have been uploaded, or never can be."""
        self._is_tidy, self._took_newest = False, False

    def choose(self, *, newest_first: bool = True, only_needed: bool = False) -> int | None:
        """Return the step to upload, or None once the bucket has all that the keeping rules keep.

        With `only_needed`, leave out those that only `keep_last` keeps.
        """
        while True:
            with self.choosing:
                self.under_way.clear()
            saved = store.newest_step(self._run)
            states, milestones = self._local_checkpoints()
            if saved != store.newest_step(self._run):  # That save's rotation may have deleted some of them.
                continue
            if not states:
                return None
            self._tidy(states, milestones)
            newest, just_one = max(states), self._policy.model_copy(update={"keep_last": 1})
            # The best may be missing from `states`: an old milestone that is uploaded, or one that is gone.
            needed = (rotation.steps_to_keep(states, just_one) | milestones) & states.keys()
            kept = rotation.steps_to_keep(states, self._policy) & states.keys()
            others = set() if only_needed else kept - needed
            order = sorted(needed, reverse=True)
            if self._took_newest and not newest_first:  # Take turns, or a slow bucket would get no milestone.
                order = [*order[1:], newest]
            order += sorted(others, reverse=True)
            step = next((step for step in order if self._is_wanted(states[step])), None)
            # The requests above take time, during which a save may have come and deleted it.
            with self.choosing:
                if step is None or (store.step_folder(self._run, step) / MANIFEST).exists():
                    self.under_way.update(() if step is None else [step])
                    self._took_newest = step == newest
                    return step

    def begin(self, step: int) -> list[str]:
        """Return the shards that the bucket lacks."""
        folder = store.step_folder(self._run, step)
        with reading(folder / MANIFEST):
            content = (folder / MANIFEST).read_bytes()
        self._manifest, self._is_tidy = parse_manifest(folder / MANIFEST, content), False
        return self.remote.begin(self._manifest, content, read_extra_files(folder, self._manifest))

    def commit(self, step: int, unseen: Sequence[str]) -> bool:
        """Commit the checkpoint that was begun. No rank has the shards in `unseen`."""
        assert self._manifest
        folder, url = store.step_folder(self._run, step), step_url(self.remote.url, step)
        for name in unseen:
            earlier = remote_of(folder)  # After a change of checkpoint.remote, the old place has them.
            if not (stored := bucket.stat(f"{earlier}/{name}") if earlier not in (None, url) else None):
                log.warning("Step %d cannot be uploaded: %s is on no node's disk.", step, name)
                self._settled.add(self._manifest.checksum)
                return False
            bucket.download(stored, folder / name)
            send_shards(folder, url, [name])
        position, newest = self._manifest.position, self.remote.newest()
        undoes_all = newest is not None and is_undone(newest.position, by=position)
        self.send_records()  # First, so that the curve reaches every checkpoint that is there.
        self.remote.commit(self._manifest)
        self._settled.add(self._manifest.checksum)
        mark_remote(folder, url)
        if undoes_all:  # The bucket had to keep its last checkpoints, and their curve, until now.
            self.remote.set_aside_undone(by=position)
            self.send_records()
        return True

    def lacks_newest(self) -> bool:
        saved = store.newest_step(self._run)
        return saved is not None and saved not in self.remote.steps

    def describe_lag(self) -> str:
        saved = store.newest_step(self._run) or 0
        there = max((step for step in self.remote.steps.copy() if step <= saved), default=0)
        has = f"is at step {there:,}" if there else "has no checkpoint yet"
        behind = f", {saved - there:,} steps behind the last save" if saved > there else ""
        return f"The remote copy in {self.remote.url} {has}{behind}."

    def _local_checkpoints(self) -> tuple[dict[int, Outline], set[int]]:
        """Return the checkpoints and the milestones, but for the older ones that the bucket has as such."""
        uploaded = self.remote.milestones & self.remote.steps
        states: dict[int, Outline] = {}
        milestones = set()
        for folder in reversed(store.step_folders(self._run)):
            if (step := store.step_of(folder)) in uploaded and len(states) > self._policy.keep_last:
                continue
            if rotation.is_milestone(self._run, step):
                milestones.add(step)
            with suppress(PretrainError):  # Rotation warns of it.
                states[step] = rotation.checked_outline(folder, trust_earlier=True)
        return states, milestones

    def _is_wanted(self, outline: Outline) -> bool:
        """Whether the bucket lacks the checkpoint, and it is still whole."""
        if outline.checksum in self._settled or self.remote.has(outline):
            return False
        with suppress(PretrainError):
            return bool(rotation.checked_outline(store.step_folder(self._run, outline.position.step)))
        return False

    def _tidy(self, states: dict[int, Outline], milestones: set[int]) -> None:
        if self._is_tidy:
            return
        # The last upload may have been rotated away here by now.
        known = list(states.values())
        if self._manifest and self._manifest.position.step <= max(states):
            known.append(Outline.of(self._manifest))
        known.sort(key=lambda each: each.position.step, reverse=True)
        if newest_uploaded := next(filter(self.remote.has, known), None):
            self.remote.tidy(newest_uploaded, self._policy, milestones)
        self._is_tidy = True


def send_shards(folder: Path, checkpoint_url: str, names: Sequence[str]) -> list[str]:
    """Upload those of the shards that this machine has, and return them."""
    found = [name for name in names if (folder / name).is_file()]
    for name in found:
        bucket.upload(folder / name, f"{checkpoint_url}/{name}")
    return found
