"""Explain why a run does not fit, and find the smallest changes that would make it fit."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from launcher.core.errors import InputError, SettingError
from launcher.plan import units
from launcher.plan.estimate import MOST_DAYS, Plan, make_plan
from launcher.plan.grouping import gpu_counts, split_plans
from launcher.plan.hardware import Catalogue, Hardware, cluster, load_catalogue
from launcher.plan.layouts import ALL_AUTO, Changes, changed, device_bytes, layout_changes
from launcher.recipe.degrees import expert_degrees
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape

MOST_FIXES = 3
AFTER_FAILURE_SHARE = 0.85
"""After a real out-of-memory error, a fix must need at most this share of what was planned."""


@dataclass(frozen=True)
class Fix:
    changes: Changes
    plan: Plan

    @property
    def flags(self) -> str:
        words = {key: v if isinstance(v, str) else json.dumps(v) for key, v in self.changes.items()}
        return " ".join(f"--set {key}={word}" for key, word in words.items())

    @property
    def needs(self) -> str:
        ram = (
            f", and {units.size(self.plan.node_ram_bytes)} of RAM"
            if "parallel.offload" in self.changes
            else ""
        )
        return f"needs {units.size(self.plan.memory.required_bytes)}{ram}"


def check_fits(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """Return the plan, or raise InputError with what the run needs and what would fit."""
    plan = make_plan(recipe, shape, hardware)
    if not plan.fits:
        hint = [] if plan.lacks_precision else ["If this estimate is wrong, --force starts the run anyway."]
        raise InputError("\n".join([shortfall(plan), *advice(plan), *hint]))
    return plan


def out_of_memory_advice(written: Recipe, ran: Recipe, shape: ModelShape, hardware: Hardware) -> str:
    """Suggest changes after a real out-of-memory error. `ran` is `written` with each `auto` resolved."""
    plan = make_plan(ran, shape, hardware)
    # The estimate was too low or something else holds memory, so only a clear saving is worth trying.
    usable_mib = min(hardware.gpu.memory_bytes, plan.memory.required_bytes * AFTER_FAILURE_SHARE) / 2**20
    first = (
        f"The run ran out of memory on {hardware}. It was planned to need "
        f"{units.size(plan.memory.required_bytes)} of each rank's {units.size(hardware.gpu.memory_bytes)}. "
        "Check that no other process holds memory there."
    )
    plan = replace(plan, written=written, hardware=hardware.with_card(memory_mib=usable_mib))

    def pinned(fixes: list[Fix]) -> list[Fix]:
        """Fix the value of each `auto` key, which would otherwise use up the saving again."""
        autos = [key for key in layout_changes(plan.work) if _value(written, key) == "auto"]
        return [
            Fix(fix.changes | {key: _value(fix.plan.recipe, key) for key in autos}, fix.plan) for fix in fixes
        ]

    return "\n".join([first, *_offers(pinned(_smallest_changes(plan)), pinned(other_hardware(plan, {})))])


def shortfall(plan: Plan) -> str:
    """Say why a plan does not fit."""
    hardware, memory = plan.hardware, plan.memory
    if plan.lacks_precision:
        return f"train.precision is {plan.work.precision}, which the {hardware.gpu.name} cannot compute in."
    model = f"{units.count(plan.work.sizes.total)} parameters"
    if (needed_bytes := device_bytes(memory, hardware)) <= hardware.gpu.memory_bytes:
        return (
            f"Training {model} needs {units.size(plan.node_ram_bytes)} of RAM on each node, for offloaded "
            f"state and checkpoints, but a node has {units.size(hardware.host_bytes or 0)}."
        )
    largest = sorted(memory.parts.items(), key=lambda part: -part[1])[:4]
    return (
        f"Training {model} does not fit on {hardware}: each rank needs {units.size(needed_bytes)} "
        f"and has {units.size(hardware.gpu.memory_bytes)}.\n"
        f"The largest parts are {', '.join(f'{name} {units.size(n)}' for name, n in largest if n)}."
    )


def advice(plan: Plan, catalogue: Catalogue | None = None) -> list[str]:
    """Return lines that suggest other settings, then other hardware."""
    return _offers(_smallest_changes(plan), other_hardware(plan, catalogue or load_catalogue()))


def _offers(settings: list[Fix], machines: list[Fix]) -> list[str]:
    lines = ["It would fit with any one of:" if settings else "No change of settings makes it fit there."]
    lines += [f"  {fix.flags}   # {fix.needs}" for fix in settings]
    if machines:
        lines.append("It would fit on:")
        lines += [f"  {fix.plan.hardware}{f' with {fix.flags}' if fix.changes else ''}" for fix in machines]
    elif not settings:
        lines.append("Shorten data.seq_len, or shrink the model or the run.")
    return lines


def _smallest_changes(plan: Plan) -> list[Fix]:
    """Find the fewest changed keys that fit, fastest first. None changes the data or the batch."""
    recipe, shape, savings = plan.recipe, plan.work.shape, list(_memory_savings(plan))
    required: Changes = {}
    if plan.lacks_precision:
        required["train.precision"] = "bf16" if plan.hardware.gpu.bf16_tflops else "fp16"
    for count in range(0 if required else 1, len(savings) + 1):
        fixes: dict[str, Fix] = {}
        for combination in itertools.combinations(savings, count):
            changes = required | {key: value for saving in combination for key, value in saving.items()}
            if fix := _try(recipe, changes, shape, plan.hardware):
                fixes[fix.flags] = fix
        if fixes:
            return _fastest(fixes.values())
    return _fastest(_by_splitting(plan, required))


def _fastest(fixes: Iterable[Fix]) -> list[Fix]:
    return sorted(fixes, key=lambda fix: fix.plan.speed.step_s)[:MOST_FIXES]


def _by_splitting(plan: Plan, required: Changes) -> Iterator[Fix]:
    """Yield fixes with tensor or context parallelism, for a block or a sequence that outgrows one GPU."""
    if plan.work.offload == "nvme":  # FSDP2 lacks it.
        return
    opened = required | ALL_AUTO | {"parallel.engine": "fsdp", "parallel.shard_size": None}
    opened["parallel.keep_gathered"] = False
    for split in split_plans(changed(plan.recipe, opened), plan.work.shape, plan.hardware):
        degrees = {"parallel.tensor": split.work.dims.tp, "parallel.context": split.work.dims.cp}
        changes = opened | degrees | {"parallel.zero_stage": 3}
        if fix := _try(plan.recipe, changes, plan.work.shape, plan.hardware):
            yield fix


def other_hardware(plan: Plan, catalogue: Catalogue) -> list[Fix]:
    """Find the fewest GPUs that fit and end within a year, of this kind and of a few proven ones."""
    here, recipe, fixes = plan.hardware, plan.written, []
    kinds = [cluster(catalogue[name], 1) for name in ("A100-80GB", "H200", "B200") if name in catalogue]
    kinds = [kind for kind in kinds if kind.gpu.name != here.gpu.name]
    leanest = ALL_AUTO | {"parallel.zero_stage": 3, "parallel.keep_gathered": False}
    for kind in kinds if here.is_cpu else [here, *kinds]:
        for changes in ({"train.micro_batch": "auto"}, leanest):
            clusters = (replace(kind, count=n) for n in gpu_counts(recipe, kind.gpus_per_node))
            tries = (_try(recipe, changes, plan.work.shape, each) for each in clusters if each != here)
            roomy = (each for each in tries if each and not each.plan.is_tight)
            if fix := next((each for each in roomy if (each.plan.days or 0) <= MOST_DAYS), None):
                fixes.append(fix)
                break
    return fixes[:MOST_FIXES]


def _memory_savings(plan: Plan) -> Iterator[Changes]:
    work = plan.work
    if work.micro_batch > 1:
        yield {"train.micro_batch": "auto"}
    if work.activation_checkpointing != "full":
        yield {"train.activation_checkpointing": "auto"}
    if not work.fused_loss:
        yield {"train.loss": "fused"}
    if work.zero_stage < 3:
        yield {"parallel.zero_stage": "auto"}
    in_node = expert_degrees(work.shape.moe, plan.hardware.ranks_per_node)[-1]
    if work.engine == "fsdp" and work.dims.ep < in_node:
        yield {"parallel.expert": in_node}
    if work.dims.chunks > 1:  # Interleaving has more micro-batches in flight.
        yield {"parallel.pipeline_chunks": 1}
    if work.dims.pp > 1:
        yield {"parallel.pipeline": 2 * work.dims.pp}
    if work.keep_gathered:
        yield {"parallel.keep_gathered": False}
    if plan.recipe.parallel.shard_size is not None:
        yield {"parallel.shard_size": None}
    if work.offload == "none" and not plan.hardware.is_cpu:
        if work.engine == "fsdp":
            yield {"parallel.offload": "all"}
        elif work.zero_stage == 0:  # DeepSpeed's stage 0 cannot offload.
            yield {"parallel.offload": "optimizer", "parallel.zero_stage": "auto"}
        else:
            yield {"parallel.offload": "optimizer"}


def _try(recipe: Recipe, changes: Changes, shape: ModelShape, hardware: Hardware) -> Fix | None:
    """Return a fix if the changes fit.

    It names the values that `auto` chose, and leaves out keys that are unchanged or `auto` in the recipe.
    """
    try:
        plan = make_plan(changed(recipe, changes), shape, hardware)
    except SettingError:
        return None
    if not plan.fits:
        return None
    chosen = {key: _value(plan.recipe, key) for key in changes}
    return Fix({key: new for key, new in chosen.items() if _value(recipe, key) not in (new, "auto")}, plan)


def _value(recipe: Recipe, key: str) -> object:
    return attrgetter(key)(recipe)
