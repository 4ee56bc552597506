"""Search over cards, counts and groupings of ranks for the smallest, cheapest and fastest clusters."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from launcher.core.errors import InputError, SettingError
from launcher.plan import units
from launcher.plan.estimate import MOST_DAYS, Plan, make_plan
from launcher.plan.hardware import Gpu, Hardware
from launcher.plan.layouts import changed
from launcher.plan.memory import checkpoint_bytes
from launcher.plan.pipeline_search import pipeline_plans
from launcher.plan.prices import PriceBasis
from launcher.recipe.schema import (
    Recipe,
    context_degrees,
    divisors,
    expert_degrees,
    tensor_conflict,
    tensor_degrees,
)
from launcher.recipe.shape import ModelShape

COMMUNICATION_SHARE = 0.25
"""With more of a step than this spent on communication, splitting the model is tried."""
LONG_SEQUENCE = 16_384
MOST_GPUS = 4096
DEFAULT_DEADLINE_DAYS = 90
"""With no deadline, `cheapest` must end within this time if any plan does, or it could take years."""
AS_CHEAP = 1.03
"""On one card, a sooner run is worth this much more, unless the other also ends within a day."""
COST_ERROR = 1.06
"""Two cards' costs this close are the same within the estimate's median error, so the faster card wins."""
LIST_PRICE_ERROR = 1.15
"""The same at list prices: the ratio of two cards' prices differs by more than this between providers."""
LEAST_SPEEDUP = 1.15
"""More GPUs are tried while they still make the run this much faster."""


@dataclass(frozen=True)
class Search:
    plans: list[Plan]
    """The best layout for each card that may be recommended, and each count that fits."""
    picks: dict[str, Plan]
    """The `fewest`, `cheapest` and `fastest` plans. Empty if nothing is within the limits."""
    nearest: Plan | None
    """The plan that comes closest to the limits, or to fitting, if there is no pick."""
    deadline_days: float | None = None
    budget_usd: float | None = None
    unproven: list[Plan] = field(default_factory=list)
    """The same as `plans` for the unproven cards, which are only shown."""
    basis: PriceBasis = field(default_factory=PriceBasis)


def search(
    recipe: Recipe,
    shape: ModelShape,
    kinds: Sequence[Hardware],
    count: int | None = None,
    deadline_days: float | None = None,
    budget_usd: float | None = None,
) -> Search:
    """Plan each kind of cluster with `count` GPUs, or with every useful count. The `auto` keys vary.

    Of several kinds, only the proven ones and those with the user's own price are picked from.
    """
    if recipe.train.epochs is not None:
        raise SettingError(
            "train.epochs",
            "train.epochs gives no length without the data. Pass --tokens to compare clusters.",
        )
    if budget_usd and not any(kind.gpu.price_usd_per_hour for kind in kinds):
        raise InputError(f"--budget needs a price, and {kinds[0].gpu.name} has none. Give one with --price.")
    basis = PriceBasis.of([kind.gpu for kind in kinds])
    priced = [replace(kind, gpu=basis.priced(kind.gpu)) for kind in kinds]
    offered = [kind for kind in priced if _is_offered(kind.gpu)] or priced
    tried = [plan for kind in offered for plan in _plans_on(recipe, shape, kind, count, best_grouping)]
    if not tried:
        raise InputError(
            f"No number of GPUs up to {MOST_GPUS} splits train.global_batch {recipe.train.global_batch} with "
            "this parallel section. Use powers of two, or give --gpus."
        )
    # These are only shown, and pipelines on all of them would take most of a search's time.
    others = [
        plan
        for kind in priced
        if kind not in offered and not kind.gpu.proven
        for plan in _until_timely(
            _plans_on(recipe, shape, kind, count, _best_without_pipeline),
            deadline_days or DEFAULT_DEADLINE_DAYS,
        )
    ]
    plans = _with_room(tried)
    found = Search(plans, {}, None, deadline_days, budget_usd, _with_room(others), basis)

    def overshoot(plan: Plan) -> float:
        late = (plan.days or math.inf) / deadline_days if deadline_days else (plan.days or 0) / MOST_DAYS
        return max(late, _ranked_cost(plan, basis) / budget_usd if budget_usd else 0)

    if within := [plan for plan in plans if overshoot(plan) <= 1]:
        return replace(found, picks=_picks(within, basis, deadline_days))
    if plans:
        return replace(found, nearest=min(plans, key=lambda plan: (overshoot(plan), plan.speed.step_s)))
    return replace(found, nearest=min(tried, key=_distance_from_fitting))


def _is_offered(gpu: Gpu) -> bool:
    """Whether the user has priced the card, or it is proven and some provider rents it out."""
    return gpu.price_is_firm and (gpu.proven or gpu.own_price)


def _until_timely(plans: Iterator[Plan], days: float) -> Iterator[Plan]:
    """Stop at the fewest GPUs that end in time. More only cost more."""
    for plan in plans:
        yield plan
        if not plan.is_tight and plan.surely_ends_within(days):
            return


def _with_room(plans: list[Plan]) -> list[Plan]:
    """Nobody should order hardware that fits only if the estimate is exact, unless nothing else fits."""
    fitting = [plan for plan in plans if plan.fits]
    return [plan for plan in fitting if not plan.is_tight] or fitting


def gpu_counts(recipe: Recipe, gpus_per_node: int) -> list[int]:
    """List the GPU counts that split the global batch and are part of one node or whole nodes, ascending."""
    parallel, batch = recipe.parallel, recipe.train.global_batch
    replica = parallel.tensor * parallel.context * parallel.pipeline
    counts = [replica * ranks for ranks in divisors(batch) if replica * ranks <= MOST_GPUS]
    if is_open(recipe):  # With more GPUs than sequences, several share one.
        counts += [batch * 2**power for power in range(1, 7) if batch * 2**power <= MOST_GPUS]
    whole = (n for n in counts if n <= gpus_per_node or n % gpus_per_node == 0)
    unit = parallel.pipeline * math.lcm(parallel.shard_size or 1, parallel.expert)
    return [n for n in whole if n % unit == 0]


def is_open(recipe: Recipe) -> bool:
    """Whether the recipe leaves it to the planner how ranks are grouped."""
    parallel = recipe.parallel
    degrees = parallel.tensor, parallel.context, parallel.expert, parallel.pipeline
    is_ungrouped = parallel.shard_size is None and max(degrees) == 1
    return parallel.engine == "fsdp" and parallel.zero_stage == "auto" and is_ungrouped


def best_grouping(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """Make a plan. For an open recipe, also try sharding within nodes, and the four degrees."""
    best = _best_without_pipeline(recipe, shape, hardware)
    return min([best, *pipeline_plans(recipe, best)], key=_sort_key) if is_open(recipe) else best


def _best_without_pipeline(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    if not is_open(recipe):
        return make_plan(recipe, shape, hardware)
    count, degrees = hardware.count, expert_degrees(shape.moe, hardware.count)
    # Within a node, the highest expert degree gathers the least for about the same exchanges.
    in_node = max(degree for degree in degrees if hardware.ranks_per_node % degree == 0)
    if count > recipe.train.global_batch:
        recipe = changed(recipe, {"parallel.expert": in_node})
        plans = list(split_plans(recipe, shape, hardware)) or [make_plan(recipe, shape, hardware)]
        return min(plans, key=_sort_key)

    best, last = _best_sharding(recipe, shape, hardware), None
    for degree in (each for each in degrees if each >= max(in_node, 2)):
        plan = _best_sharding(changed(recipe, {"parallel.expert": degree}), shape, hardware)
        if last and _sort_key(plan) > _sort_key(last):
            break
        best, last = min(best, plan, key=_sort_key), plan
    # Splitting saves activations and gathers, but not masters, moments or their gradients. Nor does it save
    # any messages of experts, which it leaves whole.
    waits = best.speed.parts_s["communication"] > COMMUNICATION_SHARE * best.speed.step_s
    may_gain = best.is_tight or (not shape.moe and (waits or best.work.activation_checkpointing == "full"))
    has_room = checkpoint_bytes(best.work) * 4 / 3 / count < hardware.gpu.memory_bytes
    if may_gain and (has_room or recipe.parallel.offload != "none") and not best.lacks_precision:
        split = split_plans(changed(recipe, {"parallel.expert": best.work.dims.ep}), shape, hardware)
        return min([best, *split], key=_sort_key)
    return best


def _best_sharding(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """Choose between sharding over all ranks and within nodes."""
    node, plain = hardware.gpus_per_node, make_plan(recipe, shape, hardware)
    shards = max(node, recipe.parallel.expert)
    if (
        hardware.nodes == 1
        or hardware.count % node
        or checkpoint_bytes(plain.work) / shards > hardware.gpu.memory_bytes
    ):
        return plain
    return min(
        plain, make_plan(changed(recipe, {"parallel.shard_size": node}), shape, hardware), key=_sort_key
    )


def split_plans(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[Plan]:
    """Plan rising tensor and context degrees, until one has room. Higher ones only add messages."""
    if recipe.model.is_external or recipe.distill:
        return
    for degrees in _rising_degrees(recipe, shape, hardware):
        for tensor, context in dict.fromkeys(degrees):
            if tensor == context == 1:
                continue
            changes = {"parallel.tensor": tensor, "parallel.context": context, "parallel.zero_stage": 3}
            try:
                yield (plan := make_plan(changed(recipe, changes), shape, hardware))
            except SettingError:
                continue  # These degrees do not divide the ranks, or leave a batch that cannot be split.
            if not plan.is_tight and plan.work.activation_checkpointing != "full":
                break


def _rising_degrees(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[list[tuple[int, int]]]:
    """Yield lists of (tensor, context) degrees, each in rising order."""
    seq_len, tensors = recipe.data.seq_len, [1]
    if not tensor_conflict(recipe.train):
        tensors = [n for n in tensor_degrees(shape.kv_heads, seq_len) if hardware.ranks_per_node % n == 0]
    most = tensors[-1]
    yield [(n, 1) for n in tensors] + [(most, n) for n in context_degrees(shape.heads, seq_len, most)]
    # Context parallelism gathers as many weights for fewer tokens, which only long sequences can afford.
    if seq_len >= LONG_SEQUENCE and most > 1:
        yield [(1, n) for n in context_degrees(shape.heads, seq_len, 1)]


def _sort_key(plan: Plan) -> tuple[bool, bool, float]:
    return not plan.fits, plan.is_tight, plan.speed.step_s if plan.fits else plan.memory.required_bytes


def _distance_from_fitting(plan: Plan) -> tuple[bool, float]:
    return plan.lacks_precision, plan.memory.required_bytes / plan.hardware.gpu.memory_bytes


def _ranked_cost(plan: Plan, basis: PriceBasis) -> float:
    return plan.cost_usd if plan.cost_usd and basis.can_rank(plan.hardware.gpu) else math.inf


def _picks(plans: list[Plan], basis: PriceBasis, deadline_days: float | None) -> dict[str, Plan]:
    """Rank by the slow end of each plan's range, so that a less certain estimate has to lead by more."""

    def cost(plan: Plan) -> float:
        return plan.at_worst(_ranked_cost(plan, basis))

    def step_s(plan: Plan) -> float:
        return plan.at_worst(plan.speed.step_s)

    def timely(among: list[Plan], days: float) -> list[Plan]:
        return [plan for plan in among if plan.surely_ends_within(deadline_days or days)] or among

    def covered(among: list[Plan]) -> list[Plan]:
        """Pass over the kinds of run that nobody has published, but not over a card that the user priced."""
        if all(plan.uncovered for plan in among):
            return among
        return [plan for plan in among if not plan.uncovered or plan.hardware.gpu.own_price]

    def best(among: list[Plan], margin: float, key: Callable[[Plan], float]) -> Plan:
        most = min(map(cost, among)) * margin
        return min((plan for plan in among if cost(plan) <= most), key=lambda plan: (key(plan), cost(plan)))

    plans = timely(plans, MOST_DAYS)
    picks = {"fewest": min(covered(plans), key=lambda plan: (plan.hardware.count, cost(plan), step_s(plan)))}
    if priced := covered(timely([plan for plan in plans if cost(plan) < math.inf], DEFAULT_DEADLINE_DAYS)):
        by_card = groupby(priced, lambda plan: plan.hardware.gpu.name)
        leaders = [best(list(own), AS_CHEAP, lambda plan: max(plan.days or 0, 1)) for _, own in by_card]
        is_quoted = min(leaders, key=cost).hardware.gpu.own_price
        margin = COST_ERROR if is_quoted else LIST_PRICE_ERROR
        picks["cheapest"] = best(leaders, margin, lambda plan: step_s(plan) * plan.hardware.count)
    soon = covered(timely(plans, DEFAULT_DEADLINE_DAYS))
    picks["fastest"] = min([*soon, *picks.values()], key=lambda plan: (step_s(plan), cost(plan)))
    return picks


def why_passed_over(plan: Plan, found: Search) -> str | None:
    """Say why a plan that costs less than the `cheapest` pick is not that pick."""
    pick, days = found.picks.get("cheapest"), found.deadline_days or DEFAULT_DEADLINE_DAYS
    usd = _ranked_cost(plan, found.basis)
    if not (pick and pick.cost_usd and usd < pick.cost_usd):
        return None
    if pick.surely_ends_within(days) and not plan.surely_ends_within(days):
        return f"it may take over {units.duration(days)}"
    if plan.uncovered and not (pick.uncovered or plan.hardware.gpu.own_price):
        return f"the published runs do not cover {plan.uncovered}"
    if plan.hardware.gpu.name == pick.hardware.gpu.name:
        return None  # It saves at most what `AS_CHEAP` gives up.
    if plan.at_worst(usd) >= pick.at_worst(pick.cost_usd):
        return "its speed is less certain, and at the slow end it costs more"
    lead = 1 - usd / pick.cost_usd
    return f"the card is slower, and prices and estimates are too uncertain for a lead of {lead:.0%}"


def _plans_on(
    recipe: Recipe,
    shape: ModelShape,
    kind: Hardware,
    count: int | None,
    planner: Callable[[Recipe, ModelShape, Hardware], Plan],
) -> Iterator[Plan]:
    if count is not None:
        yield planner(recipe, shape, replace(kind, count=count))
        return
    last: Plan | None = None
    for n in gpu_counts(recipe, kind.gpus_per_node):
        try:
            plan = planner(recipe, shape, replace(kind, count=n))
        except SettingError:
            continue  # A fixed micro-batch that this count cannot use.
        # The first step onto the network may lose speed that further nodes win back.
        doubled = last and last.fits and last.hardware.nodes > 1 and n >= 2 * last.hardware.count
        if last and doubled and plan.speed.step_s * LEAST_SPEEDUP > last.speed.step_s:
            return
        yield plan
        if plan.lacks_precision:
            return
        last = plan
