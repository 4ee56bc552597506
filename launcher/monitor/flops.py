"""How fast a device multiplies matrices."""

import time

import torch


def matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float, *, alone: bool = False) -> float:
    """The best rate, in FLOP/s, seen over about that long. `alone`: as if nothing else used the cores."""
    size = 8192 if device.type == "cuda" else 1024
    a, b, out = (torch.full((size, size), 0.01, device=device, dtype=dtype) for _ in range(3))
    fastest_s, deadline = float("inf"), time.perf_counter() + seconds
    for repeat in range(10_000):
        started, thread_s, process_s = time.perf_counter(), time.thread_time(), time.process_time()
        torch.mm(a, b, out=out)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        fastest_s = min(fastest_s, time.perf_counter() - started)
        if alone and device.type == "cpu":
            each_s = (time.process_time() - process_s) / torch.get_num_threads()
            fastest_s = min(fastest_s, max(time.thread_time() - thread_s, each_s) or fastest_s)
        if repeat and time.perf_counter() > deadline:
            break
    return 2 * size**3 / fastest_s
