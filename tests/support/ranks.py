"""Real ranks for tests, forked from one process that has already paid for the imports."""

import itertools
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.device import DEVICE

_PORTS = 1000
_turns = itertools.count(os.getpid())
_context = multiprocessing.get_context("forkserver")
# Importing DeepSpeed for a GPU starts CUDA, which does not survive a fork.
_context.set_forkserver_preload(["tests.support.preload" if DEVICE == "cpu" else "launcher.train.trainer"])


@dataclass
class Ended:
    status: int
    value: object
    output: str


def most_ranks(wanted):
    """Each needs a GPU of its own."""
    import torch

    return min(wanted, torch.cuda.device_count()) if DEVICE == "cuda" else wanted


def free_port():
    """Below those that the kernel hands out, or another test's ranks could get it before it is used."""
    first = 22000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 7 * _PORTS
    for turn in itertools.islice(_turns, _PORTS):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := first + turn % _PORTS))
            return port
    raise AssertionError("no free ports")


def _rank_main(folder, rank, env, cwd, call):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    status = 0
    try:
        function, arguments = call
        (folder / f"{rank}.value").write_bytes(pickle.dumps(function(*arguments)))
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def start(ranks, function, *arguments, env=None, timeout_s=1200):
    """Call `function` in `ranks` new processes. As under a launcher, one that fails ends the others."""
    shared = {
        **os.environ,
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        **(env or {}),
    }
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        for rank in range(ranks):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            call = (folder, rank, own, Path.cwd(), (function, arguments))
            processes.append(_context.Process(target=_rank_main, args=call))
            processes[-1].start()
        deadline = time.monotonic() + timeout_s
        try:
            while (alive := [p for p in processes if p.is_alive()]) and time.monotonic() < deadline:
                wait([p.sentinel for p in alive], timeout=1)
                if any(p.exitcode not in (None, 0, 75) for p in processes):
                    deadline = min(deadline, time.monotonic() + 10)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [_ended(folder, rank, process.exitcode) for rank, process in enumerate(processes)]


def _ended(folder, rank, status):
    value, log = folder / f"{rank}.value", folder / f"{rank}.log"
    output = log.read_text() if log.exists() else ""
    return Ended(status, pickle.loads(value.read_bytes()) if value.exists() else None, output)


def on_ranks(ranks, function, *arguments, env=None):
    """Each rank's return value."""
    ended = start(ranks, function, *arguments, env=env)
    failures = [
        f"rank {rank}, status {end.status}:\n{end.output}" for rank, end in enumerate(ended) if end.status
    ]
    assert not failures, "\n".join(failures)
    return [end.value for end in ended]
