"""Which share of a preparation this process does."""

from collections.abc import Mapping
from dataclasses import dataclass

from launcher.errors import InputError

# Slurm numbers its special steps, such as the shell of salloc, from just under 2³² down.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Task:
    index: int = 0
    count: int = 1


def choose_task(index: int | None, count: int | None, env: Mapping[str, str]) -> Task:
    """From the flags --task and --tasks, or else from the Slurm array and the srun step in `env`."""
    if index is None and count is None:
        try:
            array, step = _of_array(env), _of_step(env)
        except ValueError as error:
            raise InputError(
                f"Slurm's variables cannot be read ({error}). Give --task and --tasks."
            ) from None
        return Task(array.index * step.count + step.index, array.count * step.count)
    if count == 1 and index is None:
        return Task()
    if index is None or count is None:
        raise InputError("--task and --tasks go together, as in --task 0 --tasks 4.")
    if not 0 <= index < count:
        raise InputError(f"--task is {index}, but {count} tasks are numbered from 0 to {count - 1}.")
    return Task(index, count)


def _of_array(env: Mapping[str, str]) -> Task:
    if "SLURM_ARRAY_TASK_ID" not in env or "SLURM_ARRAY_TASK_COUNT" not in env:
        return Task()
    own, count = int(env["SLURM_ARRAY_TASK_ID"]), int(env["SLURM_ARRAY_TASK_COUNT"])
    first = int(env.get("SLURM_ARRAY_TASK_MIN", 0))
    stride = max(int(env.get("SLURM_ARRAY_TASK_STEP", 1)), 1)
    ids = range(first, first + count * stride, stride)
    if own not in ids or int(env.get("SLURM_ARRAY_TASK_MAX", ids[-1])) != ids[-1]:
        raise InputError(
            "This Slurm array's ids are not evenly spaced, so they do not say which share is this task's. "
            f"Submit it as --array=0-{count - 1}, which skips finished work, or give --task and --tasks."
        )
    return Task(ids.index(own), count)


def _of_step(env: Mapping[str, str]) -> Task:
    if "SLURM_PROCID" not in env or "SLURM_NTASKS" not in env:
        return Task()
    # A batch script and an interactive shell have both variables too, yet run once.
    in_script = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env
    if in_script or "SLURM_PTY_PORT" in env or not 0 <= int(env.get("SLURM_STEP_ID", 0)) < _SPECIAL_STEPS:
        return Task()
    index, count = int(env["SLURM_PROCID"]), int(env.get("SLURM_STEP_NUM_TASKS", env["SLURM_NTASKS"]))
    if not 0 <= index < count:
        raise ValueError(f"SLURM_PROCID is {index} among {count} tasks")
    return Task(index, count)
