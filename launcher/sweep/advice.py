"""Ask Optuna which values to try next, and which trial to prune.

The study is rebuilt from the trials for each question, so a resumed sweep chooses as an uninterrupted
one would. A stored study with a seeded sampler would draw its first values again.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from launcher.sweep.file import Choices, Dimension, Range, Sweep
from launcher.sweep.store import Trial, comparable

optuna.logging.set_verbosity(optuna.logging.ERROR)

_MOST_DRAWS = 200
_PRUNE_FROM_PERCENT, _PRUNE_UNTIL_PERCENT = 25, 90
_PRUNE_AFTER_TRIALS = 3


def propose(sweep: Sweep, trials: Sequence[Trial]) -> dict[str, str] | None:
    """Return values that no trial has had, or None if the space is exhausted."""
    space = {key: _distribution(dimension) for key, dimension in sweep.search.items()}
    tried = [trial.values for trial in trials]
    if len(tried) >= math.prod(map(_size, sweep.search.values())):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        study = optuna.create_study(sampler=_sampler(sweep, seed=sweep.seed + len(trials)))
        losses = {trial.number: trial.eval_loss for trial in comparable(trials)}
        study.add_trials([_to_optuna(trial, losses.get(trial.number), sweep, space) for trial in trials])
        if sweep.start and not trials:
            study.enqueue_trial(_parameters(sweep.start, sweep))
        for _ in range(_MOST_DRAWS):
            drawn = study.ask(space).params
            values = {
                key: dimension.spell(drawn[key]) if isinstance(dimension, Range) else drawn[key]
                for key, dimension in sweep.search.items()
            } | ({} if trials else sweep.start)
            if values not in tried:
                return values
            if isinstance(study.sampler, TPESampler):  # It would go on drawing its favourite.
                study.sampler = RandomSampler(seed=sweep.seed + len(trials))
    return None


def should_prune(trial: Trial, trials: Sequence[Trial]) -> bool:
    """Whether it is worse than the median finished trial was at the same share of its length."""
    if not trial.curve or max(trial.curve) > _PRUNE_UNTIL_PERCENT:
        return False
    study = optuna.create_study()
    study.add_trials(
        create_trial(value=each.eval_loss, intermediate_values=each.curve)
        for each in trials
        if each.state == "finished" and each.validation in (trial.validation, None)
    )
    pruner = optuna.pruners.MedianPruner(_PRUNE_AFTER_TRIALS, _PRUNE_FROM_PERCENT)
    return pruner.prune(study, create_trial(state=TrialState.RUNNING, intermediate_values=trial.curve))


def _sampler(sweep: Sweep, seed: int) -> BaseSampler:
    if sweep.method == "grid":
        return BruteForceSampler(seed=seed)
    if sweep.method == "random":
        return RandomSampler(seed=seed)
    # Trials are expensive, so draw fewer at random than Optuna's ten. `constant_liar` spreads parallel ones.
    return TPESampler(seed=seed, n_startup_trials=3 + len(sweep.search), constant_liar=True)


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.options)
    if dimension.whole:
        return IntDistribution(
            int(dimension.min), int(dimension.max), dimension.log, int(dimension.step or 1)
        )
    return FloatDistribution(dimension.min, dimension.max, dimension.log, dimension.step)


def _size(dimension: Dimension) -> float:
    if isinstance(dimension, Choices):
        return len(dimension.options)
    step = dimension.step or (1 if dimension.whole else 0)
    return round((dimension.max - dimension.min) / step) + 1 if step else math.inf


def _parameters(values: Mapping[str, str], sweep: Sweep) -> dict[str, Any]:
    parameters: dict[str, Any] = dict(values)
    for key, text in values.items():
        if isinstance(dimension := sweep.search[key], Range):
            parameters[key] = int(text) if dimension.whole else float(text)
    return parameters


def _to_optuna(
    trial: Trial, loss: float | None, sweep: Sweep, space: dict[str, BaseDistribution]
) -> FrozenTrial:
    # TPE ignores a trial that is marked as failed, and would return to it. So it counts as the worst.
    value: float | None
    state, value = TrialState.COMPLETE, math.inf if loss is None else loss
    if trial.state == "running":
        state, value = TrialState.RUNNING, None
    elif trial.state in ("pruning", "pruned"):
        state, value = TrialState.PRUNED, None
    return create_trial(
        state=state,
        value=value,
        params=_parameters(trial.values, sweep),
        distributions=space,
        intermediate_values=trial.curve,
    )
