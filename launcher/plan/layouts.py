"""List the layouts that a recipe allows on given hardware, and choose the fastest that fits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

from launcher.core.errors import SettingError
from launcher.plan.hardware import Hardware
from launcher.plan.memory import Memory, estimate_memory
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload, workload_of
from launcher.recipe.degrees import check_degrees, check_expert_degree, check_within_node
from launcher.recipe.layout import (
    Layout,
    ParallelDims,
    allowed_micro_batches,
    check_layout,
    fp8_conflict,
    zero_stages,
)
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Train
from launcher.recipe.shape import ModelShape

Changes = dict[str, Any]
"""Values by dotted key, as `--set` takes them."""

ALL_AUTO: Changes = {
    "train.micro_batch": "auto",
    "train.activation_checkpointing": "auto",
    "parallel.zero_stage": "auto",
}
NO_DEGREES: Changes = {
    f"parallel.{key}": 1 for key in ("tensor", "context", "expert", "pipeline", "pipeline_chunks")
}
COMFORTABLE_SHARE = {"cuda": 0.92, "cpu": 0.5}
"""`auto` stays below this share of memory where it can: the estimate can be low, and RAM is shared."""
AS_FAST = 0.99
"""Among layouts with this share of the best speed, the one with the least memory is taken."""
PIPELINE_ROUNDS = 4
"""`auto` gives a pipeline this many micro-batches for each rank where it can, so it idles under a fifth."""


def layout_changes(layout: Layout | Workload) -> Changes:
    """Return the values of the keys that the planner can choose."""
    return {
        "train.micro_batch": layout.micro_batch,
        "train.activation_checkpointing": layout.activation_checkpointing,
        "parallel.zero_stage": layout.zero_stage,
        "parallel.keep_gathered": layout.keep_gathered,
    }


def with_layout(recipe: Recipe, layout: Layout) -> Recipe:
    """Replace each `auto` of the recipe by the layout's value, to plan exactly that layout."""
    return changed(recipe, layout_changes(layout) | {"train.compile": layout.compile})


def changed(recipe: Recipe, changes: Changes) -> Recipe:
    """Copy the recipe with these changes. They are not validated, which would slow a search down."""
    updates: dict[str, Changes] = {}
    for key, value in changes.items():
        section, name = key.split(".")
        updates.setdefault(section, {})[name] = value
    sections = {name: getattr(recipe, name).model_copy(update=own) for name, own in updates.items()}
    return recipe.model_copy(update=sections)


def has_room(memory: Memory, hardware: Hardware, share: float = 1.0) -> bool:
    host_bytes = memory.host_bytes * hardware.ranks_per_node
    host_has_room = hardware.host_bytes is None or host_bytes <= hardware.host_bytes
    return device_bytes(memory, hardware) <= share * hardware.gpu.memory_bytes and host_has_room


def device_bytes(memory: Memory, hardware: Hardware) -> int:
    """Count the GPU memory that a rank needs. With unified memory, that includes its host memory."""
    return memory.required_bytes + (memory.host_bytes if hardware.gpu.unified_memory else 0)


def best_workload(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Workload:
    """Choose the fastest layout that fits, or else the one that needs the least memory.

    The result depends only on the arguments. Raise SettingError if the ranks cannot split the batch.
    """
    all_series = list(_allowed_series(recipe, shape, hardware))
    for share in (COMFORTABLE_SHARE["cpu" if hardware.is_cpu else "cuda"], 1.0):
        if fitting := [works for series in all_series if (works := _fitting(series, hardware, share))]:
            return min(_fastest(fitting, hardware), key=_required_bytes)
    return min((work for series in all_series for work in (series[0], series[-1])), key=_required_bytes)


def auto_micro_batches(train: Train, dims: ParallelDims) -> list[int]:
    """List the sizes that the recipe allows, ascending, but for those that would make a large bubble."""
    if train.micro_batch != "auto":
        return [train.micro_batch]
    sizes, sequences = allowed_micro_batches(train, dims), train.global_batch // dims.batch_ranks
    if dims.pp == 1:
        return sizes
    return [size for size in sizes if sequences // size >= PIPELINE_ROUNDS * dims.pp] or sizes[:1]


def _required_bytes(work: Workload) -> int:
    return estimate_memory(work).required_bytes


def _fastest(fitting: list[list[Workload]], hardware: Hardware) -> Iterator[Workload]:
    """Yield those within `AS_FAST` of the best. In each series, the last is the fastest."""
    if fitting[0][0].dims.pp > 1:  # Not so with a bubble.
        fitting = [[work] for series in fitting for work in series]
    tops_s = [estimate_speed(series[-1], hardware).step_s for series in fitting]
    most_s = min(tops_s) / AS_FAST
    for (*lower, top), top_s in zip(fitting, tops_s, strict=True):
        if top_s <= most_s:
            yield from (work for work in lower if estimate_speed(work, hardware).step_s <= most_s)
            yield top


def _fitting(series: list[Workload], hardware: Hardware, share: float) -> list[Workload]:
    """List those that fit. Memory grows along a series, but its last may have no gradients to accumulate."""

    def fits(work: Workload) -> bool:
        return has_room(estimate_memory(work), hardware, share)

    if series[-1].accumulation > 1:
        return list(takewhile(fits, series))
    return [*takewhile(fits, series[:-1]), *filter(fits, series[-1:])]


def _allowed_series(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[list[Workload]]:
    """Yield a series of workloads with rising micro-batches, for each allowed stage and recomputation."""
    check_layout(recipe, hardware.count)
    check_degrees(recipe.parallel, recipe.data.seq_len, shape.heads, shape.kv_heads, shape.layers)
    check_expert_degree(recipe.parallel, shape.moe)
    check_within_node(recipe.parallel.tensor, hardware.ranks_per_node)
    train, parallel = recipe.train, recipe.parallel
    dims = ParallelDims.of(parallel, hardware.count)
    sizes = auto_micro_batches(train, dims)
    if parallel.zero_stage == 0:  # If the largest micro-batch is refused there, all are.
        check_layout(changed(recipe, {"train.micro_batch": sizes[-1]}), hardware.count)
    mode = train.activation_checkpointing
    modes = ("none", "elementwise", "selective", "full") if mode == "auto" else (mode,)
    first = {
        "train.micro_batch": sizes[0],
        "train.activation_checkpointing": "none",
        "parallel.zero_stage": 3,
    }
    base = workload_of(recipe, Layout.of(changed(recipe, first), hardware.count), shape, hardware)
    # On FSDP2, stage 2 is the same as stage 3 with keep_gathered.
    has_stage_2 = parallel.engine == "fsdp" and parallel.zero_stage == "auto"
    may_keep = parallel.keep_gathered == "auto" and not has_stage_2
    is_fp8 = train.precision == "fp8"
    for stage in zero_stages(parallel):
        allowed = [size for size in sizes if stage > 0 or _suits_stage_0(recipe, size, hardware.count)]
        for each in (base, replace(base, keep_gathered=True)) if may_keep and stage == 3 else (base,):
            for recompute in modes if allowed else ():
                if not (is_fp8 and fp8_conflict(parallel.engine, stage, recompute, compiled=train.compile)):
                    yield _series(each, stage, recompute, tuple(allowed))


@lru_cache(maxsize=1024)  # A search asks again for each kind of card.
def _series(base: Workload, stage: int, recompute: str | float, sizes: tuple[int, ...]) -> list[Workload]:
    sequences, dims = base.micro_batch * base.accumulation, base.dims
    if stage == 0:
        dims = replace(dims, dp_replicate=dims.dp_replicate * dims.dp_shard, dp_shard=1)
    base = replace(base, dims=dims, zero_stage=stage, activation_checkpointing=recompute)
    return [replace(base, micro_batch=size, accumulation=sequences // size) for size in sizes]


def _suits_stage_0(recipe: Recipe, micro_batch: int, ranks: int) -> bool:
    try:
        check_layout(changed(recipe, {"parallel.zero_stage": 0, "train.micro_batch": micro_batch}), ranks)
    except SettingError:
        return False
    return True
