"""A profiler's trace of one step, and a picture of its memory."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

log = logging.getLogger(__name__)

PROFILES = "profiles"
_MOST_ALLOCATIONS = 200_000


@contextmanager
def profiling(run: Path, step: int, rank: int, device: torch.device) -> Iterator[None]:
    """The memory is written also if the step fails, since running out of it is when it is wanted."""
    on_gpu, stem = device.type == "cuda", run / PROFILES / f"step-{step:06d}-rank-{rank:05d}"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would announce each start and stop.
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    if on_gpu:
        # Private by name, but the way that torch's manual gives.
        torch.cuda.memory._record_memory_history(max_entries=_MOST_ALLOCATIONS, stacks="python")
    profiler = profile(activities=activities, record_shapes=True, profile_memory=True)
    try:
        with profiler:
            yield
    finally:
        try:
            stem.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(f"{stem}.trace.json.gz")
            snapshot = torch.cuda.memory._snapshot() if on_gpu else _cpu_snapshot(profiler)
            Path(f"{stem}.memory.json").write_text(json.dumps(snapshot, default=str), encoding="utf-8")
            if on_gpu:
                Path(f"{stem}.memory.html").write_text(
                    torch.cuda._memory_viz.trace_plot(snapshot), encoding="utf-8"
                )
            log.info("Step %d's profile is in %s.", step, stem.parent)
        except (OSError, RuntimeError) as error:
            log.warning("Step %d's profile cannot be written: %s", step, error)
        if on_gpu:
            torch.cuda.memory._record_memory_history(None)


def _cpu_snapshot(profiler: profile) -> list[dict[str, object]]:
    """A CPU's allocator keeps no history, so this is what each kind of operation allocated."""
    operations = profiler.key_averages(group_by_input_shape=True)
    return [
        {
            "operation": each.key,
            "shapes": each.input_shapes,
            "calls": each.count,
            "bytes": each.self_cpu_memory_usage,
        }
        for each in sorted(operations, key=lambda each: -each.self_cpu_memory_usage)
        if each.self_cpu_memory_usage > 0
    ]
