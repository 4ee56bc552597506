"""Saving: training waits for a copy to host memory, and a thread writes and commits it."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from launcher.checkpoint import commit, journal, store
from launcher.checkpoint.agree import all_gather_json, on_all_ranks, on_rank_zero, rank_in
from launcher.checkpoint.files import NAME_PATTERN, make_folder, remove_file, sync_folder, writing
from launcher.checkpoint.index import number_tensors, summarise
from launcher.checkpoint.lock import RunLock
from launcher.checkpoint.manifest import MANIFEST, RunState, ShardFile, read_manifest
from launcher.checkpoint.shard import cut_parts, write_shard
from launcher.checkpoint.snapshot import HostBuffer, Snapshot, own_share, part_of, streamed
from launcher.errors import PretrainError
from launcher.recipe.schema import Checkpoint
from launcher.slices import Shape, Slice

log = logging.getLogger(__name__)


class Saver:
    """Every rank makes one, and calls `save` at the same steps.

    `group` is a gloo group that nothing else uses, or None for one process. Ranks that hold the same
    slices pass `replica=(index, count)` and write a share each. With `stream`, a slice's data is valid
    only until the next is requested, so `save` copies nothing and blocks until the commit.
    """

    def __init__(
        self,
        run: Path,
        policy: Checkpoint,
        tensors: Mapping[str, Shape],
        *,
        group: ProcessGroup | None,
        replica: tuple[int, int] = (0, 1),
        stream: bool = False,
        extra_files: Mapping[str, bytes] | None = None,
        lock: RunLock | None = None,
    ) -> None:
        self._run = run
        self._policy = policy
        self._tensors = {name: tuple(shape) for name, shape in tensors.items()}
        self._group = group
        self._replica = replica
        self._stream = stream
        self._extra_files = self._constant_files = dict(extra_files or {})
        self._lock = lock
        self._buffer = HostBuffer()
        self._thread: threading.Thread | None = None
        self._failure: PretrainError | None = None
        for name in self._extra_files:
            if not re.fullmatch(NAME_PATTERN, name):
                raise ValueError(f"{name!r} is not a plain file name")

    @property
    def failed(self) -> bool:
        """Whether `wait` will raise, as far as is known now. Ranks learn it at slightly different times."""
        return self._failure is not None

    def wait(self) -> None:
        """Block until the last save is committed, or raise its failure: once, and alike on every rank."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def reserve(self, slices: Callable[[], Iterable[Slice]]) -> None:
        """Optional: take the host memory now, so that a shortage shows early and no save waits for it."""
        if not self._stream:
            self._buffer.reserve(list(own_share(slices(), self._tensors, self._replica)))

    def save(
        self, state: RunState, slices: Callable[[], Iterable[Slice]], files: Mapping[str, bytes] | None = None
    ) -> None:
        """Wait for the previous save, and start this one. On return the state may change.

        `files` are extra files of this step alone. Rank 0's are written.
        """
        self.wait()
        self._extra_files = {**self._constant_files, **(files or {})}
        state = state.model_copy(deep=True)
        snapshot: Snapshot | Exception
        try:
            snapshot = self._take_snapshot(slices)
        except Exception as error:
            snapshot = error  # Raised where the other ranks will hear of it.
        if self._stream:
            self._save(state, snapshot)
            self.wait()
        else:
            # A daemon, so that a job that fails elsewhere can exit without its peers.
            self._thread = threading.Thread(
                target=self._save, args=(state, snapshot), name="saver", daemon=True
            )
            self._thread.start()

    def _take_snapshot(self, slices: Callable[[], Iterable[Slice]]) -> Snapshot:
        def share() -> Iterable[Slice]:
            yield from own_share(slices(), self._tensors, self._replica)

        if self._stream:
            return streamed([part_of(piece) for piece in share()], share())
        return self._buffer.copy(list(share()))

    def _save(self, state: RunState, snapshot: Snapshot | Exception) -> None:
        step = state.position.step
        try:
            positions = all_gather_json(state.position.model_dump(exclude={"changes", "skips"}), self._group)
            step = positions[0]["step"]
            if any(position != positions[0] for position in positions):
                raise PretrainError("The ranks disagree on how far the run has come. Please report this.")
            self._write_and_commit(state, snapshot, len(positions))
        except Exception as error:
            # Anything else comes from a collective, which fails when a peer has died or is far behind.
            reason = error if isinstance(error, PretrainError) else f"Lost contact with another rank: {error}"
            failure = PretrainError(f"Saving step {step} failed; earlier checkpoints are untouched. {reason}")
            failure.__cause__ = error
            self._failure = failure

    def _write_and_commit(self, state: RunState, snapshot: Snapshot | Exception, ranks: int) -> None:
        step, group = state.position.step, self._group
        folder = store.step_folder(self._run, step)
        name = None
        try:
            generation = on_rank_zero(partial(self._prepare, step, ranks), group)
            name = commit.shard_name(rank_in(group), generation)
            written = on_all_ranks(partial(self._write, folder / name, snapshot), group)
            on_rank_zero(partial(self._commit, folder, state, generation, written), group)
        except PretrainError:
            with suppress(PretrainError, OSError):
                listed = on_rank_zero(partial(self._discard, folder), group)
                # Rank 0 has deleted every shard that it can see, but this one may be on a node's own disk.
                if name is not None and name not in listed:
                    remove_file(folder / name)
            raise
        if rank_in(group) == 0:
            self._tidy(folder, step)

    def _check_lock(self) -> None:
        if self._lock is not None:
            self._lock.check()

    def _prepare(self, step: int, ranks: int) -> int:
        self._check_lock()
        return commit.prepare_folder(self._run, step, ranks, self._extra_files)

    def _write(self, path: Path, snapshot: Snapshot | Exception) -> dict[str, Any]:
        if isinstance(snapshot, Exception):
            raise snapshot
        with writing(path):
            make_folder(path.parent)
            size, header_checksum = write_shard(path, cut_parts(snapshot.parts), snapshot.arrays)
            sync_folder(path.parent)
        holds = summarise(snapshot.parts, number_tensors(self._tensors))
        return ShardFile(size=size, header_checksum=header_checksum, holds=holds).model_dump()

    def _commit(self, folder: Path, state: RunState, generation: int, written: list[Any]) -> None:
        self._check_lock()
        files = {
            commit.shard_name(rank, generation): ShardFile.model_validate(file)
            for rank, file in enumerate(written)
        }
        extra_files = self._extra_files | commit.inherited_files(folder, state.tokenizer)
        manifest = commit.build_manifest(state, self._tensors, files, extra_files)
        commit.check_visible(folder, manifest)
        commit.write_draft(folder, manifest)
        # Older checkpoints are about to be deleted on the strength of this one.
        read_manifest(folder, journal.MANIFEST_DRAFT)
        self._check_lock()
        commit.publish(folder)

    def _discard(self, folder: Path) -> list[str]:
        """Free a failed save's files, and return the shards that are committed there nevertheless."""
        self._check_lock()  # Without the lock, files of the same names may be another job's.
        with writing(folder):
            journal.sweep(folder)
            return list(read_manifest(folder).files) if (folder / MANIFEST).exists() else []

    def _tidy(self, folder: Path, step: int) -> None:
        try:
            self._check_lock()
            journal.sweep(folder)
            store.rotate(self._run, self._policy, step)
        except (OSError, PretrainError) as error:
            log.warning("Step %d is saved, but older files could not be deleted: %s", step, error)
