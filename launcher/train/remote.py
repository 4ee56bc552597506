"""One rank's part in a run with `checkpoint.remote`: restoring before it trains, and uploading after."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist

from launcher.checkpoint import store
from launcher.checkpoint.lease import LeaseLost
from launcher.checkpoint.manifest import read_manifest
from launcher.checkpoint.saved import SavedCheckpoint, open_latest, open_named
from launcher.checkpoint.uploader import RETRY_S, Uploader
from launcher.core.collectives import on_rank_zero
from launcher.core.errors import PretrainError, TransientError
from launcher.core.ranks import UPLOAD_GROUP, Ranks
from launcher.recipe.schema import Recipe
from launcher.train import rollback
from launcher.train.device import joined
from launcher.train.remote_run import RemoteRun
from launcher.train.spec import Supervision

log = logging.getLogger(__name__)

PATIENCE_S = {"finished": 600.0, "stopped": 60.0}
"""How long a run that ends waits for a bucket that is out."""
_UPLOAD_TIMEOUT = timedelta(days=7)
"""A rank waits this long for another's upload. A hung rank is the watchdog's to find."""


class Remote:
    """Every rank has one. Rank 0 holds the lease from `restore` until the exit."""

    uploader: Uploader
    is_rolling_back = False

    def __init__(self, recipe: Recipe, ranks: Ranks, supervision: Supervision) -> None:
        assert recipe.checkpoint.remote
        self._recipe, self._ranks, self._supervision = recipe, ranks, supervision
        self._run, self._url = Path(recipe.output), recipe.checkpoint.remote
        self._held: RemoteRun | None = None
        self._step: int | None = None
        self._is_finished, self._lag = True, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._held is None:
            return
        try:
            if error is None:
                self._send_results(self._held)
            elif not self._lag:
                with suppress(PretrainError):
                    self._held.send_results(with_model=False)
        finally:
            self._held.close()

    def restore(
        self,
        device: torch.device,
        check: Callable[[], object],
        check_final: Callable[[], int | None],
        *,
        force: bool,
    ) -> int | None:
        """Meet the other ranks, and agree on the checkpoint to go on from.

        Rank 0 calls `check` before it fills an empty folder. All ranks get its result of `check_final`.
        """

        def take() -> None:
            if not store.ever_committed(self._run):
                check()
            held = RemoteRun(self._recipe)
            try:
                held.restore(force=force)
            except BaseException:
                held.close()  # Without sending records: the bucket may be another run's.
                raise
            self._held = held

        def newest() -> int | None:
            saved = open_latest(str(self._run), None)
            return saved.manifest.position.step if saved else None

        begin, timeout_s = self._supervision.begin, self._recipe.recovery.hang_timeout_s
        begin("start")
        with joined(device, self._ranks, timeout_s, partial(begin, "connect"), only_hosts=True) as world:
            begin("prepare")  # A first checkpoint or a model may take any time to copy.
            group = world.host_group
            on_rank_zero(take, group)
            uploads = self._held.uploads if self._held else None
            self.uploader = Uploader(self._run, self._url, self._ranks, uploads, group)
            while (step := on_rank_zero(newest, group)) is not None and not self.uploader.share(step, group):
                pass
            self._step = step
            self.is_rolling_back = on_rank_zero(partial(rollback.is_pending, self._run), group)
            finished_at: int | None = on_rank_zero(check_final, group)
        return finished_at

    def find_saved(self, recipe: Recipe) -> SavedCheckpoint | None:
        """Open the checkpoint that `restore` agreed on, or else the one to branch from."""
        if self._step is not None:
            folder = store.step_folder(self.uploader.home, self._step)
            return SavedCheckpoint(folder, read_manifest(folder))
        source = recipe.train.branch_from
        return open_named("train.branch_from", source, branch=True) if source else None

    def start_uploads(self) -> None:
        self.uploader.start(dist.new_group(backend="gloo", timeout=_UPLOAD_TIMEOUT, group_desc=UPLOAD_GROUP))

    def finish_uploads(self, step: int, *, finished: bool) -> None:
        """Wait until the bucket has the run's checkpoints. Collective."""
        self._supervision.begin("export", step)
        self._is_finished = finished
        is_hurried = not finished and self._supervision.stop_requested
        self._lag = self.uploader.finish(self._patience_s, only_needed=is_hurried) or ""
        if self._lag and finished and self.uploader.is_spread:  # The model could not be exported.
            raise self._behind_error()

    @property
    def _patience_s(self) -> float:
        return PATIENCE_S["finished" if self._is_finished else "stopped"]

    def _send_results(self, held: RemoteRun) -> None:
        deadline = time.monotonic() + self._patience_s
        while not self._lag:
            try:
                return held.send_results(with_model=self._is_finished)
            except LeaseLost:
                raise
            except PretrainError as error:
                if time.monotonic() > deadline:
                    self._lag = f"The remote copy in {self._url} lacks the run's results. {error}"
                time.sleep(RETRY_S)
        if self._is_finished:
            raise self._behind_error()
        log.warning("%s The next start on these disks uploads the rest.", self._lag)
        return None

    def _behind_error(self) -> TransientError:
        return TransientError(
            f"The run is trained and saved, but not uploaded. {self._lag}\n"
            "Keep the nodes' disks, and run the same command again."
        )
