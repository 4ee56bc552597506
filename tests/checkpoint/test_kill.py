"""A real SIGKILL before each file system operation of a save, and half-way through the shard."""

import itertools
import shutil

import pytest

from launcher.checkpoint.verify import verify
from launcher.core.lock import lock_run
from launcher.recipe.sections import Checkpoint
from tests.checkpoint.kills import killed_at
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
from tests.support.ranks import on_ranks

KEEP_ONE = Checkpoint(keep_last=1)
OLD, NEW = 100, 200


def kill_at_every_moment(folder, earlier_step):
    """Which values a resume gets after each kill."""
    template, outcomes = folder / "template", []
    template.mkdir()
    if earlier_step:
        save(template, earlier_step, seed=OLD)
    for moment in itertools.count():
        run = shutil.copytree(template, folder / str(moment))

        def job(run=run):
            with lock_run(run) as lock:
                checkpointer = make_checkpointer(run, KEEP_ONE, lock=lock)
                checkpointer.save(run_state(2), lambda: whole(values(NEW)))
                checkpointer.wait()

        killed = killed_at(moment, job)
        with lock_run(run):
            step, state = resume(run)
            outcomes.append(step and next(seed for seed in (OLD, NEW) if same(state, values(seed))))
            assert step == {None: None, OLD: earlier_step, NEW: 2}[outcomes[-1]]
            if step:
                verify(run, lambda line: None)
            # The restarted job may save at the interrupted step, or only later.
            for step in (2, 3)[moment % 2 :]:
                save(run, step, KEEP_ONE)
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000003"]
        assert len(files_under(run)) == 4
        if not killed:
            break
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("earlier_step", "before"), [(None, None), (1, OLD), (2, OLD)], ids=["first", "rotating", "same step"]
)
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, earlier_step, before):
    [outcomes] = on_ranks(1, kill_at_every_moment, tmp_path, earlier_step)
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [before, NEW]
    assert outcomes.count(before) > 20 and outcomes.count(NEW) > 3
