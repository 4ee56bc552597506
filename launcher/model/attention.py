"""Which of torch's attention kernels is the fastest here. That depends on card, release and shape."""

import logging
import time
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher.model.decoder import Mix

log = logging.getLogger(__name__)

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_CLEARLY_FASTER = 0.95
"""Noise must not make each start choose anew, and so round differently."""
_REPEATS = 3


def prepare_to_prefer(name: str | None, device: torch.device) -> None:
    # On recent cards, a process's first attention call replaces any order with torch's own.
    x = torch.zeros(
        1, 1, 8, 64, dtype=torch.float16 if device.type == "cuda" else torch.float32, device=device
    )
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    # A compiled graph keeps the kernel that it was traced with, and torch's caches do not know.
    torch.compiler.config.cache_key_tag += name or ""


def preferring(name: str | None) -> AbstractContextManager[object]:
    """The others stay allowed, for a call that the preferred kernel cannot take."""
    if name is None:
        return nullcontext()
    return sdpa_kernel(
        [BACKENDS[name], *(BACKENDS[other] for other in BACKENDS if other != name)], set_priority=True
    )


def time_backends(
    names: Iterable[str],
    size: tuple[int, int, int, int],
    kv_heads: int,
    dropout: float,
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, float]:
    """Seconds for a forward and a backward pass of queries of `size`, by each backend that can run them."""
    batch, seq_len, _, width = size
    sizes = (size, *[(batch, seq_len, kv_heads, width)] * 2)
    inputs = [torch.full(each, 0.1, dtype=dtype, device=device, requires_grad=True) for each in sizes]
    mix, seconds = Mix(dropout), {}

    def once() -> float:
        started = time.perf_counter()
        mixed = mix(*inputs, None)
        torch.autograd.grad(mixed, inputs, mixed.detach())
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    for name in names:
        # torch warns of each reason why a kernel does not apply, and then raises.
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError), sdpa_kernel(BACKENDS[name]):
            seconds[name] = min(once() for _ in range(_REPEATS))
    return seconds


def fastest(seconds: dict[str, float]) -> str | None:
    """Of those about as fast, the one that is listed first."""
    best = min(seconds.values(), default=0)
    log.debug("Attention's kernels take %s seconds.", seconds)
    return next((name for name, own in seconds.items() if own * _CLEARLY_FASTER <= best), None)
