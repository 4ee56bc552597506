"""Set a card's constants so that the plans of a user's own runs give what those runs measured."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.core.errors import InputError
from launcher.monitor.timeline import METRICS, TIMELINE, Line, read_lines
from launcher.plan import units
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.hardware import Catalogue, Hardware, cluster, cpu_hardware, match_device
from launcher.plan.layouts import ALL_AUTO, changed
from launcher.plan.subject import shape_of
from launcher.recipe.load import RESOLVED_FILE, LoadedRecipe, load_recipe
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape

WARM_UP_STEPS, LEAST_STEPS = 5, 20
"""A start's first steps compile and fill caches, and are not timed."""
MOST_DATA_WAIT = 0.2
LAYOUT_KEYS = (*ALL_AUTO, "parallel.keep_gathered")
GPU_SPEEDS, CPU_SPEEDS, MEMORY_SCALES = (0.1, 2.0), (1e-4, 1e3), (0.25, 4.0)
"""The factors that can be believed. A CPU's planned speed is only a guess."""
MOST_LAUNCHING = 0.25
SLOWEST_NETWORK_GBIT_S = 0.1
AS_PLANNED = 1.03
"""A step within this factor of its plan says nothing about the network, whose messages mostly hide."""


@dataclass(frozen=True)
class MeasuredRun:
    """The latest start of a run."""

    folder: Path
    loaded: LoadedRecipe
    """Its recipe, with what `auto` chose if the run recorded that."""
    hardware: Hardware
    steps: int
    step_s: float
    """The median of that many steps."""
    peak_tensor_bytes: float | None
    peak_reserved_bytes: float | None

    def plan(self) -> Plan:
        with self.loaded.locating():
            return make_plan(self.loaded.recipe, shape_of_run(self.loaded.recipe), self.hardware)


def shape_of_run(recipe: Recipe) -> ModelShape:
    """Take the shape that a run filled into its recipe. Its `init_from` and its checkpoints may be gone."""
    is_whole = recipe.model.layers and recipe.model.vocab
    return shape_of(changed(recipe, {"model.init_from": None}) if is_whole else recipe, rough=True)


def read_run(
    folder: Path, catalogue: Catalogue, gpus_per_node: int | None, network_gbit_s: float | None
) -> MeasuredRun:
    """Raise InputError if the run is too short, or lacks a figure that a calibration needs."""
    if not (folder / RESOLVED_FILE).is_file():
        raise InputError(f"{folder} has no {RESOLVED_FILE}. Give --calibrate the output folder of a run.")
    timeline = list(read_lines(folder / TIMELINE))
    starts = [number for number, line in enumerate(timeline) if line.get("event") == "start"]
    latest = timeline[starts[-1] :] if starts else []
    start = latest[0] if latest else {}
    end = next((line for line in latest if line.get("event") == "end"), {})
    summary: Line = {}
    with suppress(OSError, ValueError, TypeError):
        summary = dict(json.loads((folder / "summary.json").read_bytes()))

    device, ranks = (start.get(key, summary.get(key)) for key in ("device", "ranks"))
    if not (isinstance(device, str) and isinstance(ranks, int) and ranks > 0):
        raise InputError(
            f"Neither timeline.jsonl nor summary.json in {folder} names the run's device and ranks. "
            "Copy the whole folder of a run that has trained; its checkpoints are not needed."
        )
    layout = start.get("layout") if isinstance(start.get("layout"), dict) else {}
    chosen = [f"{key}={json.dumps(layout[key])}" for key in LAYOUT_KEYS if layout and key in layout]
    loaded = load_recipe(folder / RESOLVED_FILE, chosen)
    steps = _timed_steps(folder, latest, loaded)

    def peak(key: str) -> float | None:
        # With several starts, the summary may be of one on other hardware.
        lines = [end, *([summary] if len(starts) < 2 else []), *reversed(steps)]
        return next(filter(None, (_positive(line, key) for line in lines)), None)

    node = int(_positive(start, "ranks_per_node") or 0) or gpus_per_node
    if device == "cpu":
        hardware = cpu_hardware(ranks, node)
    elif gpu := match_device(device, catalogue):
        hardware = cluster(gpu, ranks, node, network_gbit_s)
    else:
        raise InputError(
            f"{folder} ran on {device!r}, which the catalogue lacks. Add the card with --catalogue, "
            "with those words as its device_name."
        )
    step_s = statistics.median(line["step_s"] for line in steps)
    peaks = peak("peak_tensor_bytes"), peak("peak_reserved_bytes")
    return MeasuredRun(folder, loaded, hardware, len(steps), step_s, *peaks)


@dataclass
class OwnConstants:
    gpu: str
    runs: tuple[Path, ...]
    figures: dict[str, float] = field(default_factory=dict)
    """The card's new figures, by their names in a catalogue."""
    reasons: list[str] = field(default_factory=list)
    """Sentences on what was changed and what was not."""

    @property
    def remarks(self) -> list[str]:
        card = "this machine's CPU" if self.gpu == "cpu" else f"the {self.gpu}"
        lines = [f"Calibrated by {' and '.join(map(str, self.runs))}. This holds for {card} only."]
        lines += [f"  {reason}" for reason in self.reasons]
        if self.gpu != "cpu":
            entry = ", ".join(f"{name}: {value:.4g}" for name, value in self.figures.items())
            lines.append(f"  To keep it, put this in a --catalogue file: gpus: {{{self.gpu}: {{{entry}}}}}")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {"gpu": self.gpu, "runs": list(map(str, self.runs)), **self.figures}


def with_figures(hardware: Hardware, figures: dict[str, float]) -> Hardware:
    network_gbit_s = figures.get("network_gbit_s", hardware.network_gbit_s)
    return replace(hardware.with_card(**figures), network_gbit_s=network_gbit_s)


def calibrate(runs: Sequence[MeasuredRun]) -> OwnConstants:
    """Take the kernels' speed and the memory from the smaller run, and the network from the other."""
    run, *wider = sorted(runs, key=lambda each: each.hardware.nodes)
    card = run.hardware.gpu.name
    for other in wider:
        if other.hardware.gpu.name != card:
            raise InputError(
                f"{run.folder} ran on {card} and {other.folder} on {other.hardware.gpu.name}. "
                "Calibrate one card at a time."
            )
        if len(wider) > 1 or other.hardware.nodes == run.hardware.nodes:
            raise InputError("Give --calibrate one run, or two of which one is on more nodes than the other.")
    own, plan = OwnConstants(card, tuple(each.folder for each in (run, *wider))), run.plan()
    _set_kernel_speed(own, run, plan)
    _set_memory_scales(own, run, plan)
    if wider:
        _set_network(own, wider[0])
    elif not run.hardware.is_cpu:
        own.reasons.append(
            "The network stays as assumed. A second --calibrate, by a run on more nodes, sets it."
        )
    return own


def _replanned(plan: Plan, **figures: float) -> Plan:
    """Plan the same layout again, on the card with these figures."""
    return make_plan(plan.recipe, plan.work.shape, with_figures(plan.hardware, figures))


def _set_kernel_speed(own: OwnConstants, run: MeasuredRun, plan: Plan) -> None:
    is_cpu, planned_s = plan.hardware.is_cpu, plan.speed.step_s
    if not is_cpu and plan.speed.parts_s["launching"] > MOST_LAUNCHING * planned_s:
        raise InputError(
            f"{run.folder} is too small to keep the {plan.hardware.gpu.name} busy, so its steps time the "
            "host. Calibrate by a run of the model that you mean to train, or of one near its width."
        )
    bounds = CPU_SPEEDS if is_cpu else GPU_SPEEDS
    speed = _solve(lambda x: -_replanned(plan, kernel_speed=x).speed.step_s, -run.step_s, *bounds)
    step = f"{run.step_s:.3g} s, where {planned_s:.3g} s was planned"
    if speed in bounds:
        raise InputError(
            f"A step of {run.folder} took {step} on {plan.hardware}, which no speed of the kernels explains. "
            "Check that its recipe.yaml is the one that ran, and its network with `pretrain doctor`."
        )
    own.figures["kernel_speed"] = speed
    own.reasons.append(f"kernel_speed is {speed:.3g}: the median of {run.steps} steps took {step}.")


def _set_memory_scales(own: OwnConstants, run: MeasuredRun, plan: Plan) -> None:
    def fit(name: str, figure: str, measured: float, words: str) -> None:
        def planned(scale: float) -> float:
            return float(getattr(_replanned(plan, **own.figures, **{name: scale}).memory, figure))

        before = getattr(plan.memory, figure)
        sizes = f"{words} {units.size(round(measured))}, where {units.size(before)} was planned"
        if (scale := _solve(planned, measured, *MEMORY_SCALES)) in MEMORY_SCALES:
            own.reasons.append(f"{name} stays, because no value of it explains why {sizes}.")
        else:
            own.figures[name] = scale
            own.reasons.append(f"{name} is {scale:.3g}: {sizes}.")

    if run.peak_tensor_bytes is None:
        hint = " On a CPU, that needs log.track_memory: true." if plan.hardware.is_cpu else ""
        own.reasons.append(f"Memory stays as planned, because the run recorded no peak.{hint}")
        return
    fit("activation_scale", "peak_bytes", run.peak_tensor_bytes, "tensors peaked at")
    if run.peak_reserved_bytes:
        fit("slack_scale", "reserved_bytes", run.peak_reserved_bytes, "the allocator reserved")


def _set_network(own: OwnConstants, run: MeasuredRun) -> None:
    plan = _replanned(run.plan(), kernel_speed=own.figures["kernel_speed"])
    assumed = plan.hardware.network_gbit_s
    step = f"a step on {plan.hardware} took {run.step_s:.3g} s, where {plan.speed.step_s:.3g} s was planned"
    if run.step_s <= AS_PLANNED * plan.speed.step_s:
        own.reasons.append(f"The network stays at {assumed:g} Gbit/s for each GPU: {step}.")
        return
    bounds = SLOWEST_NETWORK_GBIT_S, assumed
    gbit_s = _solve(lambda x: -_replanned(plan, network_gbit_s=x).speed.step_s, -run.step_s, *bounds)
    own.figures["network_gbit_s"] = gbit_s
    own.reasons.append(f"network_gbit_s is {gbit_s:.3g} in place of {assumed:g}: {step}.")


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


def _timed_steps(folder: Path, latest_start: list[Line], loaded: LoadedRecipe) -> list[Line]:
    """Return the latest start's steps at the full batch, without the warm-up."""
    timed = [line for line in read_lines(folder / METRICS) if _positive(line, "step_s")]
    if not timed:
        raise InputError(
            f"{folder / METRICS} is missing or has no step_s, so there is no step time to calibrate "
            f"by. Train for at least {LEAST_STEPS} steps, and copy that file with the rest."
        )
    began = (line for line in latest_start if line.get("event") == "train")
    first = min((_positive(line, "step") or 0 for line in began), default=0)
    steps, recipe = [line for line in timed if (_positive(line, "step") or 0) > first], loaded.recipe
    if ramp := recipe.train.batch_ramp:
        full = ramp.tokens + recipe.train.global_batch * recipe.data.seq_len
        steps = [line for line in steps if (_positive(line, "tokens") or 0) >= full]
    if len(steps) < LEAST_STEPS:
        raise InputError(
            f"{folder} is too short to calibrate by: its latest start has {len(steps)} steps"
            f"{' at the full batch' if ramp else ''}. Train for at least {LEAST_STEPS}."
        )
    steps = steps[WARM_UP_STEPS:]
    waiting = statistics.median((_positive(line, "data_wait_s") or 0) / line["step_s"] for line in steps)
    if waiting > MOST_DATA_WAIT:
        raise InputError(
            f"{folder} waited for data for {waiting:.0%} of each step, so it does not show the card's speed. "
            "Put the token cache on a faster disk, and run it again."
        )
    return steps


def _positive(line: Line, key: str) -> float | None:
    value = line.get(key)
    return value if isinstance(value, int | float) and 0 < value < math.inf else None
