"""How to group a cluster's ranks: sharding within nodes, and tensor and context parallelism."""

from collections.abc import Iterator

from launcher.errors import SettingError
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.hardware import Hardware
from launcher.plan.layouts import changed
from launcher.plan.memory import checkpoint_bytes
from launcher.recipe.degrees import context_degrees, tensor_conflict, tensor_degrees
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape

WAITING_SHARE = 0.25
"""With more of a step than this spent on communication, splitting the model is tried."""
LONG_SEQUENCE = 16_384


def is_open(recipe: Recipe) -> bool:
    """Whether the recipe leaves it to the planner how ranks are grouped."""
    parallel = recipe.parallel
    is_ungrouped = parallel.shard_size is None and parallel.tensor == parallel.context == 1
    return parallel.engine == "fsdp" and parallel.zero_stage == "auto" and is_ungrouped


def best_grouping(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """As `make_plan`. For an open recipe it also tries sharding within nodes, and splitting the model."""
    if not is_open(recipe):
        return make_plan(recipe, shape, hardware)
    node, count = hardware.gpus_per_node, hardware.count
    if count > recipe.train.global_batch:
        plans = list(split_plans(recipe, shape, hardware)) or [make_plan(recipe, shape, hardware)]
    else:
        plans = [plain := make_plan(recipe, shape, hardware)]
        state_bytes, room = checkpoint_bytes(plain.work), hardware.gpu.memory_bytes
        if hardware.nodes > 1 and count % node == 0 and state_bytes / node <= room:
            plans.append(make_plan(changed(recipe, {"parallel.shard_size": node}), shape, hardware))
        best = min(plans, key=_merit)
        is_waiting = best.speed.parts_s["communication"] > WAITING_SHARE * best.speed.step_s
        is_cramped = best.is_tight or best.work.recompute == "full"
        # Splitting saves activations and gathers, but not masters, moments or their gradients.
        has_room = state_bytes * 4 / 3 / count < room or recipe.parallel.offload != "none"
        if (is_waiting or is_cramped) and has_room and not plain.lacks_precision:
            plans += split_plans(recipe, shape, hardware)
    return min(plans, key=_merit)


def _merit(plan: Plan) -> tuple[bool, bool, float]:
    return not plan.fits, plan.is_tight, plan.speed.step_s if plan.fits else plan.memory.required_bytes


def split_plans(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[Plan]:
    """Rising degrees of each kind, up to the first that has room. Beyond it, splitting only adds messages."""
    if recipe.model.is_foreign or recipe.distill:
        return
    for degrees in _rising_degrees(recipe, shape, hardware):
        for tensor, context in dict.fromkeys(degrees):
            together, count = tensor * context, hardware.count
            if together == 1 or count % together or recipe.train.global_batch % (count // together):
                continue
            changes = {"parallel.tensor": tensor, "parallel.context": context, "parallel.zero_stage": 3}
            try:
                yield (plan := make_plan(changed(recipe, changes), shape, hardware))
            except SettingError:
                continue  # A fixed micro-batch, or a ramp, that these ranks cannot split.
            if not plan.is_tight and plan.work.recompute != "full":
                break


def _rising_degrees(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[list[tuple[int, int]]]:
    """Lists of (tensor, context)."""
    seq_len, tensors = recipe.data.seq_len, [1]
    if not tensor_conflict(recipe.train):
        tensors = [n for n in tensor_degrees(shape.kv_heads, seq_len) if hardware.ranks_per_node % n == 0]
    most = tensors[-1]
    yield [(n, 1) for n in tensors] + [(most, n) for n in context_degrees(shape.heads, seq_len, most)]
    # Context parallelism gathers as many weights for fewer tokens, which only long sequences can afford.
    if seq_len >= LONG_SEQUENCE and most > 1:
        yield [(1, n) for n in context_degrees(shape.heads, seq_len, 1)]
