"""The reverse questions: how large a model or a context fits, and how large a model a budget trains."""

import math
from collections.abc import Callable

from launcher.errors import InputError
from launcher.plan import units
from launcher.plan.advice import shortfall
from launcher.plan.estimate import Plan
from launcher.plan.grouping import best_grouping
from launcher.plan.hardware import Hardware
from launcher.plan.layouts import ALL_AUTO, changed
from launcher.plan.search import search
from launcher.plan.subject import LARGEST, SMALLEST, TOKENS_PER_PARAMETER, shape_of_size
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape

CONTEXT_STEP = 256
LONGEST_CONTEXT = 2**24
SIZE_STEP = 1.02
_SIZES = [SMALLEST * SIZE_STEP**step for step in range(int(math.log(LARGEST / SMALLEST, SIZE_STEP)))]

RecipeFor = Callable[[ModelShape], Recipe]


def largest_model(recipe_for: RecipeFor, hardware: Hardware, vocab: int) -> Plan:
    def plan(index: int) -> Plan:
        shape = shape_of_size(_SIZES[index], vocab)
        return best_grouping(recipe_for(shape), shape, hardware)

    if not (smallest := plan(0)).fits:
        raise InputError(f"Not even the smallest model fits. {shortfall(smallest)}")
    return plan(_last_true(len(_SIZES), lambda index: plan(index).fits))


def longest_context(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """With the leanest layout, whatever the recipe's. The batch keeps its number of sequences."""
    # Any degrees that divide the heads and the ranks divide each length.
    step = math.lcm(CONTEXT_STEP, math.gcd(shape.heads, hardware.count))

    def plan(index: int) -> Plan:
        return best_grouping(
            changed(recipe, ALL_AUTO | {"data.seq_len": (index + 1) * step}), shape, hardware
        )

    if not (shortest := plan(0)).fits:
        raise InputError(f"Not even a context of {step} tokens fits. {shortfall(shortest)}")
    steps = max(1, (shape.sliding_window or LONGEST_CONTEXT) // step)
    return plan(_last_true(steps, lambda index: plan(index).fits))


def compute_optimal(
    recipe_for: RecipeFor,
    kind: Hardware,
    vocab: int,
    budget_usd: float,
    count: int | None = None,
    deadline_days: float | None = None,
) -> Plan:
    """The largest model that the budget trains on 20 tokens for each parameter."""
    if kind.gpu.price_usd_per_hour is None:
        raise InputError(f"The catalogue has no price for {kind.gpu.name}. Give one with --price.")

    def cheapest(index: int) -> Plan | None:
        shape = shape_of_size(_SIZES[index], vocab)
        length = {
            "train.tokens": TOKENS_PER_PARAMETER * shape.parameters,
            "train.steps": None,
            "train.epochs": None,
        }
        recipe = changed(recipe_for(shape), length)
        return search(recipe, shape, [kind], count, deadline_days, budget_usd).picks.get("cheapest")

    plan = cheapest(_last_true(len(_SIZES), lambda index: cheapest(index) is not None))
    if plan is None:
        raise InputError(
            f"Not even {units.count(SMALLEST)} parameters can be trained on {kind.gpu.name} within these "
            "limits. Raise --budget or --deadline, and check that the card has the recipe's precision."
        )
    return plan


def is_at_ceiling(shape: ModelShape) -> bool:
    return shape.parameters >= shape_of_size(_SIZES[-1], shape.vocab).parameters


def _last_true(length: int, holds: Callable[[int], bool]) -> int:
    """By bisection. 0 if it holds nowhere."""
    low, high = 0, length
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
