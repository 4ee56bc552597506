"""Read what a run measured from its folder: its hardware, its step time and its memory peaks."""

import json
import math
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.core.errors import InputError
from launcher.plan.layouts import ALL_AUTO
from launcher.recipe.load import RESOLVED_FILE, LoadedRecipe, load_recipe

WARM_UP_STEPS, LEAST_STEPS = 5, 20
"""A start's first steps compile and fill caches, and are not timed."""
MOST_DATA_WAIT = 0.2
LAYOUT_KEYS = (*ALL_AUTO, "parallel.keep_gathered")

Line = dict[str, Any]


@dataclass(frozen=True)
class MeasuredRun:
    """The latest start of a run."""

    folder: Path
    loaded: LoadedRecipe
    """Its recipe, with what `auto` chose if the run recorded that."""
    device: str
    ranks: int
    ranks_per_node: int | None
    steps: int
    step_s: float
    """The median of that many steps."""
    peak_tensor_bytes: float | None
    peak_reserved_bytes: float | None


def read_run(folder: Path) -> MeasuredRun:
    """Raise InputError if the run is too short, or lacks a figure that a calibration needs."""
    if not (folder / RESOLVED_FILE).is_file():
        raise InputError(f"{folder} has no {RESOLVED_FILE}. Give --calibrate the output folder of a run.")
    timeline = _lines(folder / "timeline.jsonl")
    starts = [number for number, line in enumerate(timeline) if line.get("event") == "start"]
    latest = timeline[starts[-1] :] if starts else []
    start, end = (
        next((line for line in latest if line.get("event") == kind), {}) for kind in ("start", "end")
    )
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

    return MeasuredRun(
        folder=folder,
        loaded=loaded,
        device=device,
        ranks=ranks,
        ranks_per_node=int(_positive(start, "ranks_per_node") or 0) or None,
        steps=len(steps),
        step_s=statistics.median(line["step_s"] for line in steps),
        peak_tensor_bytes=peak("peak_tensor_bytes"),
        peak_reserved_bytes=peak("peak_reserved_bytes"),
    )


def _timed_steps(folder: Path, latest_start: list[Line], loaded: LoadedRecipe) -> list[Line]:
    """Return the latest start's steps at the full batch, without the warm-up."""
    timed = [line for line in _lines(folder / "metrics.jsonl") if _positive(line, "step_s")]
    if not timed:
        raise InputError(
            f"{folder / 'metrics.jsonl'} is missing or has no step_s, so there is no step time to calibrate "
            f"by. Train for at least {LEAST_STEPS} steps, and copy that file with the rest."
        )
    first = min(
        (_positive(line, "step") or 0 for line in latest_start if line.get("event") == "train"), default=0
    )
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


def _lines(path: Path) -> list[Line]:
    """Read a file of JSON lines, if it is there. A killed run may have cut one."""
    lines = []
    with suppress(OSError), path.open("rb") as file:
        for text in file:
            with suppress(ValueError):
                lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict)]


def _positive(line: Line, key: str) -> float | None:
    value = line.get(key)
    return value if isinstance(value, int | float) and 0 < value < math.inf else None
