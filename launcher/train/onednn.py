"""fp32 matrix products through oneDNN on AMD CPUs with AVX-512, where torch's default, MKL, is slower.

torch has no switch for that alone. It takes oneDNN when it may round the factors to bf16, and oneDNN does so
only on a CPU with AMX. So on any other the products stay in fp32, which is checked.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_BACKENDS: tuple[Any, ...] = (torch.backends.mkldnn.matmul, torch.backends.cuda.matmul)  # type: ignore[attr-defined]


def prefer_onednn() -> None:
    """Does nothing on other CPUs, or if the process has chosen a precision for its products."""
    # The same switch would allow TF32 in whatever else the process runs on a GPU.
    if is_unset() and _suits_this_cpu() and not torch.cuda.is_available():
        torch.set_float32_matmul_precision("medium")
        if not _keeps_fp32():
            unset()


def is_unset() -> bool:
    return all(backend.fp32_precision == "none" for backend in _BACKENDS)


def unset() -> None:
    torch.set_float32_matmul_precision("highest")
    for backend in _BACKENDS:
        backend.fp32_precision = "none"


def _suits_this_cpu() -> bool:
    with suppress(OSError):
        words = set(Path("/proc/cpuinfo").read_text().split())
        return {"AuthenticAMD", "avx512f"} <= words and "amx_tile" not in words
    return False


def _keeps_fp32() -> bool:
    last_bit = torch.full((512, 512), 1 + 2.0**-23, dtype=torch.float32)
    identity = torch.eye(512, dtype=torch.float32)
    return torch.equal(last_bit @ identity, last_bit) and torch.equal(identity @ last_bit, last_bit)
