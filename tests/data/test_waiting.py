"""Waiting for another process that holds a lock of the cache."""

import threading
import time
from contextlib import nullcontext

import pytest

from launcher.core.errors import TransientError
from launcher.data import cache, prepare_limits


@pytest.mark.parametrize("stuck", [False, True])
def test_a_slow_holder_is_waited_for_and_a_stuck_one_is_not(tmp_path, monkeypatch, stuck):
    monkeypatch.setattr(cache, "_STUCK_S", 0.5)
    monkeypatch.setattr(cache, "_LONGEST_POLL_S", 0.05)
    monkeypatch.setattr(cache, "touch_locks", lambda: None)  # The waiter shares the holder's process here.
    monkeypatch.setattr(prepare_limits, "_INTERVAL_S", 0)
    made, holding = [], threading.Event()

    def make():
        holding.set()
        counter = prepare_limits.Progress("web", "tokens")
        for _ in range(30):
            time.sleep(0.05)
            if not stuck:
                counter.add(1)
        made.append("tokens")
        return made

    arguments = (tmp_path / "lock", "web", lambda: made or None, make)
    holder = threading.Thread(target=cache.once, args=arguments)
    holder.start()
    holding.wait()
    with pytest.raises(TransientError, match="no progress") if stuck else nullcontext():
        assert cache.once(*arguments) == ["tokens"]
    holder.join()
