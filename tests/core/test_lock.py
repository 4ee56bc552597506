"""The run's lock, held by real processes."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from launcher.checkpoint import save as saving
from launcher.core import lock as locking
from launcher.core.errors import InputError, PretrainError
from launcher.core.lock import lock_run
from tests.checkpoint.states import (
    files_under,
    make_checkpointer,
    resume,
    run_state,
    same,
    save,
    values,
    whole,
)

HOLDER = """
import fcntl, os, socket, sys
from pathlib import Path
from launcher.core import lock

def unsupported(*arguments):
    raise OSError(38, "Function not implemented")

run, setting = Path(sys.argv[1]), sys.argv[2]
if setting == "other host":
    # Its flock is local to its node, so we cannot see it.
    socket.gethostname, fcntl.flock = lambda: "node-7", lambda *arguments: None
if setting == "no flock":
    fcntl.flock = unsupported
lock.HEARTBEAT_S = 0.02
with lock.lock_run(run) as held:
    if setting == "with child" and os.fork():
        sys.stdin.readline()
    print("holding", flush=True)
    sys.stdin.readline()
    held.check()
"""


@pytest.fixture
def holder(tmp_path):
    with ExitStack() as stack:

        def start(setting):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            job = subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, setting], text=True, **pipes)
            stack.enter_context(job)
            stack.callback(job.kill)
            assert job.stdout.readline() == "holding\n"
            return job

        yield start


@pytest.mark.parametrize("setting", ["this host", "other host", "no flock"])
def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, holder, setting, monkeypatch):
    job = holder(setting)
    host = "node-7" if setting == "other host" else socket.gethostname()
    with pytest.raises(InputError, match=f"in use by process {job.pid} on {host}"), lock_run(tmp_path):
        pass
    job.kill()
    job.wait()
    # On one machine flock tells at once, so a wait that never ends must not matter.
    monkeypatch.setattr(locking, "STALE_S", 1e9 if setting == "this host" else 0.2)
    with lock_run(tmp_path) as lock:
        lock.check()
    assert files_under(tmp_path) == []


def test_a_forked_child_does_not_keep_the_lock(tmp_path, holder):
    job = holder("with child")
    job.kill()
    job.wait()
    with lock_run(tmp_path) as lock:
        lock.check()
        # The child was alive all along: it reads this, and finds that the lock is not its own.
        job.stdin.close()
        assert "no longer holds the lock" in job.stderr.read()
        lock.check()


def test_a_frozen_job_on_this_machine_keeps_its_lock(tmp_path, holder, monkeypatch):
    holder("this host").send_signal(signal.SIGSTOP)
    monkeypatch.setattr(locking, "STALE_S", 0)
    monkeypatch.setattr(locking, "EXIT_GRACE_S", 0.2)
    with pytest.raises(InputError, match="in use"), lock_run(tmp_path):
        pass


def test_a_frozen_job_elsewhere_loses_its_lock_and_learns_it(tmp_path, holder, monkeypatch):
    job = holder("other host")
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    monkeypatch.setattr(locking, "STALE_S", 0.2)
    with lock_run(tmp_path) as lock:
        job.send_signal(signal.SIGCONT)
        assert "no longer holds the lock" in job.communicate("\n")[1]
        lock.check()


def test_of_many_jobs_that_find_an_abandoned_lock_one_gets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "STALE_S", 0.2)
    monkeypatch.setattr(locking, "HEARTBEAT_S", 0.02)
    (tmp_path / ".lock-3").write_text('{"host": "cut sh')
    everyone = threading.Barrier(6, timeout=60)

    def compete(_):
        everyone.wait()
        try:
            with lock_run(tmp_path) as lock:
                everyone.wait()
                lock.check()
                return True
        except InputError:
            everyone.wait()
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(compete, range(6))) == 1


def test_a_job_that_loses_its_lock_during_a_save_commits_and_deletes_nothing(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locking, "HEARTBEAT_S", 3600)
    monkeypatch.setattr(locking, "STALE_S", 0)
    write_shard = saving.write_shard

    def write_and_be_overtaken(*arguments):
        written = write_shard(*arguments)
        monkeypatch.setattr(saving, "write_shard", write_shard)
        with lock_run(tmp_path):
            save(tmp_path, 1, seed=7)
        return written

    monkeypatch.setattr(saving, "write_shard", write_and_be_overtaken)
    with lock_run(tmp_path) as lock, pytest.raises(PretrainError, match="no longer holds the lock"):
        make_checkpointer(tmp_path, lock=lock, stream=True).save(run_state(1), lambda: whole(values(1)))
    assert same(resume(tmp_path)[1], values(7))
