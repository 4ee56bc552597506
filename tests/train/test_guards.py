"""The judgements themselves, on made-up curves."""

import math
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

from launcher.checkpoint.manifest import RunState
from launcher.core.position import Position
from launcher.data.order import Mixture
from launcher.recipe.sections import Recovery
from launcher.train import guards
from launcher.train.callbacks import Times, slow_ranks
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


CHANCE = math.log(257)


def feed(steps, weights, batch=4, state=None, ends=False):
    """Each of `steps` gives a loss and a norm, from the share of its batch's rows that are `hard`."""
    state = state or RunState(recipe={}, position=Position(), optimizer_steps=0)
    mixture, skips = Mixture(weights), []
    shares = {name: float(share) for name, share in mixture.shares.items()}
    for number, measure in enumerate(steps, start=1):
        step = state.position.step + 1
        counts = mixture.counts((step - 1) * batch, step * batch)
        after = Position(step=step, samples=Counter(state.position.samples) + Counter(counts))
        health = guards.with_mixture(state.health, shares, CHANCE)
        rare = guards.rare_sources(health, state.position, after)
        loss, norm = measure(counts.get("hard", 0) / batch)
        skipped = not norm < guards.spike_norm(health, RECIPE, rare)
        skips += [step] if skipped else []
        state = state.model_copy(update={"position": after, "health": health})
        state = guards.after_step(
            state, RECIPE.recovery, loss=loss, norm=norm, skipped=skipped, rare=rare, chance_loss=CHANCE
        )
        state = RunState.model_validate_json(state.model_dump_json())
        guards.check_health(state, RECIPE.recovery, is_last_step=ends and number == len(steps))
    return skips, state


def mixed(hard):
    return 0.05 + 5 * hard, 0.02 + 12 * hard


def losses_of(*losses):
    return [lambda _, loss=loss: (loss, 1.0) for loss in losses]


ONE, OTHER, RARE = {"easy": 1}, {"hard": 1}, {"easy": 0.993, "hard": 0.007}


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("share", [0.002, 0.007, 0.012, 0.026, 0.06, 0.11, 0.3, 0.9])
def test_a_healthy_mixture_skips_nothing_and_could_end_at_any_step(share, batch):
    state = None
    for _ in range(300):
        skips, state = feed([mixed], {"easy": 1 - share, "hard": share}, batch, state, ends=True)
        assert not skips
    assert state.position.samples["hard"]


def test_a_real_spike_is_skipped_with_or_without_the_rare_source_in_its_batch():
    with_it = next(s for s in range(200, 400) if Mixture(RARE).counts(4 * s - 4, 4 * s)["hard"])
    steps = [mixed] * 400
    steps[with_it - 1], steps[with_it + 5] = (lambda _: (1.3, 80.0)), (lambda _: (0.05, 3.0))
    assert feed(steps, RARE)[0] == [with_it, with_it + 6]


def test_a_rare_hard_source_does_not_hide_a_blow_up():
    with pytest.raises(guards.Diverged, match="100 steps in a row"):
        feed([mixed] * 200 + losses_of(2.0) * 110, RARE)


@pytest.mark.parametrize(
    "losses",
    [
        [5.5, *[9.0] * 5],
        [5.5, 7.0, 8.0, 9.0, 10.0, 11.0],
        [5.5, 60.0],
        [*np.linspace(5.5, 1, 20), *[1.0] * 30, *[3.0] * 5],
        [1.0, 9.0, 6.0, 4.0, *[2.5] * 150],
        [1.0, 3.0, 4.4, 4.4, 4.4],
        [*[2.0] * 20, *[9.0, 0.0] * 3],
    ],
    ids=[
        "at once",
        "gradually",
        "in the last step",
        "below the first loss",
        "settling",
        "in stages",
        "prompts",
    ],
)
def test_a_blow_up_before_the_window_is_full_is_a_divergence(losses):
    with pytest.raises(guards.Diverged, match="The loss has been above"):
        feed(losses_of(*losses), ONE, ends=True)


@pytest.mark.parametrize(
    "losses",
    [
        [0.0, *[2.5] * 150],
        [0.3, *[2.5] * 30, 0.3, *[2.5] * 150],
        [0.3, *[2.5] * 150],
        [1.0, 2.5, 2.2, 1.9],
        [2.0] * 50 + [4.0],
    ],
)
def test_an_easy_first_batch_or_a_hard_last_one_is_no_divergence(losses):
    assert not guards.is_unhealthy(feed(losses_of(*losses), ONE, ends=True)[1])


@pytest.mark.parametrize(
    ("last", "is_unhealthy"),
    [
        ([(2.0, 99.0)], False),
        ([(2.0, math.inf)], False),
        ([(2.0, 99.0)] * 3, True),
        ([(math.nan,) * 2], True),
    ],
)
def test_a_run_may_end_on_a_skipped_step_but_not_on_several_or_without_a_loss(last, is_unhealthy):
    steps = losses_of(2.0) * 120 + [lambda _, pair=pair: pair for pair in last]
    with pytest.raises(guards.Diverged, match="skipped") if is_unhealthy else nullcontext():
        assert feed(steps, ONE, ends=True)[0] == [121]


def test_batches_that_are_all_prompt_set_neither_level():
    steps = [*[lambda _: (0.0, 0.0)] * 40, lambda _: (2.0, 5.0)] * 4 + [lambda _: (2.0, 5.0)] * 3
    skips, state = feed(steps, ONE, ends=True)
    assert not skips and not state.is_troubled


@pytest.mark.parametrize(
    ("steps", "loss", "is_unhealthy"),
    [(1, 2.0, False), (5, 2.0, False), (16, 2.0, True), (5, math.nan, True)],
)
def test_overflows_in_fp16_are_no_divergence_while_the_loss_scale_can_fall(steps, loss, is_unhealthy):
    state = RunState(recipe={}, position=Position(), optimizer_steps=0, loss_scale=guards.FIRST_LOSS_SCALE)
    with pytest.raises(guards.Diverged, match="skipped") if is_unhealthy else nullcontext():
        assert len(feed([lambda _: (loss, math.inf)] * steps, ONE, state=state, ends=True)[0]) == steps


def test_the_level_keeps_up_with_a_falling_loss():
    with pytest.raises(guards.Diverged, match="10 steps in a row"):
        feed(losses_of(*np.linspace(5, 1, 200), *[2.5] * 10), ONE, ends=True)


def test_a_harder_mixture_is_no_blow_up_but_one_that_follows_its_start_is():
    state = feed(losses_of(0.5) * 150, ONE)[1]
    assert not feed(losses_of(9.0, 7.0, *[4.0] * 150), OTHER, state=state, ends=True)[1].is_troubled
    for losses in ([2.0, *[4.0] * 100], [40.0] * 100):
        with pytest.raises(guards.Diverged, match="100 steps in a row"):
            feed(losses_of(*losses), OTHER, state=state)


def changed(state, key):
    return state.model_copy(update={"health": guards.after_changes(state.health, [key])})


@pytest.mark.parametrize("key", ["optimizer.lr", "train.steps", "data.seq_len"])
@pytest.mark.parametrize("weights", [ONE, OTHER], ids=["same mixture", "other mixture"])
def test_a_blow_up_is_not_forgotten_at_a_change(key, weights):
    state = changed(feed(losses_of(1.0) * 150 + losses_of(4.0) * 40, ONE)[1], key)
    with pytest.raises(guards.Diverged, match="100 steps in a row, up to step 250"):
        feed(losses_of(4.0) * 100, weights, state=state)


def test_only_a_change_to_what_is_measured_resets_the_levels():
    state = feed(losses_of(1.0) * 150, ONE)[1]
    assert not feed(losses_of(4.0) * 150, ONE, state=changed(state, "distill"))[1].is_troubled
    assert feed([lambda _: (1.0, 50.0)], ONE, state=changed(state, "optimizer.lr"))[0] == [151]
    with pytest.raises(guards.Diverged, match=r"above 1\.5 for 100 steps"):
        feed(losses_of(4.0) * 100, ONE, state=changed(state, "optimizer.lr"))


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
