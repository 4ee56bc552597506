"""Choose how to group a given number of ranks: sharding within nodes, and the four degrees of parallelism."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from launcher.core.errors import SettingError
from launcher.plan.activations import activations
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.hardware import Hardware
from launcher.plan.layouts import COMFORTABLE_SHARE, Changes, auto_micro_batches, changed
from launcher.plan.pipeline import warm_up_passes
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import FP32, Workload
from launcher.recipe.degrees import context_degrees, divisors, expert_degrees, tensor_conflict, tensor_degrees
from launcher.recipe.layout import ParallelDims, check_layout
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape

MOST_GPUS = 4096
COMMUNICATION_SHARE = 0.25
"""With more of a step than this spent on communication, splitting the model is tried."""
LONG_SEQUENCE = 16_384
PIPELINE_LEAD = 1.03
"""A pipeline must be this much faster than a plan without one, since its estimate is less certain."""
MOST_CHUNKS = 4
MOST_PLANS = 3
"""This many of the fastest sketches are planned in full."""
_SKETCH_ERROR = 1.02
"""A plan has more choices than its sketch, and may be this much faster."""
_SKETCH_TOKENS = 4096
"""A rank's tokens in a micro-batch, beyond which a GPU is hardly faster."""
_SKETCH_SHARE = COMFORTABLE_SHARE["cuda"] - 0.12
"""The share of memory for what a sketch counts. The rest is for buffers, slack and the runtime."""


def gpu_counts(recipe: Recipe, gpus_per_node: int) -> list[int]:
    """List the GPU counts that split the global batch and are part of one node or whole nodes, ascending."""
    parallel, batch = recipe.parallel, recipe.train.global_batch
    replica = parallel.tensor * parallel.context * parallel.pipeline
    counts = [replica * ranks for ranks in divisors(batch) if replica * ranks <= MOST_GPUS]
    if _is_open(recipe):  # With more GPUs than sequences, several share one.
        counts += [batch * 2**power for power in range(1, 7) if batch * 2**power <= MOST_GPUS]
    whole = (n for n in counts if n <= gpus_per_node or n % gpus_per_node == 0)
    unit = parallel.pipeline * math.lcm(parallel.shard_size or 1, parallel.expert)
    return [n for n in whole if n % unit == 0]


def _is_open(recipe: Recipe) -> bool:
    """Whether the recipe leaves it to the planner how ranks are grouped."""
    parallel = recipe.parallel
    degrees = parallel.tensor, parallel.context, parallel.expert, parallel.pipeline
    is_ungrouped = parallel.shard_size is None and max(degrees) == 1
    return parallel.engine == "fsdp" and parallel.zero_stage == "auto" and is_ungrouped


def best_grouping(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """Make a plan. For an open recipe, also try sharding within nodes, and the four degrees."""
    best = best_without_pipeline(recipe, shape, hardware)
    return min([best, *_pipeline_plans(recipe, best)], key=_sort_key) if _is_open(recipe) else best


def best_without_pipeline(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    if not _is_open(recipe):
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
    has_room = best.checkpoint_bytes * 4 / 3 / count < hardware.gpu.memory_bytes
    if may_gain and (has_room or recipe.parallel.offload != "none") and not best.lacks_precision:
        split = split_plans(changed(recipe, {"parallel.expert": best.work.dims.ep}), shape, hardware)
        return min([best, *split], key=_sort_key)
    return best


def _best_sharding(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """Choose between sharding over all ranks and within nodes."""
    node, plain = hardware.gpus_per_node, make_plan(recipe, shape, hardware)
    shard_bytes = plain.checkpoint_bytes / max(node, recipe.parallel.expert)
    if hardware.nodes == 1 or hardware.count % node or shard_bytes > hardware.gpu.memory_bytes:
        return plain
    hybrid = make_plan(changed(recipe, {"parallel.shard_size": node}), shape, hardware)
    return min(plain, hybrid, key=_sort_key)


def split_plans(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[Plan]:
    """Plan rising tensor and context degrees, until one has room. Higher ones only add messages."""
    if recipe.model.is_external:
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
    seq_len, tensors = recipe.data.seq_len, _tensor_degrees(recipe, shape, hardware)
    most = tensors[-1]
    yield [(n, 1) for n in tensors] + [(most, n) for n in context_degrees(shape.heads, seq_len, most)]
    # Context parallelism gathers as many weights for fewer tokens, which only long sequences can afford.
    if seq_len >= LONG_SEQUENCE and most > 1:
        yield [(1, n) for n in context_degrees(shape.heads, seq_len, 1)]


def _tensor_degrees(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> list[int]:
    degrees = [1] if tensor_conflict(recipe.train) else tensor_degrees(shape.kv_heads, recipe.data.seq_len)
    return [degree for degree in degrees if hardware.ranks_per_node % degree == 0]


def _sort_key(plan: Plan) -> tuple[bool, bool, float]:
    return not plan.fits, plan.is_tight, plan.speed.step_s if plan.fits else plan.memory.required_bytes


def _pipeline_plans(recipe: Recipe, rival: Plan) -> Iterator[Plan]:
    """Plan the pipelines that may be faster than `rival`, or have room where it has none.

    A whole plan is slow to make. So each is first sketched: one layout, from a rough count of its memory.
    """
    hardware = rival.hardware
    if recipe.model.is_external or rival.lacks_precision:
        return
    if hardware.nodes == 1 and not rival.is_tight:
        return
    most_s = math.inf if rival.is_tight else rival.speed.step_s / PIPELINE_LEAD
    if (least_s := _least_s(rival)) >= most_s:
        return
    sketches = []
    for changes in _pipelines(recipe, rival):
        dims = ParallelDims.of(recipe.parallel.model_copy(update=changes), hardware.count)
        # The bubble is smallest with micro-batches of one sequence.
        bubble = (dims.pp - 1) / dims.chunks * dims.batch_ranks / recipe.train.global_batch
        if least_s * (1 + bubble) < most_s:
            own = changed(recipe, {f"parallel.{name}": value for name, value in changes.items()})
            if work := _sketch(own, dims, rival):
                sketches.append((estimate_speed(work, hardware).step_s, own))
    for step_s, own in sorted(sketches, key=lambda each: each[0])[:MOST_PLANS]:
        if step_s > most_s * _SKETCH_ERROR:
            return
        plan = make_plan(own, rival.work.shape, hardware)
        if plan.fits and plan.speed.step_s < most_s:
            yield plan
            most_s = most_s if plan.is_tight else plan.speed.step_s / _SKETCH_ERROR


def _least_s(rival: Plan) -> float:
    """Time the step without recomputation, messages or a bubble."""
    lean = replace(rival.work, activation_checkpointing="none")
    parts_s = estimate_speed(lean, rival.hardware).parts_s
    kernels_s = parts_s["matmul"] + parts_s["attention"] + parts_s["memory_traffic"]
    return kernels_s / (1 - parts_s["stragglers"] / sum(parts_s.values()))


def _pipelines(recipe: Recipe, rival: Plan) -> Iterator[Changes]:
    """Yield values for the keys of `parallel`."""
    shape, dims, node = rival.work.shape, rival.work.dims, rival.hardware.ranks_per_node
    splits = [(1, 1), (dims.tp, dims.cp)]
    if not shape.moe:
        splits += [(n, 1) for n in _tensor_degrees(recipe, shape, rival.hardware)]
    for ranks in divisors(rival.hardware.count)[1:]:
        size = rival.hardware.count // ranks
        if ranks > shape.layers or (size % node and node % size):
            continue
        expert = math.gcd(shape.moe.experts, size, node) if shape.moe else 1
        # Stage 1 sends weights and gradients once a step. Stage 3 can afford more only within a node.
        stages: list[Changes] = [
            {"zero_stage": 1, "tensor": tensor, "context": context}
            for tensor, context in dict.fromkeys(splits)
            if size % (tensor * context) == 0
        ]
        if min(size, node) > 1:
            stages.append({"zero_stage": 3, "shard_size": node if size > node else None})
        for chunks in dict.fromkeys(min(n, shape.layers // ranks) for n in (1, 2, MOST_CHUNKS)):
            for stage in stages:
                yield stage | {"pipeline": ranks, "pipeline_chunks": chunks, "expert": expert}


def _sketch(recipe: Recipe, dims: ParallelDims, rival: Plan) -> Workload | None:
    """Take the least recomputation that fits, at the largest useful micro-batch. Return None if none does."""
    stage, train = int(recipe.parallel.zero_stage), recipe.train
    room = _SKETCH_SHARE * rival.hardware.gpu.memory_bytes
    work = replace(rival.work, dims=dims, zero_stage=stage, keep_gathered=False)
    if (room := room - _mean_state_bytes(work)) < 0:
        return None
    try:
        check_layout(recipe, dims.world_size)
    except SettingError:
        return None
    first, *larger = auto_micro_batches(train, dims)
    sizes = [first, *(n for n in larger if n * work.seq_len <= _SKETCH_TOKENS * dims.tp * dims.cp)]
    mode = train.activation_checkpointing
    for each in ("elementwise", "selective", "full") if mode == "auto" else (mode,):
        work = replace(work, activation_checkpointing=each, micro_batch=1, accumulation=1)
        saved = _saved_bytes(replace(work, dims=ParallelDims(cp=dims.cp, tp=dims.tp, ep=dims.ep)))
        for size in reversed(sizes):
            count = train.global_batch // dims.batch_ranks // size
            in_flight = warm_up_passes(dims.pp, dims.chunks, count, 0) + 1
            if in_flight * size * saved / (dims.pp * dims.chunks) <= room:
                return replace(work, micro_batch=size, accumulation=count)
    return None


@lru_cache(maxsize=256)
def _saved_bytes(work: Workload) -> float:
    return activations(work).saved_bytes


def _mean_state_bytes(work: Workload) -> float:
    """Count the average rank's masters and moments, and at stage 1 its whole gradients and weights."""
    sharded = 0 if work.offloads else sum(work.state_bytes)
    whole = work.rank_parameters * (work.width + FP32) if work.zero_stage == 1 else 0
    return (sharded + whole) / work.dims.pp
