"""Each fused operation, forward and backward, beside eager PyTorch, torch.compile, and Liger if installed.

    python -m benchmarks.kernels [--only distillation] [--tokens N --hidden N --vocab N]

Memory is the peak of tensors that the operation allocates: its inputs are left out, their gradients not.
"""

import argparse
import importlib.util
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.model.decoder import rotate, swiglu
from launcher.monitor.device import PeakMemory
from pretrain_kernels.cross_entropy import linear_cross_entropy
from pretrain_kernels.distillation import Blend, linear_distillation

Ways = dict[str, Callable[..., Tensor]]
SIZES = {"cpu": (2048, 256, 128_256), "cuda": (16_384, 2048, 128_256)}
"""Tokens, hidden width and vocabulary. The teacher is twice as wide."""


def operations(
    tokens: int, hidden: int, vocab: int, device: torch.device
) -> Iterator[tuple[str, list[Tensor], Ways]]:
    on_gpu, half = device.type == "cuda", 32

    def random(*size: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(size, device=device)).to(torch.bfloat16 if on_gpu else torch.float32)

    targets, blend = torch.randint(vocab, (tokens,), device=device), Blend(0.5, 2.0, vocab)
    student = [random(tokens, hidden), random(vocab, hidden, scale=hidden**-0.5)]
    teacher = [random(tokens, 2 * hidden), random(vocab, 2 * hidden, scale=(2 * hidden) ** -0.5)]
    angles = torch.rand(tokens, 1, half, device=device)
    tables = {"cos": angles.cos(), "sin": angles.sin()}

    def entropy(x: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy((x @ weight.T).float(), targets)

    def distil(x: Tensor, weight: Tensor) -> Tensor:
        """The loss alone, as one would write it. The fused one also gives its statistics."""
        logits, t = (x @ weight.T).float(), blend.temperature
        taught = ((teacher[0] @ teacher[1].T).float() / t).log_softmax(1)
        kl = F.kl_div((logits / t).log_softmax(1), taught, reduction="batchmean", log_target=True)
        return (1 - blend.alpha) * F.cross_entropy(logits, targets) + blend.alpha * t * t * kl

    def fused(backend: Any) -> Ways:
        return {
            "cross-entropy": lambda x, w: linear_cross_entropy(x, w, targets, 1 / tokens, backend=backend),
            "distillation": lambda x, w: linear_distillation(
                x, w, *teacher, targets, blend, 1 / tokens, backend=backend
            )[0],
        }

    eager = {
        "cross-entropy": (student, entropy),
        "distillation": (student, distil),
        "rms_norm": ([random(tokens, hidden), random(hidden)], lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)),
        "rope": ([random(1, tokens, max(hidden // (2 * half), 1), 2 * half)], partial(rotate, **tables)),
        "swiglu": ([random(tokens, 3 * hidden), random(tokens, 3 * hidden)], swiglu),
    }
    others = {"fused": fused("compiled")}
    if on_gpu:
        others["Triton"] = fused("triton") | _triton(tables)
        if importlib.util.find_spec("liger_kernel"):
            others["Liger"] = _liger(targets, tables)
    for name, (inputs, plain) in eager.items():
        ways = {"eager": plain, "compiled": torch.compile(plain)}
        yield name, inputs, ways | {backend: each[name] for backend, each in others.items() if name in each}


def _triton(tables: dict[str, Tensor]) -> Ways:
    from pretrain_kernels.triton.blocks import rms_norm, rope, swiglu

    return {"rms_norm": partial(rms_norm, eps=1e-5), "rope": partial(rope, **tables), "swiglu": swiglu}


def _liger(targets: Tensor, tables: dict[str, Tensor]) -> Ways:
    from liger_kernel.transformers import functional as liger

    cos, sin = (table.transpose(0, 1).repeat(1, 1, 2) for table in tables.values())

    def rope(x: Tensor) -> Tensor:
        # It rotates queries and keys in one call, so it gets half of the heads as each.
        return liger.liger_rope(*x.transpose(1, 2).chunk(2, dim=1), cos, sin)[0]

    return {
        "cross-entropy": lambda x, weight: liger.liger_fused_linear_cross_entropy(x, weight, targets),
        "rms_norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-5),
        "rope": rope,
        "swiglu": liger.liger_swiglu,
    }


def measure(function: Callable[..., Tensor], inputs: list[Tensor], repeats: int) -> dict[str, float]:
    device, inputs = inputs[0].device, [each.detach().requires_grad_() for each in inputs]

    def once() -> float:
        started = time.perf_counter()
        out = function(*inputs)
        torch.autograd.grad(out, inputs, out.detach())
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    once()
    memory, before = PeakMemory(device, track_on_cpu=True), 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with memory.watching():
        once()
    return {"seconds": statistics.median(once() for _ in range(repeats)), "bytes": memory.peak_bytes - before}


def compare(
    device: torch.device, sizes: tuple[int, int, int], only: str = "", ways_only: str = ""
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, inputs, ways in operations(*sizes, device):
        for backend, function in ways.items():
            if re.search(only, name) and re.search(ways_only, backend):
                try:
                    found: dict[str, Any] = measure(function, inputs, 10 if device.type == "cuda" else 3)
                except Exception as error:  # One way's failure, such as running out of memory, is a result.
                    found = {"failed": f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"}
                results.setdefault(name, {})[backend] = found
    return results


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in zip(("--tokens", "--hidden", "--vocab"), SIZES[device.type], strict=True):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--only", default="", help="the operations whose name matches this pattern")
    parser.add_argument("--ways", default="", help="likewise, such as 'eager|fused'")
    flags = parser.parse_args()
    print("| Operation | Way | ms | MiB |\n|---|---|--:|--:|")
    for name, ways in compare(
        device, (flags.tokens, flags.hidden, flags.vocab), flags.only, flags.ways
    ).items():
        for backend, found in ways.items():
            cells = found.get("failed") or f"{found['seconds'] * 1000:,.1f} | {found['bytes'] / 2**20:,.0f}"
            print(f"| {name} | {backend} | {cells} |")


if __name__ == "__main__":
    main()
