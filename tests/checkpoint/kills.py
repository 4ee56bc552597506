"""Runs a function in forked processes, each killed one file system operation later than the last."""

import itertools
import os
import signal
import traceback

import numpy as np

_OPERATIONS = [(os, name) for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir")]
# Called for each piece, so this one stops a shard half-way.
_OPERATIONS.append((np, "isfinite"))


def _die_at(moment):
    calls = itertools.count()

    def wrap(operation):
        def wrapped(*arguments, **options):
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(*arguments, **options)

        return wrapped

    for module, name in _OPERATIONS:
        setattr(module, name, wrap(getattr(module, name)))


def killed_at(moment, action):
    """Whether `action` was killed. If not, it has finished before that many operations.

    Call this in a process of its own.
    """
    # A kill cannot tell a synced file from a cached one, so the tests need not wait for the disk.
    os.fsync = lambda descriptor: None
    pid = os.fork()
    if pid == 0:
        try:
            _die_at(moment)
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0
