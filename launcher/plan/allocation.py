"""Divide a budget between size and length, for the lowest loss that a ladder forecasts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from launcher.core.errors import InputError
from launcher.plan import units
from launcher.plan.estimate import Plan
from launcher.plan.hardware import Hardware
from launcher.plan.law import MOST_SIZE_RATIO, Forecast, Forecaster
from launcher.plan.layouts import ALL_AUTO, Changes, changed
from launcher.plan.search import search
from launcher.plan.subject import TOKENS_PER_PARAMETER
from launcher.recipe.scaling import scaled_batch, scaled_shape
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape, with_shape

SIZE_STEP = 2 ** (1 / 3)
"""The loss is so flat around the best size that a finer search would gain less than 0.1%."""
NEARLY_AS_GOOD = 1.005
_OTHER_BUDGETS = tuple(2 ** (power / 2) for power in range(-10, 7))
"""The multiples of the budget that the page draws."""


@dataclass(frozen=True)
class Choice:
    plan: Plan
    """Its speed and layout hold for any length."""
    tokens: int
    loss: float

    @property
    def parameters(self) -> int:
        return self.plan.work.shape.parameter_count

    def __str__(self) -> str:
        return f"{units.count(self.parameters)} parameters on {units.count(self.tokens)} tokens"


@dataclass(frozen=True)
class Allocation:
    forecaster: Forecaster
    budget_usd: float
    deadline_days: float
    forecast: Forecast
    usual: Choice
    """What the same budget buys at the nearest to 20 tokens for each parameter."""
    smallest: Choice
    """The smallest model that is nearly as good, which is cheaper to serve."""
    is_at_limit: bool
    """Whether a size that the ladder cannot forecast might be better."""
    by_budget: list[tuple[float, Forecast]]

    @property
    def rows(self) -> list[tuple[str, str]]:
        found, ladder = self.forecast, self.forecaster
        rows = [
            ("Validation loss", str(found)),
            ("Length", f"{units.rounded(found.tokens / found.parameters, 2)} tokens for each parameter"),
        ]
        others = {"The usual length": self.usual, "Nearly as good": self.smallest}
        rows += [
            (name, f"{each}, for a loss of {each.loss:.3f}")
            for name, each in others.items()
            if each.parameters != found.parameters
        ]
        runs = f"{len(ladder.points)} runs of up to {units.count(ladder.sizes[1])} parameters"
        rows.append(("Ladder", f"{runs}, with a back-test error of {found.backtest_error:.1%}"))
        if self.is_at_limit:
            rows.append(("Limit", "The ladder reaches no further. A size beyond this one may be better."))
        return rows

    def as_json(self) -> dict[str, Any]:
        return asdict(self.forecast) | {"at_limit": self.is_at_limit}


def allocate(
    forecaster: Forecaster,
    design: Callable[[float], tuple[Recipe, ModelShape]],
    kind: Hardware,
    count: int | None,
    budget_usd: float,
    deadline_days: float,
) -> tuple[Plan, Allocation]:
    """`design` gives a model of about a size. Each size trains for as long as both limits allow."""
    if not (price := kind.gpu.price_usd_per_hour):
        raise InputError(f"The catalogue has no price for {kind.gpu.name}. Give one with --price.")
    sizes = list(_plans_by_size(forecaster, design, kind, count))
    if not sizes:
        raise InputError(f"No size that the ladder can forecast fits on {kind.gpu.name}. Give more GPUs.")

    def choices(usd: float) -> list[Choice]:
        def longest(plan: Plan) -> int:
            seconds = min(usd / price / plan.hardware.count, 24 * deadline_days) * 3600
            return int(seconds / plan.speed.step_s) * plan.work.step_tokens

        best = [max(plans, key=longest) for plans in sizes]
        runs = ((plan, max(1, longest(plan))) for plan in best)
        return [Choice(plan, n, forecaster.loss(plan.work.shape.parameter_count, n)) for plan, n in runs]

    def within_reach(all_: list[Choice]) -> list[Choice]:
        return [each for each in all_ if not forecaster.too_far(each.parameters, each.tokens)]

    def lowest(some: list[Choice]) -> Choice:
        return min(some, key=lambda each: each.loss)

    if not (known := within_reach(tried := choices(budget_usd))):
        best = lowest(tried)
        raise InputError(
            f"The ladder gives no forecast for what {units.dollars(budget_usd)} buys, such as {best}. "
            f"{forecaster.too_far(best.parameters, best.tokens)}"
        )
    best = lowest(known)
    others = ((usd, within_reach(choices(usd))) for usd in (budget_usd * each for each in _OTHER_BUDGETS))
    allocation = Allocation(
        forecaster,
        budget_usd,
        deadline_days,
        forecaster.forecast(best.parameters, best.tokens),
        min(known, key=lambda each: abs(math.log(each.tokens / each.parameters / TOKENS_PER_PARAMETER))),
        next(each for each in known if each.loss <= NEARLY_AS_GOOD * best.loss),
        best is known[0] or best is known[-1],
        [
            (usd, forecaster.forecast(lowest(some).parameters, lowest(some).tokens))
            for usd, some in others
            if some
        ],
    )
    return _with_length(best.plan, best.tokens), allocation


def scaled_recipe(
    recipe: Recipe, target: ModelShape, size: float, count: int | None
) -> tuple[Recipe, ModelShape]:
    """Return the recipe at another size. Its batch scales as in a ladder, and its layout is left open."""
    shape, batch = scaled_shape(target, size), recipe.train.global_batch
    batch = math.ceil(
        batch * 2.0 ** round(math.log2(scaled_batch(batch, target, shape) / batch)) / (count or 1)
    )
    opened = ALL_AUTO | {
        f"parallel.{degree}": 1 for degree in ("tensor", "context", "expert", "pipeline", "pipeline_chunks")
    }
    unset = dict.fromkeys(("model.init_from", "model.revision", "train.batch_ramp", "schedule.warmup_steps"))
    return with_shape(
        changed(recipe, opened | unset | {"train.global_batch": batch * (count or 1)}), shape
    ), shape


def _plans_by_size(
    forecaster: Forecaster,
    design: Callable[[float], tuple[Recipe, ModelShape]],
    kind: Hardware,
    count: int | None,
) -> Iterator[list[Plan]]:
    """Yield each size's plans, in rising order of size, until one does not fit."""
    size, last = forecaster.sizes[0] / 2, 0
    while (size := size * SIZE_STEP) <= MOST_SIZE_RATIO * forecaster.sizes[1]:
        recipe, shape = design(size)
        if shape.parameter_count <= last:
            continue
        last, length = shape.parameter_count, of_length(TOKENS_PER_PARAMETER * shape.parameter_count)
        if not (plans := search(changed(recipe, length), shape, [kind], count).plans):
            return
        yield plans


def _with_length(plan: Plan, tokens: int) -> Plan:
    length = of_length(tokens)
    return replace(plan, recipe=changed(plan.recipe, length), written=changed(plan.written, length))


def of_length(tokens: int) -> Changes:
    return {"train.tokens": tokens, "train.steps": None, "train.epochs": None, "train.branch_tokens": None}
