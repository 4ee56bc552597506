"""Ports and interfaces for the ranks to meet on."""

import errno
import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.errors import InputError
from launcher.ranks import Ranks, this_host


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def interface_towards(peer: str) -> str | None:
    """The interface through which this machine reaches another."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This sends nothing, and only chooses a route.
            own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own for each in addresses):
                return name
    return None


def prepare_to_meet(ranks: Ranks) -> None:
    """For ranks that no keeper started: fail now, and not an hour into the rendezvous."""
    if ranks.size == 1:
        return
    head, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    try:
        socket.getaddrinfo(head, None)
    except OSError as error:
        raise InputError(
            f"{this_host()} cannot find {head}, where the ranks meet: {error.strerror}. "
            "Set MASTER_ADDR to the first node's IP address."
        ) from None
    if ranks.rank == 0 and os.environ.get("TORCHELASTIC_RUN_ID") is None:
        _check_port(port)
    # gloo would offer the address of the host's name, which is 127.0.1.1 on Debian and Ubuntu.
    if ranks.size > ranks.local_size and (interface := _outward_interface(head)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _outward_interface(head: str) -> str | None:
    if (interface := interface_towards(head)) != "lo" or head == "localhost" or is_loopback(head):
        return interface
    # This is the first node, and only here does its name mean loopback. The others use its main address.
    with suppress(OSError):
        routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
        return next((name for name, destination, *_ in routes if destination == "00000000"), None)
    return None


def _check_port(port: str) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", int(port)))
        except (OSError, ValueError, OverflowError) as error:
            problem = "is taken" if getattr(error, "errno", 0) == errno.EADDRINUSE else "cannot be used"
            raise InputError(
                f"Port {port} on {this_host()}, where the ranks meet, {problem}. Choose another with "
                "deepspeed's --master_port or MASTER_PORT, or use `pretrain run`, which finds a free one."
            ) from None
