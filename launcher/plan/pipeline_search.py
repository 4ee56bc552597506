"""Look for a pipeline that beats the best plan without one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from launcher.core.errors import SettingError
from launcher.plan.activations import FP32, activations, offloads
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.layouts import COMFORTABLE_SHARE, Changes, auto_micro_batches, changed
from launcher.plan.pipeline_memory import warm_up_passes
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload
from launcher.recipe.layout import ParallelDims, check_layout
from launcher.recipe.schema import Recipe, divisors, tensor_conflict, tensor_degrees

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


def pipeline_plans(recipe: Recipe, rival: Plan) -> Iterator[Plan]:
    """Plan the pipelines that may be faster than `rival`, or have room where it has none.

    A whole plan is slow to make. So each is first sketched: one layout, from a rough count of its memory.
    """
    hardware = rival.hardware
    if recipe.model.is_external or recipe.distill or rival.lacks_precision:
        return
    if hardware.nodes == 1 and not rival.is_tight:
        return
    most_s = math.inf if rival.is_tight else rival.speed.step_s / PIPELINE_LEAD
    if (least_s := _least_s(rival)) >= most_s:
        return
    sketches = []
    for changes in _groupings(recipe, rival):
        dims = ParallelDims.of(recipe.parallel.model_copy(update=changes), hardware.count)
        # The bubble is smallest with micro-batches of one sequence.
        if (
            least_s * (1 + (dims.pp - 1) / dims.chunks * dims.batch_ranks / recipe.train.global_batch)
            < most_s
        ):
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


def _groupings(recipe: Recipe, rival: Plan) -> Iterator[Changes]:
    """Yield values for the keys of `parallel`."""
    shape, dims, node = rival.work.shape, rival.work.dims, rival.hardware.ranks_per_node
    splits = [(1, 1), (dims.tp, dims.cp)]
    if not (shape.moe or tensor_conflict(recipe.train)):
        splits += [(n, 1) for n in tensor_degrees(shape.kv_heads, recipe.data.seq_len) if node % n == 0]
    for ranks in divisors(rival.hardware.count)[1:]:
        size = rival.hardware.count // ranks
        if ranks > shape.layers or (size % node and node % size):
            continue
        expert = math.gcd(shape.moe.experts, size, node) if shape.moe else 1
        # Stage 1 sends weights and gradients once a step. Stage 3 can afford more only within a node.
        stages: list[tuple[int, int | None, int, int]] = [
            (1, None, *split) for split in dict.fromkeys(splits)
        ]
        stages += [(3, node if size > node else None, 1, 1)] if min(size, node) > 1 else []
        for chunks in dict.fromkeys(min(n, shape.layers // ranks) for n in (1, 2, MOST_CHUNKS)):
            for stage, shard_size, tensor, context in stages:
                if size % (tensor * context):
                    continue
                yield {
                    "pipeline": ranks,
                    "pipeline_chunks": chunks,
                    "zero_stage": stage,
                    "shard_size": shard_size,
                    "tensor": tensor,
                    "context": context,
                    "expert": expert,
                }


def _sketch(recipe: Recipe, dims: ParallelDims, rival: Plan) -> Workload | None:
    """Take the least recomputation that fits, at the largest useful micro-batch. Return None if none does."""
    stage, train = int(recipe.parallel.zero_stage), recipe.train
    room = _SKETCH_SHARE * rival.hardware.gpu.memory_bytes
    work = replace(rival.work, dims=dims, zero_stage=stage, keep_gathered=False)
    if (room := room - _state_bytes(work)) < 0:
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


def _state_bytes(work: Workload) -> float:
    """Count the average rank's masters and moments, and at stage 1 its whole gradients and weights."""
    sharded = 0 if offloads(work) else work.shard_parameters * FP32 * (1 + work.moments)
    whole = work.rank_parameters * (work.width + FP32) if work.zero_stage == 1 else 0
    return (sharded + whole) / work.dims.pp
