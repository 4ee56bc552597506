"""Use the planner in a run: choose the layout, explain running out of memory, and compare the peak."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from launcher.core.collectives import all_gather_json, on_rank_zero
from launcher.core.errors import OutOfMemory, Untraceable
from launcher.model.spec import ModelSpec
from launcher.parallel.mesh import DistributedContext
from launcher.parallel.parallelize import can_compile
from launcher.plan import units
from launcher.plan.advice import check_fits, out_of_memory_advice, shortfall
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.hardware import Hardware, cluster, cpu_hardware, device_gpu, host_ram_bytes, node_ranks
from launcher.plan.layouts import ALL_AUTO, Changes, changed, layout_changes, with_layout
from launcher.plan.workload import plannable
from launcher.recipe.layout import Layout
from launcher.recipe.schema import Recipe, check_within_node
from launcher.recipe.shape import ModelShape

log = logging.getLogger(__name__)

# Only the GPU's caching allocator has an exception of its own. CUDA, NCCL, cuBLAS and the CPU's do not.
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED|DefaultCPUAllocator|std::bad_alloc")


def choose_layout(
    recipe: Recipe, model: ModelSpec, world: DistributedContext, *, must_fit: bool = False
) -> Layout:
    """Decide each `auto` of the recipe. Collective: every rank gets the same layout.

    Warn if the run does not fit, or with `must_fit` refuse it. The earlier check, without torch, misses
    the cases where NVML sees no GPU, nodes differ, or the vocabulary comes from a tokenizer.
    """
    if recipe.train.compile:
        works = all(all_gather_json(can_compile(world.device), world.host_group))
        recipe = changed(recipe, {"train.compile": works})
    all_readings = all_gather_json(_readings(world.device, world.size), world.host_group)
    for readings in all_readings:  # A host file may give nodes different numbers of ranks.
        check_within_node(recipe.parallel.tensor, readings["node_ranks"])

    def choose() -> Changes:
        planner = check_fits if must_fit else make_plan
        try:
            shape = _sized(recipe, model)
            plan = planner(recipe, shape, _tightest(all_readings, world.device))
        except Untraceable as error:
            log.warning("%s So memory is not checked, and each `auto` takes its smallest choice.", error)
            return _smallest_choices(recipe)
        if not plan.fits:
            log.warning("%s", shortfall(plan))
        return layout_changes(plan.work)

    # One rank chooses, because nodes may also differ in their cores and their GPU catalogues.
    return Layout.of(changed(recipe, on_rank_zero(choose, world.host_group)), world.size)


@contextmanager
def explaining_out_of_memory(
    recipe: Recipe, layout: Layout, model: ModelSpec, world: DistributedContext
) -> Iterator[None]:
    """Turn an out-of-memory error into one with advice. Not collective, since one rank may fail alone."""
    hardware = device_hardware(world.device, world.size)  # Now, while the device still answers.
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not _OUT_OF_MEMORY.search(
            str(error)
        ):
            raise
        message = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "Lower train.micro_batch, or set train.activation_checkpointing: full."
        with suppress(Untraceable):
            advice = out_of_memory_advice(
                recipe, with_layout(recipe, layout), _sized(recipe, model), hardware
            )
        raise OutOfMemory(f"Rank {world.rank}: {message}\n{advice}") from error


def plan_of(recipe: Recipe, layout: Layout, model: ModelSpec, world: DistributedContext) -> Plan | None:
    """Plan this layout on this rank's device, or return None if the model cannot be sized. Not collective."""
    try:
        hardware = device_hardware(world.device, world.size)
        return make_plan(with_layout(recipe, layout), _sized(recipe, model), hardware)
    except Untraceable:
        return None


def log_peak(plan: Plan | None, measured: dict[str, int]) -> None:
    """Log the planned memory beside the highest of the ranks' `PeakMemory.readings`."""
    if plan and (peak_bytes := measured.get("peak_tensor_bytes")):
        log.info(
            "Tensors peaked at %s on the fullest rank. The plan said %s (%+.1f%%).",
            units.size(peak_bytes),
            units.size(plan.memory.peak_bytes),
            100 * (plan.memory.peak_bytes / peak_bytes - 1),
        )
    if reserved_bytes := measured.get("peak_reserved_bytes"):
        log.info(
            "The allocator reserved %s, with %d retries.%s",
            units.size(reserved_bytes),
            measured["allocator_retries"],
            f" The plan said {units.size(plan.memory.reserved_bytes)}." if plan else "",
        )


def device_hardware(device: torch.device, ranks: int) -> Hardware:
    """Describe the hardware as torch sees it, assuming that all ranks are like this one."""
    return _tightest([_readings(device, ranks)], device)


def _sized(recipe: Recipe, model: ModelSpec) -> ModelShape:
    return plannable(model, recipe.data.seq_len, recipe.train.precision)


def _smallest_choices(recipe: Recipe) -> Changes:
    train = recipe.train
    given = (train.micro_batch, train.activation_checkpointing, recipe.parallel.zero_stage)
    return {
        key: lean for key, own, lean in zip(ALL_AUTO, given, (1, "full", 3), strict=True) if own == "auto"
    } | {"parallel.keep_gathered": recipe.parallel.keep_gathered is True}


def _readings(device: torch.device, ranks: int) -> dict[str, Any]:
    readings: dict[str, Any] = {"ranks": ranks, "node_ranks": node_ranks(ranks), "ram": host_ram_bytes()}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        readings |= {"name": card.name, "memory": card.total_memory, "capability": (card.major, card.minor)}
        readings["unified"] = bool(card.is_integrated)
    return readings


def _tightest(readings: list[dict[str, Any]], device: torch.device) -> Hardware:
    """Describe a cluster of the smallest GPU, in the node with the least RAM per rank."""
    node = min(readings, key=lambda each: each["ram"] / each["node_ranks"])
    if device.type == "cpu":
        return cpu_hardware(node["ranks"], node["node_ranks"], node["ram"])
    card = min(readings, key=lambda each: each["memory"])
    gpu = device_gpu(card["name"], card["memory"], tuple(card["capability"]), unified_memory=card["unified"])
    return cluster(gpu, node["ranks"], node["node_ranks"], host_bytes=node["ram"])
