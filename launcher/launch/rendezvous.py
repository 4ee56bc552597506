"""Pass bytes between nodes that start themselves, through queues in a TCPStore on node 0.

Only those nodes import this module, and with it torch.
"""

import errno
import logging
import os
import queue
import secrets
import socket
import threading
import time
from datetime import timedelta

from launcher.core.errors import InputError, TransientError
from launcher.core.ranks import this_host
from launcher.launch.place import Place, head_address, is_public
from launcher.launch.processes import Stopwatch, listen_on

# torch's C++ would print a page for each lost connection, which we report ourselves. It reads the level
# on import, and the ranks must not inherit it.
_is_level_given = "TORCH_CPP_LOG_LEVEL" in os.environ
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
from torch.distributed import TCPStore  # type: ignore[attr-defined]  # noqa: E402

if not _is_level_given:
    del os.environ["TORCH_CPP_LOG_LEVEL"]

log = logging.getLogger(__name__)

REMIND_EVERY_S = 60.0
_TO_HEAD = "pretrain/to-head"
_THREAD = "line"
_TIMEOUT = timedelta(seconds=60)
_CONNECT_S = 5.0
_TICK_S = 0.05


class Mailbox:
    """Node 0's end. It hosts the store, so no call waits for another machine."""

    def __init__(self, place: Place, patience_s: float) -> None:
        self.address, listener = _listen_as_head(place, patience_s)
        if is_public(self.address):
            log.warning(
                "%s is a public address. Whoever can reach it can run code on the nodes, so close it to all "
                "others, or give --head a private one.",
                self.address,
            )
        # Without a socket of ours, the store would listen on every interface.
        self._store = TCPStore(
            self.address, place.port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach()
        )

    def send(self, session: int, content: bytes) -> None:
        self._store.queue_push(_to_session(session), content)

    def receive(self) -> list[bytes]:
        return _drain(self._store, _TO_HEAD)


class Line:
    """Another node's end, for one connection. A thread makes the calls, which block if node 0 vanishes."""

    def __init__(self, place: Place) -> None:
        self.session = secrets.randbits(63)
        self.address: str | None = None
        """Node 0's IP address, once it has answered."""
        self.problem: str | None = None
        """Why the connection has ended, or has not come about."""
        self.unanswered = Stopwatch()
        self._outgoing, self._incoming = queue.SimpleQueue[bytes](), queue.SimpleQueue[bytes]()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, args=(place,), name=_THREAD, daemon=True)
        self._thread.start()

    def send(self, content: bytes) -> None:
        self._outgoing.put(content)

    def receive(self) -> bytes | None:
        return None if self._incoming.empty() else self._incoming.get()

    def close(self) -> None:
        """Send what is left, unless that takes long."""
        self._is_closing = True
        self._thread.join(_CONNECT_S if self.address else 0)

    def _run(self, place: Place) -> None:
        try:
            address = head_address(place.head)
            # The store would retry for its whole timeout, at an address that may be out of date.
            socket.create_connection((address, place.port), _CONNECT_S).close()
            store = TCPStore(address, place.port, timeout=_TIMEOUT)
            if self._is_closing:
                return  # Its messages are out of date.
            self.address = address
            while not (self._is_closing and self._outgoing.empty()):
                while not self._outgoing.empty():
                    store.queue_push(_TO_HEAD, self._outgoing.get())
                for content in _drain(store, _to_session(self.session)):
                    self._incoming.put(content)
                self.unanswered.reset()
                time.sleep(_TICK_S)
        except socket.gaierror as error:
            self.problem = f"its name is not known ({error.strerror})"
        except (OSError, InputError) as error:
            self.problem = (getattr(error, "strerror", None) or str(error)).rstrip(".")
        except RuntimeError:
            self.problem = "the connection has ended"


def has_blocked_line() -> bool:
    """Whether a closed line is still waiting for a node 0 that has vanished."""
    return any(thread.name == _THREAD for thread in threading.enumerate())


def _to_session(session: int) -> str:
    return f"pretrain/to-{session}"


def _drain(store: TCPStore, key: str) -> list[bytes]:
    found = []
    while store.check([key]):  # queue_len would hold the GIL, also while it waits for a node that is gone.
        found.append(store.queue_pop(key, False))
    return found


def _listen_as_head(place: Place, patience_s: float) -> tuple[str, socket.socket]:
    """Wait until the head's name means this machine. That of a new pod takes a while to."""
    waited, remind_at = time.monotonic(), 0.0
    while True:
        try:
            address = head_address(place.head)
            return address, listen_on(address, place.port)
        except socket.gaierror as error:
            problem = f"that name is not known ({error.strerror})"
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                why = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
                raise InputError(
                    f"Port {place.port} on {this_host()}, where the nodes meet, {why}. If no other node here "
                    f"has rank 0, give every node another port, as in --head {place.head}:PORT."
                ) from None
            if _answers(address, place.port):
                raise InputError(
                    f"{this_host()} has node rank 0, but another machine already listens at {place.head}, "
                    f"port {place.port}. Give each node its own --node-rank, and 0 to the one that --head "
                    "names."
                ) from None
            problem = f"that is {address}, which is not an address of this machine"
        said = f"{this_host()} has node rank 0, so the nodes meet here as {place.head}, but {problem}."
        if (now := time.monotonic()) - waited > patience_s:
            raise TransientError(f"{said} Give --head the name or address of node 0.")
        if now > remind_at:
            log.warning("%s Waiting for that to change.", said)
            remind_at = now + REMIND_EVERY_S
        time.sleep(0.5)


def _answers(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), _CONNECT_S).close()
    except OSError:
        return False
    return True
