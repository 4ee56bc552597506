"""Choose which checkpoint goes to the bucket next, and do rank 0's part of its upload. Imports no torch."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint import store
from launcher.checkpoint.fetch import mark_remote, step_url
from launcher.checkpoint.manifest import MANIFEST, Manifest, parse_manifest, read_extra_files, remote_of
from launcher.checkpoint.remote_store import RemoteStore
from launcher.core import bucket
from launcher.core.errors import PretrainError
from launcher.core.files import reading
from launcher.recipe.sections import Checkpoint

log = logging.getLogger(__name__)


class Uploads:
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
                states, milestones = self._local_checkpoints()
            if not states:
                return None
            self._tidy(states, milestones)
            newest, just_one = max(states), self._policy.model_copy(update={"keep_last": 1})
            needed = store.steps_to_keep(states, just_one) | (milestones & states.keys())
            others = set() if only_needed else store.steps_to_keep(states, self._policy) - needed
            order = sorted(needed, reverse=True)
            if self._took_newest and not newest_first:  # Take turns, or a slow bucket would get no milestone.
                order = [*order[1:], newest]
            order += sorted(others, reverse=True)
            step = next((step for step in order if self._is_lacking(states[step])), None)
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
        self.send_records()  # First, so that the curve reaches every checkpoint that is there.
        self.remote.commit(self._manifest)
        self._settled.add(self._manifest.checksum)
        mark_remote(folder, url)
        return True

    def lacks_newest(self) -> bool:
        return bool(store.committed(self._run)) and self._newest_step() not in self.remote.steps

    def describe_lag(self) -> str:
        saved = self._newest_step()
        there = max((step for step in self.remote.steps.copy() if step <= saved), default=0)
        has = f"is at step {there:,}" if there else "has no checkpoint yet"
        behind = f", {saved - there:,} steps behind the last save" if saved > there else ""
        return f"The remote copy in {self.remote.url} {has}{behind}."

    def _newest_step(self) -> int:
        return max(map(store.step_of, store.committed(self._run)), default=0)

    def _local_checkpoints(self) -> tuple[dict[int, Manifest], set[int]]:
        """Return the manifests that bear on uploading, and the milestones. Those in the bucket are many."""
        folders = store.committed(self._run)
        milestones = {store.step_of(each) for each in folders if (each / store.MILESTONE).exists()}
        states = {}
        for number, folder in enumerate(reversed(folders)):
            step = store.step_of(folder)
            if number <= self._policy.keep_last or step not in milestones or step not in self.remote.steps:
                with suppress(PretrainError):  # Rotation warns of it.
                    states[step] = store.read_whole(folder)
        return states, milestones

    def _is_lacking(self, manifest: Manifest) -> bool:
        return manifest.checksum not in self._settled and not self.remote.has(manifest)

    def _tidy(self, states: dict[int, Manifest], milestones: set[int]) -> None:
        if self._is_tidy:
            return
        # The last upload may have been rotated away here by now.
        known = [*states.values(), *filter(None, [self._manifest])]
        newest = states[max(states)].position
        held = [each for each in known if each.position.step <= newest.step and self.remote.has(each)]
        if held:
            self.remote.tidy(max(held, key=lambda each: each.position.step), self._policy, milestones)
        self._is_tidy = True


def send_shards(folder: Path, checkpoint_url: str, names: Sequence[str]) -> list[str]:
    """Upload those of the shards that this machine has, and return them."""
    found = [name for name in names if (folder / name).is_file()]
    for name in found:
        bucket.upload(folder / name, f"{checkpoint_url}/{name}")
    return found
