"""Look for a pipeline that beats the best plan without one."""

import math
from collections.abc import Iterator
from dataclasses import replace

from launcher.core.errors import SettingError
from launcher.plan.activations import FP32, offloads
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.layouts import Changes, auto_micro_batches, changed
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload
from launcher.recipe.layout import ParallelDims, check_layout
from launcher.recipe.schema import Recipe, divisors, tensor_conflict, tensor_degrees

PIPELINE_LEAD = 1.05
"""A pipeline must be this much faster than a plan without one, since its estimate is less certain."""
MOST_CHUNKS = 4
MOST_PLANS = 6
_SKETCH_TOKENS = 4096
"""A rank's micro-batch in a sketch: enough to keep a GPU busy."""


def pipeline_plans(recipe: Recipe, rival: Plan) -> Iterator[Plan]:
    """Plan the pipelines that may be faster than `rival`, or have room where it has none.

    A whole plan is slow to make. So each is first sketched, as one layout that recomputes nothing.
    """
    if recipe.model.is_external or recipe.distill or rival.lacks_precision:
        return
    hardware = rival.hardware
    if hardware.nodes == 1 and not rival.is_tight:
        return
    mode = recipe.train.activation_checkpointing
    lean = replace(rival.work, activation_checkpointing="none" if mode == "auto" else mode)
    parts_s = estimate_speed(lean, hardware).parts_s
    # No pipeline saves any of the arithmetic, or of the stragglers' share of it.
    least_s = sum(parts_s[part] for part in ("matmul", "attention"))
    least_s /= 1 - parts_s["stragglers"] / sum(parts_s.values())
    to_beat_s = most_s = math.inf if rival.is_tight else rival.speed.step_s / PIPELINE_LEAD
    if least_s >= most_s:
        return
    sketches = []
    for changes in _groupings(recipe, rival):
        if (work := _sketch(own := changed(recipe, changes), lean)) is None:
            continue
        dims, mean_blocks = work.dims, work.shape.layers / work.dims.pp
        bubble = (dims.pp - 1) / dims.chunks / work.accumulation
        if least_s * (math.ceil(mean_blocks - 1) / mean_blocks + bubble) < most_s and (
            _state_bytes(work) < hardware.gpu.memory_bytes
        ):
            sketches.append((estimate_speed(work, hardware).step_s, own))
    for step_s, own in sorted(sketches, key=lambda each: each[0])[:MOST_PLANS]:
        if step_s >= to_beat_s:
            return
        plan = make_plan(own, rival.work.shape, hardware)
        if plan.fits and plan.speed.step_s < most_s:
            yield plan
            to_beat_s = to_beat_s if plan.is_tight else min(to_beat_s, plan.speed.step_s)


def _groupings(recipe: Recipe, rival: Plan) -> Iterator[Changes]:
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
        stages = [(1, None, *split) for split in dict.fromkeys(splits)]
        stages += [(3, node if size > node else None, 1, 1)] if min(size, node) > 1 else []
        for chunks in dict.fromkeys(min(n, shape.layers // ranks) for n in (1, 2, MOST_CHUNKS)):
            for stage, shard_size, tensor, context in stages:
                yield {
                    "parallel.pipeline": ranks,
                    "parallel.pipeline_chunks": chunks,
                    "parallel.zero_stage": stage,
                    "parallel.shard_size": shard_size,
                    "parallel.tensor": tensor,
                    "parallel.context": context,
                    "parallel.expert": expert,
                }


def _sketch(recipe: Recipe, like: Workload) -> Workload | None:
    """Return None if the ranks or the batch cannot be split in this way."""
    try:
        check_layout(recipe, like.dims.world_size)
    except SettingError:
        return None
    dims = ParallelDims.of(recipe.parallel, like.dims.world_size)
    sizes = auto_micro_batches(recipe.train, dims)
    size = max((n for n in sizes if n * like.seq_len <= _SKETCH_TOKENS * dims.cp), default=sizes[0])
    return replace(
        like,
        dims=dims,
        zero_stage=int(recipe.parallel.zero_stage),
        keep_gathered=False,
        micro_batch=size,
        accumulation=recipe.train.global_batch // dims.batch_ranks // size,
    )


def _state_bytes(work: Workload) -> float:
    """Count the average rank's masters and moments, and its gradients and working weights if they are whole."""
    sharded = 0 if offloads(work) else work.shard_parameters * FP32 * (1 + work.moments)
    whole = work.rank_parameters * (work.width + FP32) if work.zero_stage == 1 else 0
    return (sharded + whole) / work.dims.pp
