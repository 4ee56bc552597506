"""Let one job at a time write a run's place in a bucket, by conditional puts on one object.

The holder rewrites the object every few seconds, and another job may take it once it has stayed the same for
a while. No clocks are compared. A holder that was cut off learns at its next renewal whether it still holds.
"""

import logging
import os
import secrets
import threading
import time
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from launcher.core import bucket
from launcher.core.errors import InputError, PretrainError
from launcher.core.ranks import this_host

log = logging.getLogger(__name__)

LEASE = "pretrain-lease.json"
RENEW_S = 5.0
LAPSE_S = 30.0
_POLL_S = 0.5


class LeaseLost(PretrainError):
    """Another job has taken the lease."""


class Holder(BaseModel):
    token: str
    host: str
    pid: int
    renewals: int = 0
    """Makes each version differ, since an ETag may be a hash of the content."""
    released: bool = False
    writer: str | None = None
    """The token of the last job that changed the checkpoints."""


def read_holder(url: str) -> tuple[Holder, bucket.Object] | None:
    try:
        content, stored = bucket.read(f"{url}/{LEASE}")
        return Holder.model_validate_json(content), stored
    except bucket.Missing:
        return None
    except ValidationError:
        raise InputError(f"{url}/{LEASE} is damaged. If no job is running there, delete it.") from None


def is_held(url: str) -> bool:
    """Whether a job is renewing the lease. After a kill, this takes a few renewals' time."""
    first = now = read_holder(url)
    deadline = time.monotonic() + 2.5 * RENEW_S
    while now and not now[0].released and time.monotonic() < deadline:
        if now != first:
            return True
        time.sleep(_POLL_S)
        now = read_holder(url)
    return False


class Lease:
    def __init__(self, url: str, own_token: str | None = None) -> None:
        """Take the lease, or raise InputError if its holder lives. `own_token` is one that is known dead."""
        self.url, self.is_lost = url, False
        self._lock, self._released = threading.Lock(), threading.Event()
        found = _wait_until_free(url, own_token)
        self.last_writer = found[0].writer if found else None
        self.token = secrets.token_hex(16)
        self._holder = Holder(token=self.token, host=this_host(), pid=os.getpid(), writer=self.last_writer)
        self._stored = found[1] if found else None
        try:
            self.renew()
        except LeaseLost:
            raise _in_use(url, "a job that has just started") from None
        with suppress(bucket.Conflict):
            bucket.write(f"{url}/{LEASE}", self._holder.model_dump_json().encode(), "nothing")
            raise InputError(
                f"The server of {url} ignores conditional puts, so two jobs could write there at once. "
                "Upgrade it, or use another."
            )
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def renew(self, *, as_writer: bool = False) -> None:
        """Raise LeaseLost unless this job has held the lease without a break."""
        self._put({"writer": self.token} if as_writer else {})

    def check(self) -> None:
        """Raise if a renewal has found the lease lost. This makes no request."""
        if self.is_lost:
            raise LeaseLost(
                f"This job no longer holds the lease on {self.url}: another job took it over, or {LEASE} was "
                "deleted. If no other job is running there, start this one again."
            )

    def close(self) -> None:
        self._released.set()
        with suppress(PretrainError):  # It then lapses, which only delays the next job.
            self._put({"released": True})
        self.is_lost = True

    def _keep(self) -> None:
        while not self._released.wait(RENEW_S) and not self.is_lost:
            with suppress(PretrainError):  # Uploads report an outage, and `check` a loss.
                self.renew()

    def _put(self, changes: dict[str, object]) -> None:
        with self._lock:
            while True:
                self.check()
                changes["renewals"] = self._holder.renewals + 1
                self._holder = self._holder.model_copy(update=changes)
                content = self._holder.model_dump_json().encode()
                try:
                    self._stored = bucket.write(f"{self.url}/{LEASE}", content, self._stored or "nothing")
                    return
                except bucket.Conflict:
                    found = read_holder(self.url)
                if found and found[0].token == self.token:  # Our own put, whose answer never came.
                    self._stored = found[1]
                else:
                    self.is_lost = True


def _wait_until_free(url: str, own_token: str | None) -> tuple[Holder, bucket.Object] | None:
    found, since, changes = read_holder(url), time.monotonic(), 0
    announced = False
    while found and not found[0].released and found[0].token != own_token:
        holder = f"process {found[0].pid} on {found[0].host}"
        if changes > 1:  # One renewal may have been on its way when the holder was killed.
            raise _in_use(url, holder)
        if time.monotonic() - since > LAPSE_S:
            break
        if not announced:
            log.warning("%s was held by %s. Waiting %.0f s to be sure it is gone.", url, holder, LAPSE_S)
            announced = True
        time.sleep(_POLL_S)
        before, found = found, read_holder(url)
        if found != before:
            since, changes = time.monotonic(), changes + 1
    return found


def _in_use(url: str, holder: str) -> InputError:
    return InputError(
        f"{url} is in use by {holder}. Wait for that job, stop it, or choose another checkpoint.remote."
    )
