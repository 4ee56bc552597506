"""The judgements themselves, on made-up curves."""

import math

import numpy as np
import pytest

from launcher.checkpoint.manifest import RunState
from launcher.position import Position
from launcher.recipe.schema import Recovery
from launcher.train import guards
from launcher.train.stragglers import Times, slow_ranks
from tests.support.layouts import recipe_for

RECIPE = recipe_for(optimizer={"clip": 1.0})


def follow(losses, norms, recipe=RECIPE, **state):
    """The steps that are skipped, and the last state."""
    state, skips = RunState(recipe={}, position=Position(), optimizer_steps=0, **state), []
    for step, (loss, norm) in enumerate(zip(losses, norms, strict=True), start=1):
        skipped = not norm < guards.spike_norm(state.health, recipe)
        skips += [step] * skipped
        state = state.model_copy(update={"position": Position(step=step)})
        state = guards.after_step(state, recipe.recovery, loss=loss, norm=norm, skipped=skipped)
        guards.check_health(state, recipe.recovery)
    return skips, state


def healthy(seed=0, steps=1500):
    """A power law with a small batch's noise, and norms with a heavy tail."""
    random, step = np.random.default_rng(seed), np.arange(1, steps + 1)
    losses = (2 + 9 * step**-0.4) * random.lognormal(0, 0.1, steps)
    return losses.tolist(), ((0.3 + 20 / step) * random.lognormal(0, 0.6, steps)).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_nothing_fires_on_a_noisy_healthy_run(seed):
    skips, state = follow(*healthy(seed))
    assert (skips, state.optimizer_steps) == ([], 1500)


def test_a_model_that_has_memorised_its_data_may_jump_about_near_zero():
    assert follow([1e-4] * 200 + [0.3] * 200, [1e-4] * 200 + [0.9] * 200)[0] == []


def test_spikes_are_skipped_and_leave_the_loss_scale_alone():
    losses, norms = healthy()
    norms[700:703] = [50.0] * 3
    skips, state = follow(losses, norms, loss_scale=guards.FIRST_LOSS_SCALE)
    assert (skips, state.optimizer_steps, state.loss_scale.scale) == ([701, 702, 703], 1497, 2**16)


def test_norms_that_stay_high_become_the_usual_ones():
    assert follow([3.0] * 400, [1.0] * 200 + [100.0] * 200)[0] == list(range(201, 207))


def test_a_loss_that_comes_down_again_is_no_divergence():
    losses, norms = healthy()
    losses[700:799] = [9.0] * 99
    assert not follow(losses, norms)[1].is_troubled


@pytest.mark.parametrize("rise", [lambda _: 6.0, lambda step: step / 300], ids=["at once", "creeping"])
def test_a_loss_that_stays_up_is_a_divergence(rise):
    losses = [3.0] * 200 + [3.0 + rise(step) for step in range(800)]
    with pytest.raises(guards.Diverged, match=r"above 4\.5 for 100 steps in a row"):
        follow(losses, [1.0] * 1000)


def watching(**recovery):
    return RECIPE.model_copy(update={"recovery": Recovery(**recovery)})


def test_the_recipe_says_how_high_a_spike_and_a_blown_up_loss_are():
    losses, norms = [3.0] * 200 + [4.0] * 200, [1.0] * 200 + [3.0] + [1.0] * 199
    assert follow(losses, norms)[0] == []
    assert follow(losses, norms, watching(spike_factor=2))[0] == [201]
    with pytest.raises(guards.Diverged, match=r"above 3\.6 for 100 steps"):
        follow(losses, norms, watching(blow_up_factor=1.2))
    assert not follow([3.0] * 200 + [9.0] * 200, norms, watching(blow_up_factor=None))[1].is_troubled


def test_gradients_that_stay_infinite_are_a_divergence_from_the_first_step():
    with pytest.raises(guards.Diverged, match="skipped for 50 steps in a row, up to step 50"):
        follow([math.nan] * 60, [math.nan] * 60)


def test_only_a_rank_that_costs_time_is_slow():
    usual = Times(forward_s=1.0, data_wait_s=0.0, step_s=4.0)
    ranks = [
        usual,
        usual._replace(forward_s=1.1),
        usual._replace(forward_s=1.5),
        usual._replace(data_wait_s=1),
    ]
    slow = slow_ranks([*ranks, usual])
    assert slow.keys() == {2, 3} and "forward" in slow[2] and "data" in slow[3]
    # Twice as slow at computing, in a step that is nearly all communication.
    assert not slow_ranks([Times(0.01, 0, 4.0), Times(0.02, 0, 4.0)])
