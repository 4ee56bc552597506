"""Recommendations: the fewest GPUs, the cheapest and the fastest, over cards, counts and layouts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launcher.errors import InputError, SettingError
from launcher.plan.estimate import Plan
from launcher.plan.grouping import best_grouping, is_open
from launcher.plan.hardware import Hardware
from launcher.recipe.degrees import divisors
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape

MOST_GPUS = 4096
PATIENCE_DAYS = 90
"""With no deadline, `cheapest` is taken among runs this short, if there are any. Else it takes years."""
AS_CHEAP = 1.03
"""Costs this close are the same within the estimate's error, so the sooner run is the better one."""
WORTH_ADDING = 1.15
"""More GPUs are tried while they still make the run this much faster."""


@dataclass(frozen=True)
class Search:
    plans: list[Plan]
    """The best layout for each card and count that fits."""
    picks: dict[str, Plan]
    """By `fewest`, `cheapest` and `fastest`. Empty if nothing is within the limits."""
    nearest: Plan | None
    """With no pick: the plan that misses the limits by least, or else the one that most nearly fits."""
    deadline_days: float | None = None
    budget_usd: float | None = None


def gpu_counts(recipe: Recipe, gpus_per_node: int) -> list[int]:
    """Part of one node or whole nodes, rising, that split the global batch."""
    parallel, batch = recipe.parallel, recipe.train.global_batch
    replica = parallel.tensor * parallel.context
    counts = [replica * ranks for ranks in divisors(batch) if replica * ranks <= MOST_GPUS]
    if is_open(recipe):  # With more GPUs than sequences, several share one.
        counts += [batch * 2**power for power in range(1, 7) if batch * 2**power <= MOST_GPUS]
    whole = (n for n in counts if n <= gpus_per_node or n % gpus_per_node == 0)
    return [n for n in whole if n % (parallel.shard_size or 1) == 0]


def search(
    recipe: Recipe,
    shape: ModelShape,
    kinds: Sequence[Hardware],
    count: int | None = None,
    deadline_days: float | None = None,
    budget_usd: float | None = None,
) -> Search:
    """Tries each kind of cluster at `count`, or at every useful count. The recipe's `auto` keys vary."""
    if recipe.train.epochs is not None:
        raise SettingError(
            "train.epochs",
            "train.epochs gives no length without the data. Pass --tokens to compare clusters.",
        )
    tried = [plan for kind in kinds for plan in _plans_on(recipe, shape, kind, count)]
    if not tried:
        raise InputError(
            f"No number of GPUs up to {MOST_GPUS} splits train.global_batch {recipe.train.global_batch} with "
            "this parallel section. Use powers of two, or give --gpus."
        )
    fitting = [plan for plan in tried if plan.fits]
    # Nobody should order hardware that fits only if the estimate is exact.
    plans = [plan for plan in fitting if not plan.is_tight] or fitting

    def overshoot(plan: Plan) -> float:
        late = (plan.days or math.inf) / deadline_days if deadline_days else 0
        return max(late, _ranked_cost(plan, len(kinds)) / budget_usd if budget_usd else 0)

    within = [plan for plan in plans if overshoot(plan) <= 1]
    if within:
        return Search(
            plans, _picks(within, len(kinds), deadline_days or PATIENCE_DAYS), None, deadline_days, budget_usd
        )
    nearest = min(plans, key=overshoot) if plans else min(tried, key=_misfit)
    return Search(plans, {}, nearest, deadline_days, budget_usd)


def _misfit(plan: Plan) -> tuple[bool, float]:
    return plan.lacks_precision, plan.memory.required_bytes / plan.hardware.gpu.memory_bytes


def _ranked_cost(plan: Plan, kinds: int) -> float:
    """One marketplace quote is no ground for preferring a card to others."""
    return plan.cost_usd if plan.cost_usd and (plan.hardware.gpu.price_is_firm or kinds == 1) else math.inf


def _picks(plans: list[Plan], kinds: int, most_days: float) -> dict[str, Plan]:
    picks = {"fewest": min(plans, key=lambda p: (p.hardware.count, _ranked_cost(p, kinds), p.speed.step_s))}
    priced = [plan for plan in plans if _ranked_cost(plan, kinds) < math.inf]
    if timely := [plan for plan in priced if (plan.days or math.inf) <= most_days] or priced:
        lowest = min(_ranked_cost(plan, kinds) for plan in timely)
        cheap = (plan for plan in timely if _ranked_cost(plan, kinds) <= lowest * AS_CHEAP)
        picks["cheapest"] = min(cheap, key=lambda plan: plan.speed.step_s)
    picks["fastest"] = min(plans, key=lambda plan: (plan.speed.step_s, _ranked_cost(plan, kinds)))
    return picks


def _plans_on(recipe: Recipe, shape: ModelShape, kind: Hardware, count: int | None) -> Iterator[Plan]:
    if count is not None:
        yield best_grouping(recipe, shape, replace(kind, count=count))
        return
    last: Plan | None = None
    for n in gpu_counts(recipe, kind.gpus_per_node):
        try:
            plan = best_grouping(recipe, shape, replace(kind, count=n))
        except SettingError:
            continue  # A fixed micro-batch that this count cannot use.
        # The first step onto the network may lose speed that further nodes win back.
        doubled = last and last.fits and last.hardware.nodes > 1 and n >= 2 * last.hardware.count
        if last and doubled and plan.speed.step_s * WORTH_ADDING > last.speed.step_s:
            return
        yield plan
        if plan.lacks_precision:
            return
        last = plan
