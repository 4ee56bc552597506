"""Set a card's constants so that the plans of a user's own runs give what those runs measured."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.core.errors import InputError
from launcher.plan import units
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.hardware import Catalogue, Hardware, cluster, cpu_hardware, match_device
from launcher.plan.measured import MeasuredRun
from launcher.plan.subject import shape_of

GPU_SPEEDS, CPU_SPEEDS, MEMORY_SCALES = (0.1, 2.0), (1e-4, 1e3), (0.25, 4.0)
"""The factors that can be believed. A CPU's planned speed is only a guess."""
MOST_LAUNCHING = 0.25
SLOWEST_NETWORK_GBIT_S = 0.1
AS_PLANNED = 1.03
"""A step within this factor of its plan says nothing about the network, whose messages mostly hide."""


@dataclass(frozen=True)
class OwnConstants:
    gpu: str
    fields: dict[str, float]
    """The card's new figures, by their names in a catalogue."""
    runs: tuple[Path, ...]
    changes: tuple[str, ...]
    """A sentence for each."""

    def applied(self, hardware: Hardware) -> Hardware:
        network_gbit_s = self.fields.get("network_gbit_s", hardware.network_gbit_s)
        return replace(
            hardware, gpu=hardware.gpu.model_copy(update=self.fields), network_gbit_s=network_gbit_s
        )

    @property
    def remarks(self) -> list[str]:
        card = "this machine's CPU" if self.gpu == "cpu" else f"the {self.gpu}"
        lines = [f"Calibrated by {' and '.join(map(str, self.runs))}. This holds for {card} only."]
        lines += [f"  {change}" for change in self.changes]
        if self.gpu != "cpu":
            entry = ", ".join(f"{name}: {value:.4g}" for name, value in self.fields.items())
            lines.append(f"  To keep it, put this in a --catalogue file: gpus: {{{self.gpu}: {{{entry}}}}}")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {"gpu": self.gpu, "runs": list(map(str, self.runs)), **self.fields}


def hardware_of(
    run: MeasuredRun, catalogue: Catalogue, gpus_per_node: int | None, network_gbit_s: float | None
) -> Hardware:
    node = run.ranks_per_node or gpus_per_node
    if run.device == "cpu":
        return cpu_hardware(run.ranks, node)
    if (gpu := match_device(run.device, catalogue)) is None:
        raise InputError(
            f"{run.folder} ran on {run.device!r}, which the catalogue lacks. Add the card with --catalogue, "
            "with those words as its device_name."
        )
    return cluster(gpu, run.ranks, node, network_gbit_s)


def calibrate(runs: Sequence[tuple[MeasuredRun, Hardware]]) -> OwnConstants:
    """Take the kernels' speed and the memory from the smaller run, and the network from the other."""
    (run, hardware), *wider = sorted(runs, key=lambda each: each[1].nodes)
    for other, on in wider:
        if on.gpu.name != hardware.gpu.name:
            raise InputError(
                f"{run.folder} ran on {hardware.gpu.name} and {other.folder} on {on.gpu.name}. "
                "Calibrate one card at a time."
            )
        if len(wider) > 1 or on.nodes == hardware.nodes:
            raise InputError("Give --calibrate one run, or two of which one is on more nodes than the other.")
    plan = _plan_of(run, hardware)
    found = [_kernel_speed(run, plan), *_memory_scales(run, plan)]
    for other, on in wider:
        found.append(_network(other, _with(_plan_of(other, on), found[0][0])))
    if not wider and not hardware.is_cpu:
        found.append(
            ({}, "The network stays as assumed. A second --calibrate, by a run on more nodes, sets it.")
        )
    fields = {name: value for own, _ in found for name, value in own.items()}
    folders = tuple(each.folder for each, _ in ((run, hardware), *wider))
    return OwnConstants(hardware.gpu.name, fields, folders, tuple(change for _, change in found))


Change = tuple[dict[str, float], str]


def _plan_of(run: MeasuredRun, hardware: Hardware) -> Plan:
    with run.loaded.locating():
        return make_plan(run.loaded.recipe, shape_of(run.loaded.recipe, rough=True), hardware)


def _with(plan: Plan, fields: dict[str, float]) -> Plan:
    """Plan the same layout again, on the card with these figures."""
    hardware = OwnConstants(plan.hardware.gpu.name, fields, (), ()).applied(plan.hardware)
    return make_plan(plan.recipe, plan.work.shape, hardware)


def _kernel_speed(run: MeasuredRun, plan: Plan) -> Change:
    is_cpu, planned_s = plan.hardware.is_cpu, plan.speed.step_s
    if not is_cpu and plan.speed.parts_s["launching"] > MOST_LAUNCHING * planned_s:
        raise InputError(
            f"{run.folder} is too small to keep the {plan.hardware.gpu.name} busy, so its steps time the "
            "host. Calibrate by a run of the model that you mean to train, or of one near its width."
        )
    bounds = CPU_SPEEDS if is_cpu else GPU_SPEEDS
    speed = _solve(lambda x: -_with(plan, {"kernel_speed": x}).speed.step_s, -run.step_s, *bounds)
    step = f"{run.step_s:.3g} s, where {planned_s:.3g} s was planned"
    if speed in bounds:
        raise InputError(
            f"A step of {run.folder} took {step} on {plan.hardware}, which no speed of the kernels explains. "
            "Check that its recipe.yaml is the one that ran, and its network with `pretrain doctor`."
        )
    return {
        "kernel_speed": speed
    }, f"kernel_speed is {speed:.3g}: the median of {run.steps} steps took {step}."


def _memory_scales(run: MeasuredRun, plan: Plan) -> list[Change]:
    if run.peak_tensor_bytes is None:
        hint = " On a CPU, that needs log.track_memory: true." if plan.hardware.is_cpu else ""
        return [({}, f"Memory stays as planned, because the run recorded no peak.{hint}")]
    changes: list[Change] = []
    fields: dict[str, float] = {}
    for name, figure, measured, words in (
        ("activation_scale", "peak_bytes", run.peak_tensor_bytes, "tensors peaked at"),
        ("slack_scale", "reserved_bytes", run.peak_reserved_bytes, "the allocator reserved"),
    ):
        if measured is None:
            continue

        def planned(scale: float, name: str = name, figure: str = figure) -> float:
            return float(getattr(_with(plan, fields | {name: scale}).memory, figure))

        before = getattr(plan.memory, figure)
        sizes = f"{words} {units.size(round(measured))}, where {units.size(before)} was planned"
        if (scale := _solve(planned, measured, *MEMORY_SCALES)) in MEMORY_SCALES:
            changes.append(({}, f"{name} stays, because no value of it explains why {sizes}."))
        else:
            fields[name] = scale
            changes.append(({name: scale}, f"{name} is {scale:.3g}: {sizes}."))
    return changes


def _network(run: MeasuredRun, plan: Plan) -> Change:
    assumed = plan.hardware.network_gbit_s
    step = f"a step on {plan.hardware} took {run.step_s:.3g} s, where {plan.speed.step_s:.3g} s was planned"
    if run.step_s <= AS_PLANNED * plan.speed.step_s:
        return {}, f"The network stays at {assumed:g} Gbit/s for each GPU: {step}."
    gbit_s = _solve(
        lambda x: -_with(plan, {"network_gbit_s": x}).speed.step_s,
        -run.step_s,
        SLOWEST_NETWORK_GBIT_S,
        assumed,
    )
    return {"network_gbit_s": gbit_s}, f"network_gbit_s is {gbit_s:.3g} in place of {assumed:g}: {step}."


def _solve(rising: Callable[[float], float], target: float, low: float, high: float) -> float:
    """Find where a rising function meets the target by bisection, or return the nearer bound."""
    if rising(low) >= target:
        return low
    if rising(high) <= target:
        return high
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if rising(middle) < target else (low, middle)
    return math.sqrt(low * high)
