"""Our trainer beside Hugging Face Trainer and litgpt, on the same model, batch and device.

    python -m benchmarks.throughput
    python -m benchmarks.throughput --shape 32k --shape 50k --shape 128k
    python -m benchmarks.throughput --ranks 2
    python -m benchmarks.throughput --shape moe-8k --shape moe-50k
    python -m benchmarks.throughput --shape 1b --shape 125m       # for a GPU

Each contender runs in fresh processes. Its first steps compile, and are watched for the peak of live
tensors; the later ones give the speed and the resident memory. Ours runs through its real entry point, so
its figures include data loading, logging and the buffer for checkpoints. On a CPU they take turns.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import Contender
from launcher.recipe.load import load_recipe
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape

RECIPE = Path(__file__).with_name("throughput.yaml")

# layers, hidden, heads, kv_heads, ffn, vocab, tied; seq_len, batch; precision
SHAPES = {
    "tiny": (1, 32, 2, 1, 64, 512, True, 32, 2, "fp32"),
    "32k": (4, 512, 8, 8, 1408, 32_000, False, 256, 8, "fp32"),
    "50k": (5, 448, 7, 7, 1216, 50_304, True, 512, 4, "fp32"),
    "128k": (4, 192, 3, 1, 512, 128_256, True, 1024, 2, "fp32"),
    "moe-8k": (4, 512, 8, 2, 1536, 8192, False, 512, 4, "fp32"),
    "moe-50k": (4, 512, 8, 2, 1536, 50_304, False, 512, 4, "fp32"),
    "125m": (12, 768, 12, 12, 2048, 49_152, True, 1024, 32, "bf16"),
    "1b": (22, 2048, 32, 4, 5632, 32_000, False, 4096, 4, "bf16"),
}
_KEYS = [
    f"model.{key}" for key in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "tie_embeddings")
]
_KEYS += ["data.seq_len", "train.global_batch", "train.precision"]
# Those of Qwen3-30B-A3B, at a quarter of its width and with half as many.
EXPERTS = {"model.qk_norm": True, "model.moe.experts": 64, "model.moe.active": 8, "model.moe.ffn": 192}


def _on(engine: str, stage: int) -> list[str]:
    return [f"parallel.engine={engine}", f"parallel.zero_stage={stage}"]


# The peer, or None for ours, and its overrides.
ALONE = {
    "pretrain, DeepSpeed stage 0": (None, _on("deepspeed", 0)),
    "pretrain, FSDP2 stage 3": (None, _on("fsdp", 3)),
    "Trainer, eager": ("trainer", ["train.compile=false"]),
    "Trainer, compiled": ("trainer", []),
    "litgpt": ("litgpt", []),
}
WITH_EXPERTS = {
    **{name: each for name, each in ALONE.items() if each[0] is None},
    "Trainer, eager, a loop over experts": ("trainer-loop", ["train.compile=false"]),
    "Trainer, eager, grouped products": ("trainer", ["train.compile=false"]),
    "Trainer, compiled, grouped products": ("trainer", []),
}
SHARDED = {
    "pretrain, DeepSpeed stage 3": (None, _on("deepspeed", 3)),
    "Trainer, DeepSpeed stage 3": ("trainer-deepspeed", [*_on("deepspeed", 3), "train.compile=false"]),
    "pretrain, FSDP2 stage 3": (None, _on("fsdp", 3)),
    "Trainer, FSDP2 stage 3": ("trainer-fsdp", [*_on("fsdp", 3), "train.compile=false"]),
    "pretrain, FSDP2 stage 0": (None, _on("fsdp", 0)),
    "Trainer, DDP": ("trainer", ["train.compile=false"]),
}


def contender(peer: str | None, overrides: list[str], run: Path, ranks: int) -> Contender:
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command += ["-m", "benchmarks.peers", peer] if peer else ["-m", "launcher.run"]
    command += [f"--recipe={RECIPE}", *(f"--set={each}" for each in (*overrides, f"output={run}"))]
    # Alone, Trainer would spread over every GPU that it sees.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": visible} if peer and ranks == 1 else {})
    return Contender(command, env, run, load_recipe(RECIPE, overrides).recipe.train.steps)


def race(contenders: dict[str, Contender], steps_in_a_turn: int, between_turns: Callable[[], None]) -> None:
    try:
        for name, each in contenders.items():
            print(f"Warming up {name}", file=sys.stderr)
            each.take_turn()
        while left := [each for each in contenders.values() if not each.has_ended]:
            for each in left:
                each.take_turn(steps_in_a_turn)
                between_turns()
    finally:
        for each in contenders.values():
            each.kill()


def result_of(ended: Contender) -> dict[str, Any]:
    if not (times := ended.step_times()):
        lines = ended.output.read_text().strip().splitlines() or ["no output"]
        print(*lines[-40:], sep="\n", file=sys.stderr)
        errors = (line for line in lines if re.search("Error: |does not run", line))
        return {"failed": next(errors, lines[-1])}
    return {
        "step_s": statistics.median(times),
        "tensor_bytes": json.loads((ended.run / "summary.json").read_text())["peak_tensor_bytes"],
        "resident_bytes": ended.resident_bytes,
    }


def shape_overrides(shape_name: str, ranks: int) -> list[str]:
    settings = dict(zip(_KEYS, SHAPES[shape_name], strict=True))
    settings |= EXPERTS if shape_name.startswith("moe") else {}
    # Left to itself ours might accumulate, and so need less memory for a reason that any trainer has.
    settings["train.micro_batch"] = settings["train.global_batch"] // ranks
    return [f"{key}={value}" for key, value in settings.items()]


def random_data(recipe: Recipe, folder: str) -> list[str]:
    """Writes a run's worth of tokens, and returns the overrides that name them."""
    count = recipe.train.steps * recipe.train.global_batch * recipe.data.seq_len + 1
    tokens = np.random.default_rng(0).integers(recipe.model.vocab, size=count)
    np.save(f"{folder}/tokens.npy", tokens.astype(np.uint32))
    return [f"data.sources.random.path={folder}/tokens.npy", f"data.cache={folder}/cache"]


def run_contenders(
    overrides: list[str], ranks: int, only: str, *, on_gpu: bool, between_turns: Callable[[], None]
) -> dict[str, dict[str, Any]]:
    recipe, contenders, skipped = load_recipe(RECIPE, overrides).recipe, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*overrides, *random_data(recipe, folder)]
        alone = WITH_EXPERTS if recipe.model.moe else ALONE
        for number, (name, (peer, own)) in enumerate((alone if ranks == 1 else SHARDED).items()):
            if not re.search(only, name):
                continue
            if peer == "litgpt" and importlib.util.find_spec("litgpt") is None:
                skipped[name] = {"skipped": "litgpt is not installed"}
            else:
                contenders[name] = contender(peer, [*overrides, *own], Path(folder, str(number)), ranks)
        if on_gpu:  # It has memory for one at a time.
            for name, each in contenders.items():
                race({name: each}, recipe.train.steps, lambda: None)
        else:
            race(contenders, 1, between_turns)
        return {name: result_of(each) for name, each in contenders.items()} | skipped


def speeds(recipe: Recipe, step_s: float, matmul_rate: float, rated: float | None) -> dict[str, Any]:
    """Both rates are in FLOP/s, over all ranks."""
    shape, seq_len = resolve_shape(recipe.model), recipe.data.seq_len
    tokens_per_s = recipe.train.global_batch * seq_len / step_s
    causal_flops = tokens_per_s * shape.flops_per_token(seq_len, attention_share=0.5)
    return {
        "tokens_per_s": tokens_per_s,
        "share_of_matmul_rate": causal_flops / matmul_rate,
        "mfu": tokens_per_s * shape.flops_per_token(seq_len) / rated if rated else None,
    }


def compare(shape_name: str, overrides: list[str], ranks: int = 1, only: str = "") -> dict[str, Any]:
    import torch

    from launcher.engines.base import DTYPES
    from launcher.monitor.device import matmul_flops
    from launcher.plan.hardware import device_peak_flops
    from launcher.train.device import prefer_onednn

    overrides = [*shape_overrides(shape_name, ranks), *overrides]
    recipe = load_recipe(RECIPE, overrides).recipe
    on_gpu, precision = torch.cuda.is_available() and recipe.train.device != "cpu", recipe.train.precision
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), DTYPES[precision]
    rates: list[float] = []

    def time_products() -> None:
        rates.extend(matmul_flops(device, dtype, seconds=0) * (ranks if on_gpu else 1) for _ in range(10))

    if not on_gpu:
        prefer_onednn()
    results = run_contenders(overrides, ranks, only, on_gpu=on_gpu, between_turns=time_products)
    time_products()
    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    rated = device_peak_flops(where, precision) if on_gpu else None
    for result in (each for each in results.values() if "step_s" in each):
        result |= speeds(recipe, result["step_s"], max(rates), rated and rated * ranks)
    parameters = resolve_shape(recipe.model).parameter_count
    return {
        "title": f"{shape_name}: {parameters:,} parameters, {precision}, {ranks} rank(s), {where}",
        "matmul_flops": max(rates),
        "median_matmul_flops": statistics.median(rates),
        "contenders": results,
    }


def show(comparison: dict[str, Any]) -> None:
    best, median = (comparison[key] / 1e9 for key in ("matmul_flops", "median_matmul_flops"))
    print(f"\n{comparison['title']}, matmul rate {best:,.0f} GFLOP/s (median {median:,.0f})\n")
    print("| | Tokens/s | Of the matmul rate | Tensors, MiB | Process, MiB |\n|---|--:|--:|--:|--:|")
    for name, result in comparison["contenders"].items():
        if "step_s" not in result:
            print(f"| {name} | {result.get('skipped') or result['failed']} | | | |")
            continue
        sizes = (
            f"{result[key] / 2**20:,.0f}" if result[key] else "" for key in ("tensor_bytes", "resident_bytes")
        )
        share = f"{result['share_of_matmul_rate']:.0%}" + (
            f", MFU {result['mfu']:.0%}" if result["mfu"] else ""
        )
        print(f"| {name} | {result['tokens_per_s']:,.0f} | {share} | {' | '.join(sizes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: 50k")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override the recipe")
    parser.add_argument("--only", default="", help="run the contenders whose name matches this pattern")
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or suspended contenders would stay behind.
    for shape in flags.shape or ["50k"]:
        show(compare(shape, flags.set, flags.ranks, flags.only))


if __name__ == "__main__":
    main()
