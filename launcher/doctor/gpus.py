"""A GPU's health, as NVIDIA's driver reports it."""

from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from launcher.doctor.findings import Finding

_REPORT_IT = "Exclude this node, and tell its administrators."
# Not the software power cap, at which a busy GPU normally runs.
_SLOWDOWNS = {0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}
_BUSY_SHARE = 0.1


def gpu_health(uuid: str, index: int) -> list[Finding]:
    """By UUID, because NVML and CUDA number the devices differently."""
    try:
        pynvml.nvmlInit()
        try:
            return list(_check(pynvml.nvmlDeviceGetHandleByUUID(uuid), f"GPU {index}"))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_GpuIsLost:
        return [Finding.fail(f"GPU {index}", "the driver has lost contact with it", _REPORT_IT)]
    except pynvml.NVMLError as error:
        remedy = "Check that nvidia-smi works here. A container needs the driver's `utility` capability."
        return [Finding.warn(f"GPU {index}", f"its health cannot be read: {error}", remedy)]


def _reading(query: Callable[..., Any], *arguments: object) -> Any:
    """None for what this kind of card does not have, such as ECC."""
    try:
        return query(*arguments)
    except pynvml.NVMLError_NotSupported:
        return None


def _check(gpu: object, subject: str) -> Iterator[Finding]:
    memory = _reading(pynvml.nvmlDeviceGetMemoryInfo, gpu)
    problems = list(_problems(gpu, subject))
    if memory and memory.used > _BUSY_SHARE * memory.total:
        detail = f"{memory.used / 2**30:.0f} GiB of its memory is in use"
        problems.append(Finding.warn(subject, detail, "End the processes that nvidia-smi lists on it."))
    name, driver = pynvml.nvmlDeviceGetName(gpu), pynvml.nvmlSystemGetDriverVersion()
    size = f"{memory.total / 2**30:.0f} GiB" if memory else "unified memory"
    yield from problems or [Finding.ok(subject, f"{name}, {size}, driver {driver}")]


def _problems(gpu: object, subject: str) -> Iterator[Finding]:
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := _reading(pynvml.nvmlDeviceGetTotalEccErrors, gpu, *uncorrected):
        yield Finding.fail(subject, f"{errors} uncorrected memory errors since its last reset", _REPORT_IT)
    _, _, pending, failed = _reading(pynvml.nvmlDeviceGetRemappedRows, gpu) or (0, 0, 0, 0)
    if pending or failed:
        state = "could not be replaced" if failed else "wait for a reset"
        yield Finding.fail(subject, f"faulty rows of its memory {state}", _REPORT_IT)
    reasons = _reading(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu) or 0
    if causes := sorted({cause for bit, cause in _SLOWDOWNS.items() if reasons & bit}):
        yield Finding.fail(subject, f"slowed down by {' and '.join(causes)}", _REPORT_IT)
    lanes = _reading(pynvml.nvmlDeviceGetCurrPcieLinkWidth, gpu)
    most = _reading(pynvml.nvmlDeviceGetMaxPcieLinkWidth, gpu)
    if lanes and most and lanes < most:
        remedy = "Saving and offloading will be slower. Have the card's slot checked."
        yield Finding.warn(subject, f"its PCIe link uses {lanes} of {most} lanes", remedy)
