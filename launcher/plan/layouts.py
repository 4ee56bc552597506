"""The ways to run a recipe on given hardware, and the fastest one that fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from launcher.core.errors import SettingError
from launcher.plan.hardware import Hardware
from launcher.plan.memory import Memory, estimate_memory
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload, workload_of
from launcher.recipe.layout import Layout, allowed_micro_batches, check_layout
from launcher.recipe.schema import Recipe, check_degrees, check_within_node
from launcher.recipe.shape import ModelShape

Changes = dict[str, Any]
"""Values by dotted key, as `--set` takes them."""

ALL_AUTO: Changes = {
    "train.micro_batch": "auto",
    "train.activation_checkpointing": "auto",
    "parallel.zero_stage": "auto",
}
COMFORTABLE_SHARE = {"cuda": 0.92, "cpu": 0.5}
"""`auto` stays below this share of memory where it can: the estimate errs, and RAM has other users."""
AS_FAST = 0.99
"""Of layouts this close to the fastest, the one with the least memory is taken."""


@dataclass(frozen=True)
class Candidate:
    work: Workload
    memory: Memory


def layout_changes(work: Workload) -> Changes:
    """The values of the keys that can be `auto`."""
    chosen = dict(zip(ALL_AUTO, (work.micro_batch, work.recompute, work.stage), strict=True))
    return chosen | {"parallel.keep_gathered": work.keep_gathered}


def with_layout(recipe: Recipe, layout: Layout) -> Recipe:
    """The recipe with the layout's values in the place of each `auto`, to plan exactly that layout."""
    chosen = (layout.micro_batch, layout.activation_checkpointing, layout.zero_stage)
    others = {"parallel.keep_gathered": layout.keep_gathered, "train.compile": layout.compile}
    return changed(recipe, dict(zip(ALL_AUTO, chosen, strict=True)) | others)


def changed(recipe: Recipe, changes: Changes) -> Recipe:
    """Without validation, which a search cannot afford: the caller makes only valid changes."""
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
    """What a rank takes of its GPU's memory. Where that is the RAM too, offloading frees none of it."""
    return memory.required_bytes + (memory.host_bytes if hardware.gpu.unified_memory else 0)


def choose_auto(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Recipe:
    """The recipe with each `auto` replaced by the fastest choice that fits, or else by the smallest.

    It depends only on its arguments, so ranks that agree on the hardware agree on the result.
    Raises SettingError if the batch cannot be split over the hardware.
    """
    return changed(recipe, layout_changes(best_layout(recipe, shape, hardware).work))


def best_layout(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Candidate:
    ladders = list(_ladders(recipe, shape, hardware))
    for share in (COMFORTABLE_SHARE["cpu" if hardware.is_cpu else "cuda"], 1.0):
        climbs = (list(_climb(ladder, hardware, share)) for ladder in ladders)
        if fitting := [rungs for rungs in climbs if rungs]:
            return min(_fastest(fitting, hardware), key=lambda layout: layout.memory.required_bytes)
    ends = (Candidate(work, estimate_memory(work)) for ladder in ladders for work in (ladder[0], ladder[-1]))
    return min(ends, key=lambda layout: layout.memory.required_bytes)


def _fastest(fitting: list[list[Candidate]], hardware: Hardware) -> Iterator[Candidate]:
    """Those about as fast as any. A smaller micro-batch is slower, so each ladder is timed from its top."""
    tops_s = [estimate_speed(rungs[-1].work, hardware).step_s for rungs in fitting]
    most_s = min(tops_s) / AS_FAST
    for (*lower, top), top_s in zip(fitting, tops_s, strict=True):
        if top_s <= most_s:
            yield from [each for each in lower if estimate_speed(each.work, hardware).step_s <= most_s]
            yield top


def _climb(ladder: list[Workload], hardware: Hardware, share: float) -> Iterator[Candidate]:
    """Memory grows with the micro-batch, except that the last rung has no gradients to accumulate."""
    for work in ladder[:-1]:
        if not has_room(memory := estimate_memory(work), hardware, share):
            break
        yield Candidate(work, memory)
    if has_room(memory := estimate_memory(ladder[-1]), hardware, share):
        yield Candidate(ladder[-1], memory)


def _ladders(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Iterator[list[Workload]]:
    """For each allowed stage and kind of recomputation, the allowed micro-batches in rising order."""
    check_layout(recipe, hardware.count)
    check_degrees(recipe, shape.heads, shape.kv_heads)
    check_within_node(recipe.parallel.tensor, hardware.ranks_per_node)
    train, parallel = recipe.train, recipe.parallel
    batch_ranks = hardware.count // (parallel.tensor * parallel.context)
    sizes = allowed_micro_batches(train, batch_ranks) if train.micro_batch == "auto" else [train.micro_batch]
    if parallel.zero_stage == 0:  # If the largest micro-batch is refused there, all are.
        check_layout(changed(recipe, {"train.micro_batch": sizes[-1]}), hardware.count)
    mode = train.activation_checkpointing
    modes = ("none", "elementwise", "selective", "full") if mode == "auto" else (mode,)
    placeholder = dict(zip(ALL_AUTO, (sizes[0], "none", 3), strict=True))
    base = workload_of(changed(recipe, placeholder), shape, hardware)
    # On FSDP2, stage 2 does the same.
    has_stage_2 = parallel.engine == "fsdp" and parallel.zero_stage == "auto"
    may_keep = parallel.keep_gathered == "auto" and not has_stage_2
    for stage in _stages(recipe):
        # Only stage 0 has a rule of its own about micro-batches.
        allowed = [size for size in sizes if stage > 0 or _is_allowed(recipe, stage, size, hardware.count)]
        for each in (base, replace(base, keep_gathered=True)) if may_keep and stage == 3 else (base,):
            for recompute in modes if allowed else ():
                yield _ladder(each, stage, recompute, tuple(allowed))


@lru_cache(maxsize=1024)  # A search asks again for each kind of card.
def _ladder(base: Workload, stage: int, recompute: str | float, sizes: tuple[int, ...]) -> list[Workload]:
    sequences = base.micro_batch * base.accumulation
    return [
        replace(base, stage=stage, recompute=recompute, micro_batch=size, accumulation=sequences // size)
        for size in sizes
    ]


def _stages(recipe: Recipe) -> list[int]:
    parallel = recipe.parallel
    if parallel.zero_stage != "auto":
        return [parallel.zero_stage]
    lowest = int(parallel.shard_size is not None)
    if parallel.engine == "deepspeed":
        lowest = {"none": 0, "optimizer": 1}.get(parallel.offload, 3)
    return list(range(lowest, 4))


def _is_allowed(recipe: Recipe, stage: int, micro_batch: int, ranks: int) -> bool:
    try:
        check_layout(changed(recipe, {"parallel.zero_stage": stage, "train.micro_batch": micro_batch}), ranks)
    except SettingError:
        return False
    return True
