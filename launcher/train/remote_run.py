"""Take a run's lease in its bucket, and bring the run's folder in line with the bucket. Imports no torch.

A folder goes on from its own checkpoints only if no other folder has written to the bucket since it did.
"""

import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import (
    FINAL,
    check_replaceable_at,
    fetch_export,
    model_in,
    record_at,
    send_export,
    withdraw_export,
)
from launcher.checkpoint.fetch import fetch, listed_steps, manifests_in, newest_of, step_url
from launcher.checkpoint.lease import Lease, read_holder
from launcher.checkpoint.manifest import Manifest
from launcher.checkpoint.saved import SavedCheckpoint, open_latest
from launcher.checkpoint.uploads import RemoteStore, Uploads, has_passed, is_undone, send_shards
from launcher.core import bucket
from launcher.core.errors import DamagedCheckpoint, InputError, PretrainError, SettingError
from launcher.core.files import replace, writing
from launcher.core.lock import lock_run
from launcher.core.position import Change, Position, Skip
from launcher.core.redaction import redact_recipe
from launcher.monitor.remote_records import RemoteRecords, stored_records
from launcher.monitor.timeline import TIMELINE
from launcher.recipe.schema import Recipe
from launcher.train import rollback

log = logging.getLogger(__name__)

_KEY = "checkpoint.remote"
_LINK = ".remote.json"


class _Link(BaseModel):
    """What a folder remembers of its last start with a bucket."""

    url: str
    place: str
    """The machine and the path, so that a copy of the folder does not take a running job's lease."""
    token: str
    """Of the lease."""
    writers: list[str | None] = []
    """While one of these is the bucket's last writer, the folder has all of the run's history."""


def _read_link(run: Path, url: str) -> _Link | None:
    with suppress(OSError, ValidationError):
        if (link := _Link.model_validate_json((run / _LINK).read_bytes())).url == url:
            return link
    return None


def _place(run: Path) -> str:
    return f"{socket.gethostname()}:{run.resolve()}"


def _own_token(run: Path, url: str) -> str | None:
    """Return the token of this folder's last lease. Whoever holds the folder's lock knows that job ended."""
    link = _read_link(run, url)
    return link.token if link and link.place == _place(run) else None


def _own_newest(run: Path) -> Manifest | None:
    for folder in store.newest_first(run):
        with suppress(DamagedCheckpoint):
            return store.read_own_manifest(folder)
    return None


def find_remote(recipe: Recipe) -> SavedCheckpoint | None:
    """Open the bucket's newest checkpoint if a start would go on from there. This writes nothing."""
    run, url = Path(recipe.output), recipe.checkpoint.remote
    assert url
    if any(store.newest_first(run)):
        link, found = _read_link(run, url), read_holder(url)
        if link is None or found is None or found[0].writer in link.writers:
            return None
    if (fetched := newest_of(url)) is None or (saved := open_latest(str(fetched), None)) is None:
        return None
    if recipe.train.branch_from not in (None, saved.recipe.train.branch_from):
        raise SettingError(
            _KEY,
            f"{_KEY} is {url}, which holds a run that did not branch from {recipe.train.branch_from}. Give "
            "the branch a place of its own. To resume that run, set train.branch_from to null.",
        )
    return saved


class RemoteRun:
    """Create one only while holding the lock on the run's folder, and close it."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.checkpoint.remote
        self._run, self.url = Path(recipe.output), recipe.checkpoint.remote
        self._policy = recipe.keeping_rules
        if read_holder(self.url) is None:
            self._refuse_others_files()
        link = _read_link(self._run, self.url)
        self.lease = Lease(self.url, _own_token(self._run, self.url))
        # A lease that was deleted, or a place that was filled by hand, names no writer.
        self._was_linked = bool(link and link.writers and self.lease.last_writer)
        self._is_current = link is not None and self.lease.last_writer in link.writers
        try:
            self._write_link(link.writers if link else [])
            self._remote, self._records = RemoteStore(self.lease), RemoteRecords(self._run, self.lease)
        except BaseException:
            self.close()
            raise
        self.uploads = Uploads(self._run, self._remote, self._policy, self._send_records)

    def close(self) -> None:
        self.lease.close()

    def restore(self, *, force: bool = False) -> None:
        """Give the folder the bucket's checkpoints, without their shards, and its records and model."""
        if not self._was_linked:
            self._refuse_secrets()
        ours, theirs = _own_newest(self._run), self._remote.newest()
        is_ahead = self._is_ahead(ours, theirs)
        self._check_final(theirs or ours, force=force)
        if theirs and not is_ahead:
            rollback.conclude(self._run)
            self._set_aside_others_than(theirs)
        self._fetch_checkpoints(ours if is_ahead else None)
        self._records.restore(prefer_theirs=not is_ahead, keep_theirs=not self._is_current)
        if model_in(self._run / FINAL) is None:
            fetch_export(f"{self.url}/{FINAL}", self._run / FINAL)
        self._write_link([self.lease.last_writer, self.lease.token])
        if theirs and not is_ahead:
            step = theirs.position.step
            log.info("Restored the run from %s, whose newest checkpoint is of step %d.", self.url, step)

    def fetch_step(self, step: int) -> None:
        """Give the folder a checkpoint that only the bucket has."""
        folder = store.step_folder(self._run, step)
        if step in self._remote.steps and not store.was_committed(folder):
            fetch(step_url(self.url, step), folder)
            if step in self._remote.milestones:
                with writing(folder):
                    (folder / store.MILESTONE).touch()

    def send_checkpoint(self, step: int) -> None:
        """Upload a checkpoint from this process alone, and set aside those that it undoes.

        The keeping rules are not applied: the folder's may be older than those that the run last had.
        """
        lacking = self.uploads.begin(step)
        sent = send_shards(store.step_folder(self._run, step), step_url(self.url, step), lacking)
        if not self.uploads.commit(step, sorted(set(lacking) - set(sent))):
            raise InputError(f"Step {step:,} is not whole, here or in {self.url}. Choose another step.")
        self._remote.sweep()

    def withdraw_model(self) -> None:
        withdraw_export(f"{self.url}/{FINAL}", self.lease)

    def send_results(self, *, with_model: bool) -> None:
        if with_model:
            send_export(self._run / FINAL, f"{self.url}/{FINAL}", self.lease)
        self._send_records()

    def _write_link(self, writers: list[str | None]) -> None:
        link = _Link(url=self.url, place=_place(self._run), token=self.lease.token, writers=writers)
        replace(self._run / _LINK, link.model_dump_json())

    def _refuse_secrets(self) -> None:
        """The first release kept a recipe's secrets in its manifests, which are uploaded unchanged."""
        for manifest in store.whole_manifests(self._run):
            if redact_recipe(manifest.recipe) != manifest.recipe:
                folder = store.step_folder(self._run, manifest.position.step)
                raise SettingError(
                    _KEY,
                    f"{folder} has a secret in its recipe, which {_KEY} would "
                    f"upload. Save a later step without {_KEY}, and move the earlier checkpoints away.",
                )

    def _refuse_others_files(self) -> None:
        """Check a place where no job has been. It may hold a run's folder that was copied there by hand."""
        stored = stored_records(self.url)
        if stored and TIMELINE not in stored and not listed_steps(self.url):
            raise SettingError(
                _KEY,
                f"{_KEY} is {self.url}, where the run would overwrite {', '.join(list(stored)[:8])}, which "
                "it did not write. Choose another place, or move those objects away.",
            )

    def _send_records(self) -> None:
        # A rollback cuts the curve. Until the bucket follows it, a resume there needs the curve as it was.
        self._records.send(with_curve=has_passed(_own_newest(self._run), self._remote.newest()))

    def _is_ahead(self, ours: Manifest | None, theirs: Manifest | None) -> bool:
        """Whether the run goes on from the folder. Refuse a bucket that holds another run."""
        if theirs is None:
            return ours is not None or self._is_current
        if ours is None:
            return False
        advice = f"Choose another {_KEY}. To go on with the bucket's run, choose another output."
        if not self._is_same_run(ours, theirs):
            raise SettingError(_KEY, f"{self.url} holds another run than {self._run} does. {advice}")
        if self._was_linked:
            has_gone_back = rollback.is_pending(self._run) or is_undone(theirs.position, by=ours.position)
            return self._is_current and (has_gone_back or has_passed(ours, theirs))
        if _leads_to(ours.position, theirs.position):
            return False
        if not _leads_to(theirs.position, ours.position):
            raise SettingError(
                _KEY, f"{self.url} and {self._run} have trained on in different ways. {advice}"
            )
        return True

    def _is_same_run(self, ours: Manifest, theirs: Manifest) -> bool:
        if ours.run and theirs.run:
            return ours.run.id == theirs.run.id
        if self._was_linked and self._is_current:
            return True
        # The first release gave runs no id, so they must have had a checkpoint in common.
        own = store.identity_of(store.step_folder(self._run, ours.position.step), ours).older_checkpoints
        others = theirs.run.older_checkpoints if theirs.run else (theirs.checksum, theirs.first_checksum)
        return not {*own, ours.first_checksum or ours.checksum}.isdisjoint(others)

    def _check_final(self, newest: Manifest | None, *, force: bool) -> None:
        """Refuse to replace another run's model with the folder's. A folder without one gets it later."""
        check_replaceable_at(url := f"{self.url}/{FINAL}")
        ours, theirs = model_in(self._run / FINAL), record_at(url)
        if force or not (ours and theirs) or theirs.checkpoint in (None, ours.checkpoint):
            return
        if not (theirs.is_from(newest.run) if newest and newest.run else ours.run and ours.run == theirs.run):
            raise SettingError(
                _KEY,
                f"{url} holds the model of another run, which this one would replace. Choose another "
                f"{_KEY}, or add --force to replace that model.",
            )

    def _set_aside_others_than(self, theirs: Manifest) -> None:
        """Set aside the folder's checkpoints that are not on the way to the bucket's newest."""
        for folder in reversed(store.ever_committed(self._run)):
            with suppress(DamagedCheckpoint):
                ours = store.read_own_manifest(folder)
                if self._remote.has(ours):
                    return
                if ours.position.step not in self._remote.steps and _leads_to(ours.position, theirs.position):
                    continue
            with writing(folder):
                store.set_aside(folder, "superseded")

    def _fetch_checkpoints(self, ours: Manifest | None) -> None:
        """Fetch the checkpoints, except older milestones and those that a rollback in the folder undid."""
        remote, steps = self._remote, sorted(self._remote.steps)
        milestones = sorted(remote.milestones & remote.steps)
        wanted = {*steps[-self._policy.keep_last - 1 :], *milestones[-1:], *(set(steps) - remote.milestones)}
        if (newest := remote.newest()) and newest.best:
            wanted.add(newest.best.step)
        lacking = sorted(wanted - set(map(store.step_of, store.ever_committed(self._run))), reverse=True)

        def fetch_unless_undone(step: int) -> None:
            if ours is None or has_passed(ours, remote.manifest(step)):
                self.fetch_step(step)

        # The newest first: after a kill, the next start tells by that one whether the folder has this run.
        for batch in (lacking[:1], lacking[1:]):
            bucket.in_parallel(fetch_unless_undone, batch)


def _leads_to(earlier: Position, later: Position) -> bool:
    """Whether the changes and rollbacks on the way to `earlier` are those of `later` up to there."""
    before: list[Change | Skip] = [*earlier.changes, *earlier.skips]
    after: list[Change | Skip] = [*later.changes, *later.skips]
    return (
        earlier.step <= later.step
        and all(each in after for each in before)
        and all(each in before or each.step >= earlier.step for each in after)
    )


@contextmanager
def restored(recipe: Recipe) -> Iterator[RemoteRun]:
    with closing(RemoteRun(recipe)) as remote:
        remote.restore()
        yield remote


def send_last_records(recipe: Recipe) -> None:
    """Upload what a supervisor has recorded since its ranks ended, and free the lease of killed ones."""
    run, url = Path(recipe.output), recipe.checkpoint.remote
    if url is None or (link := _read_link(run, url)) is None or link.token not in link.writers:
        return
    try:
        with lock_run(run):
            if (found := read_holder(url)) and found[0].token == _own_token(run, url):
                with closing(lease := Lease(url, link.token)):
                    theirs = next(manifests_in(url), None)
                    RemoteRecords(run, lease).send(with_curve=has_passed(_own_newest(run), theirs))
    except PretrainError as error:
        log.warning("The run's last events are not in the bucket. %s", error)
