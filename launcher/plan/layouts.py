"""List the layouts that a recipe allows on given hardware, and choose the fastest that fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from launcher.core.errors import SettingError
from launcher.plan.hardware import Hardware
from launcher.plan.memory import Memory, estimate_memory
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload, workload_of
from launcher.recipe.layout import Layout, ParallelDims, allowed_micro_batches, check_layout
from launcher.recipe.schema import Recipe, check_degrees, check_expert_degree, check_within_node
from launcher.recipe.sections import Train
from launcher.recipe.shape import ModelShape

Changes = dict[str, Any]
"""Values by dotted key, as `--set` takes them."""

ALL_AUTO: Changes = {
    "train.micro_batch": "auto",
    "train.activation_checkpointing": "auto",
    "parallel.zero_stage": "auto",
}
COMFORTABLE_SHARE = {"cuda": 0.92, "cpu": 0.5}
"""`auto` stays below this share of memory where it can: the estimate can be low, and RAM is shared."""
AS_FAST = 0.99
"""Among layouts with this share of the best speed, the one with the least memory is taken."""
PIPELINE_ROUNDS = 4
"""`auto` gives a pipeline this many micro-batches for each rank where it can, so it idles under a fifth."""


@dataclass(frozen=True)
class Candidate:
    work: Workload
    memory: Memory


def layout_changes(work: Workload) -> Changes:
    """Return the values of the keys that can be `auto`."""
    chosen = dict(
        zip(ALL_AUTO, (work.micro_batch, work.activation_checkpointing, work.zero_stage), strict=True)
    )
    return chosen | {"parallel.keep_gathered": work.keep_gathered}


def with_layout(recipe: Recipe, layout: Layout) -> Recipe:
    """Replace each `auto` of the recipe by the layout's value, to plan exactly that layout."""
    chosen = (layout.micro_batch, layout.activation_checkpointing, layout.zero_stage)
    others = {"parallel.keep_gathered": layout.keep_gathered, "train.compile": layout.compile}
    return changed(recipe, dict(zip(ALL_AUTO, chosen, strict=True)) | others)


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


def best_candidate(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Candidate:
    """Choose the fastest layout that fits, or else the one that needs the least memory.

    The result depends only on the arguments. Raise SettingError if the ranks cannot split the batch.
    """
    all_series = list(_allowed_series(recipe, shape, hardware))
    for share in (COMFORTABLE_SHARE["cpu" if hardware.is_cpu else "cuda"], 1.0):
        with_room = (list(_fitting(series, hardware, share)) for series in all_series)
        if fitting := [candidates for candidates in with_room if candidates]:
            return min(_fastest(fitting, hardware), key=lambda each: each.memory.required_bytes)
    ends = (
        Candidate(work, estimate_memory(work)) for series in all_series for work in (series[0], series[-1])
    )
    return min(ends, key=lambda each: each.memory.required_bytes)


def auto_micro_batches(train: Train, dims: ParallelDims) -> list[int]:
    """List the sizes that the recipe allows, ascending, but for those that would make a large bubble."""
    if train.micro_batch != "auto":
        return [train.micro_batch]
    sizes, sequences = allowed_micro_batches(train, dims), train.global_batch // dims.batch_ranks
    if dims.pp == 1:
        return sizes
    return [size for size in sizes if sequences // size >= PIPELINE_ROUNDS * dims.pp] or sizes[:1]


def _fastest(fitting: list[list[Candidate]], hardware: Hardware) -> Iterator[Candidate]:
    """Yield the candidates within `AS_FAST` of the best. In each series, the last is the fastest."""
    if fitting[0][0].work.dims.pp > 1:  # Not so with a bubble.
        fitting = [[each] for candidates in fitting for each in candidates]
    tops_s = [estimate_speed(candidates[-1].work, hardware).step_s for candidates in fitting]
    most_s = min(tops_s) / AS_FAST
    for (*lower, top), top_s in zip(fitting, tops_s, strict=True):
        if top_s <= most_s:
            yield from [each for each in lower if estimate_speed(each.work, hardware).step_s <= most_s]
            yield top


def _fitting(series: list[Workload], hardware: Hardware, share: float) -> Iterator[Candidate]:
    """Yield those that fit. Memory grows along a series, but its last may have no gradients to accumulate."""
    for work in series[:-1]:
        if not has_room(memory := estimate_memory(work), hardware, share):
            break
        yield Candidate(work, memory)
    if has_room(memory := estimate_memory(series[-1]), hardware, share):
        yield Candidate(series[-1], memory)


def _allowed_series(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[list[Workload]]:
    """Yield a series of workloads with rising micro-batches, for each allowed stage and recomputation."""
    check_layout(recipe, hardware.count)
    check_degrees(recipe, shape.heads, shape.kv_heads, shape.layers)
    check_expert_degree(recipe.parallel, shape.moe)
    check_within_node(recipe.parallel.tensor, hardware.ranks_per_node)
    train, parallel = recipe.train, recipe.parallel
    dims = ParallelDims.of(parallel, hardware.count)
    sizes = auto_micro_batches(train, dims)
    if parallel.zero_stage == 0:  # If the largest micro-batch is refused there, all are.
        check_layout(changed(recipe, {"train.micro_batch": sizes[-1]}), hardware.count)
    mode = train.activation_checkpointing
    modes = ("none", "elementwise", "selective", "full") if mode == "auto" else (mode,)
    placeholder = dict(zip(ALL_AUTO, (sizes[0], "none", 3), strict=True))
    base = workload_of(recipe, Layout.of(changed(recipe, placeholder), hardware.count), shape, hardware)
    # On FSDP2, stage 2 is the same as stage 3 with keep_gathered.
    has_stage_2 = parallel.engine == "fsdp" and parallel.zero_stage == "auto"
    may_keep = parallel.keep_gathered == "auto" and not has_stage_2
    for stage in _stages(recipe):
        # Only stage 0 has a rule of its own about micro-batches.
        allowed = [size for size in sizes if stage > 0 or _is_allowed(recipe, stage, size, hardware.count)]
        for each in (base, replace(base, keep_gathered=True)) if may_keep and stage == 3 else (base,):
            for recompute in modes if allowed else ():
                yield _series(each, stage, recompute, tuple(allowed))


@lru_cache(maxsize=1024)  # A search asks again for each kind of card.
def _series(base: Workload, stage: int, recompute: str | float, sizes: tuple[int, ...]) -> list[Workload]:
    sequences, dims = base.micro_batch * base.accumulation, base.dims
    if stage == 0:
        dims = replace(dims, dp_replicate=dims.dp_replicate * dims.dp_shard, dp_shard=1)
    return [
        replace(
            base,
            dims=dims,
            zero_stage=stage,
            activation_checkpointing=recompute,
            micro_batch=size,
            accumulation=sequences // size,
        )
        for size in sizes
    ]


def _stages(recipe: Recipe) -> list[int]:
    parallel = recipe.parallel
    if parallel.zero_stage != "auto":
        return [parallel.zero_stage]
    lowest = 0 if parallel.shard_size is None else 1
    if parallel.engine == "deepspeed":
        lowest = {"none": 0, "optimizer": 1}.get(parallel.offload, 3)
    return list(range(lowest, 4))


def _is_allowed(recipe: Recipe, stage: int, micro_batch: int, ranks: int) -> bool:
    try:
        check_layout(changed(recipe, {"parallel.zero_stage": stage, "train.micro_batch": micro_batch}), ranks)
    except SettingError:
        return False
    return True
