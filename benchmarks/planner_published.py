"""Compare the planner with published training runs, by source.

    python benchmarks/planner_published.py          the tables of docs/reference/accuracy.md
    python benchmarks/planner_published.py --rows   every run
    python benchmarks/planner_published.py --fit    fit the constants again, and print them

We measured none of these runs. benchmarks/data/README.md says where they come from.

Four sources (trainy, torchao, colossal, dsexamples) and four models (MPT-13b, MPT-760m, Llama-3-70B,
nanotron-3B) are held out of all fitting. "As a recipe" plans our nearest recipe, which cannot express a GELU
MLP, a compiled plain loss, 16-bit gradients, pure bf16, DDP's small buckets, or an attention kernel older
than FlashAttention-2.
"""

import argparse
import csv
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.plan.calibration import CALIBRATED, Calibration
from launcher.plan.hardware import Gpu, Hardware, cluster, load_catalogue
from launcher.plan.layouts import has_room
from launcher.plan.memory import GIB, estimate_memory
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Traits, Workload, workload_of
from launcher.recipe.layout import Layout
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape

DATA = Path(__file__).with_name("data")
# Chosen before any fitting. Grade B and pure-bf16 runs are never fitted either.
HELD_OUT_SOURCES = {"trainy", "torchao", "colossal", "dsexamples"}
HELD_OUT_MODELS = {"MPT-13b", "MPT-760m", "Llama-3-70B", "nanotron-3B"}

STAGES = {"none": 0, "ddp": 0, "zero1": 1, "zero2": 2, "fsdp_no_reshard": 2, "zero3": 3, "fsdp": 3, "hsdp": 3}
CARDS = {"H100": "H100-SXM", "H800-80GB": "H800"}
LONG_CONTEXT = 16_384
MEMORY_KINDS = {
    "allocated": "peak_bytes",
    "active": "peak_bytes",
    "reserved": "reserved_bytes",
    "nvidia-smi": "required_bytes",
}


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    settings: dict[str, Any]
    """The nearest recipe."""
    hardware: Hardware
    as_recipe: Workload
    as_published: Workload
    """The workload with what the source says about its trainer."""

    @property
    def source(self) -> str:
        return self.row["id"].split("-")[1]

    @property
    def is_scored(self) -> bool:
        """Whether the run is grade A, in mixed precision and, for memory, of a stated kind."""
        stated = self.row.get("peak_kind", "active") in MEMORY_KINDS
        return self.row["notes"].startswith("[A]") and self.row["precision"] != "bf16-pure" and stated

    @property
    def has_our_attention(self) -> bool:
        return self.as_published.traits.flash_attention and not self.as_published.traits.early_flash

    @property
    def is_fitted(self) -> bool:
        held_out = self.source in HELD_OUT_SOURCES or self.row["model"] in HELD_OUT_MODELS
        return self.is_scored and not held_out


def nearest_recipe(row: dict[str, str], gpus: int) -> dict[str, Any]:
    """Express a run as a recipe. A GELU MLP becomes a SwiGLU of equal size, an unstated fraction a half."""
    qwen3 = row["model"].startswith("Qwen3")
    model = {key: int(row[key]) for key in ("layers", "hidden", "heads", "kv_heads", "vocab")}
    model["ffn"] = int(row["ffn"]) * 2 // 3 if row["mlp"] == "gelu" else int(row["ffn"])
    model |= {"tie_embeddings": row["tied"] == "true"} | ({"head_dim": 128, "qk_norm": True} if qwen3 else {})
    tensor, context, micro_batch = int(row["tp"]), int(row["cp"]), int(row["micro_batch"])
    within_node = row["sharding"] == "hsdp" or "within 8 GPUs only" in row["notes"]
    # DeepSpeed's stage 0 is a bare model, as these are. FSDP2 would add a gathered copy.
    deepspeed = "deepspeed" in row["framework"] or row["sharding"] == "none"
    recompute = row["activation_checkpointing"]
    return {
        "output": "unused",
        "model": model,
        "data": {"seq_len": int(row["seq_len"]), "sources": {"any": "builtin:python"}},
        "train": {
            "steps": 1000,
            "micro_batch": micro_batch,
            "global_batch": micro_batch * int(row["grad_accum"] or 1) * gpus // (tensor * context),
            "precision": row["precision"].partition("-")[0],
            "activation_checkpointing": 0.5 if recompute == "fraction" else recompute,
            "compile": row["compile"] == "true",
            "attention": "flash",
            "loss": "fused" if row.get("fused_loss") == "chunked" else "plain",
        },
        "parallel": {
            "engine": "deepspeed" if deepspeed else "fsdp",
            "zero_stage": STAGES[row["sharding"]],
            "shard_size": 8 if within_node else None,
            "tensor": tensor,
            "context": context,
        },
    }


def stated_traits(row: dict[str, str]) -> Traits:
    pure, notes = row["precision"] == "bf16-pure", row["notes"]
    narrow_gradients = pure or any(words in notes for words in ("bf16 grads", "fp16 grads", "mode PURE"))
    # Their configs name the Triton kernel of 2023 for attention, and their default loss is a fused one.
    is_mpt = row["framework"] == "composer-fsdp1"
    return Traits(
        gated_mlp=row["mlp"] != "gelu",
        master_weights=not pure,
        gradient_bytes=2 if narrow_gradients else 4,
        flash_attention="no flash attention" not in notes,
        early_flash=is_mpt,
        bucket_bytes=25 * 2**20 if row["framework"] == "nanotron" else None,  # DDP's default.
        fused_norm=row["framework"] not in ("deepspeed+hf", "torchtune"),
        compiled_loss=is_mpt or row.get("fused_loss") in ("compiled", "fused-ce"),
        stock_engine=True,
    )


def read_rows(name: str) -> list[dict[str, str]]:
    with (DATA / f"published_{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def workload(settings: dict[str, Any], hardware: Hardware) -> Workload:
    recipe = Recipe.model_validate(settings)
    return workload_of(recipe, Layout.of(recipe, hardware.count), resolve_shape(recipe.model), hardware)


def load_runs(name: str) -> list[Run]:
    """Load the published runs, except those on cards that the catalogue lacks."""
    catalogue, runs = load_catalogue(), []
    for row in read_rows(name):
        gpu = catalogue.get(CARDS.get(row["gpu"], row["gpu"]))
        if gpu is None:
            continue
        network_gbit_s = 50 if "4x100 Gb" in row["notes"] else None
        hardware = cluster(gpu, int(row["gpus"] or 8), network_gbit_s=network_gbit_s)
        settings = nearest_recipe(row, hardware.count)
        work = workload(settings, hardware)
        published = replace(work, shape=replace(work.shape, ffn=int(row["ffn"])), traits=stated_traits(row))
        runs.append(Run(row, settings, hardware, work, published))
    return runs


def ratio(run: Run, work: Workload, fit: Calibration = CALIBRATED, gpu: Gpu | None = None) -> float:
    """Divide the predicted figure by the published one. Memory of no stated kind is taken as reserved."""
    if "peak_gib" in run.row:
        kind = MEMORY_KINDS.get(run.row["peak_kind"], "reserved_bytes")
        return float(getattr(estimate_memory(work, fit), kind) / GIB / float(run.row["peak_gib"]))
    hardware = replace(run.hardware, gpu=gpu) if gpu else run.hardware
    return estimate_speed(work, hardware, fit).tokens_per_s_per_gpu / float(run.row["tokens_per_s_per_gpu"])


def source_weights(runs: list[Run]) -> list[float]:
    """Weight every source alike, except that one with under five runs counts in proportion."""
    counts = Counter(run.source for run in runs)
    return [1 / max(counts[run.source], 5) for run in runs]


def weighted_quantile(values: Iterable[float], weights: list[float], share: float) -> float:
    left = share * sum(weights)
    for value, weight in sorted(zip(values, weights, strict=True)):
        if (left := left - weight) <= 1e-9:
            return value
    raise ValueError("There are no values.")


def print_groups(title: str, heading: str, groups: dict[str, list[Run]]) -> None:
    print(f"\n{title}\n")
    print(f"| {heading} | Runs | Held out | Median error | Bias | Worst | As a recipe |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, members in groups.items():
        errors = [ratio(run, run.as_published) - 1 for run in members]
        as_recipe = statistics.median(abs(ratio(run, run.as_recipe) - 1) for run in members)
        print(
            f"| {name} | {len(members)} | {sum(not run.is_fitted for run in members)} "
            f"| {statistics.median(map(abs, errors)):.1%} | {statistics.median(errors):+.1%} "
            f"| {max(errors, key=abs):+.0%} | {as_recipe:.1%} |"
        )


def print_long_contexts(runs: list[Run]) -> None:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if run.is_scored and run.as_recipe.seq_len >= LONG_CONTEXT:
            kernel = "FlashAttention-2" if run.has_our_attention else "Triton kernel of 2023"
            groups.setdefault(f"{kernel}, {run.hardware.gpu.name}", []).append(run)
    print_groups("Long contexts", f"From {LONG_CONTEXT:,} tokens", groups)


def print_table(title: str, runs: list[Run]) -> None:
    scored = [run for run in runs if run.is_scored]
    rest = [run for run in runs if not run.is_scored]
    groups = {
        name: [r for r in scored if r.source == name] for name in dict.fromkeys(r.source for r in scored)
    }
    groups |= {
        "**All of these**": scored,
        "Fitted": [run for run in scored if run.is_fitted],
        "**Held out**": [run for run in scored if not run.is_fitted],
        "Held out, with FlashAttention-2 or later": [
            run for run in scored if not run.is_fitted and run.has_our_attention
        ],
        "Grade B, never fitted": [run for run in rest if run.row["notes"].startswith("[B]")],
        "Grade A in pure bf16, never fitted": [run for run in rest if run.row["notes"].startswith("[A]")],
    }
    print_groups(title, "Grade A, mixed precision", groups)
    ratios, weights = [ratio(run, run.as_published) for run in scored], source_weights(scored)
    median = weighted_quantile((abs(each - 1) for each in ratios), weights, 0.5)
    as_recipe = weighted_quantile((abs(ratio(run, run.as_recipe) - 1) for run in scored), weights, 0.5)
    low, high = (weighted_quantile((1 / each for each in ratios), weights, share) for share in (0.1, 0.9))
    print(
        f"\nWeighted by source, the median error is {median:.1%}, or {as_recipe:.1%} as a recipe. Four runs "
        f"in five lie between {low:.2f} and {high:.2f} times the prediction."
    )


def descend(start: dict[str, float], cost: Callable[[dict[str, float]], float]) -> dict[str, float]:
    """Minimise `cost` by coordinate descent in shrinking relative steps. A share stays below 0.95."""
    best, lowest = start, cost(start)
    for step in (1.3, 1.15, 1.07, 1.03, 1.015) * 4:
        for name in start:
            for factor in (step, 1 / step):
                while not (name.endswith("_share") and best[name] * factor > 0.95):
                    trial = best | {name: best[name] * factor}
                    if (found := cost(trial)) > lowest - 1e-5:
                        break
                    best, lowest = trial, found
    return best


def fit(runs: list[Run], constants: list[str], card_fields: list[str]) -> dict[str, float]:
    """Minimise the mean absolute log error. A card field is `FAMILY.field` or `CARD.field`."""
    runs = [run for run in runs if run.is_fitted]
    weights, cards = source_weights(runs), {run.hardware.gpu.name: run.hardware.gpu for run in runs}
    start = {name: getattr(CALIBRATED, name) for name in constants}
    for name in card_fields:
        owner, field = name.split(".")
        start[name] = next(getattr(gpu, field) for gpu in cards.values() if owner in (gpu.family, gpu.name))

    def fitted_card(gpu: Gpu, values: dict[str, float]) -> Gpu:
        for owner in (gpu.family, gpu.name):
            own = {name.split(".")[1]: values[name] for name in card_fields if name.split(".")[0] == owner}
            gpu = gpu.model_copy(update=own)
        return gpu

    def cost(values: dict[str, float]) -> float:
        trial = replace(CALIBRATED, **{name: values[name] for name in constants})
        gpus = {name: fitted_card(gpu, values) for name, gpu in cards.items()}
        logs = (math.log(ratio(run, run.as_published, trial, gpus[run.hardware.gpu.name])) for run in runs)
        # Rounded off near zero, where a sharp corner would stall the descent.
        errors = (math.hypot(log, 0.03) for log in logs)
        return sum(error * weight for error, weight in zip(errors, weights, strict=True)) / sum(weights)

    return descend(start, cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", action="store_true", help="print every run")
    parser.add_argument("--fit", action="store_true", help="fit the constants and print them")
    options = parser.parse_args()
    memory, speed = load_runs("memory"), load_runs("throughput")
    failed = [run for run in memory if run.row["peak_kind"] == "oom"]
    memory = [run for run in memory if run.row["peak_kind"] != "oom"]
    if options.fit:
        slack = ["fragmentation", "idle_block_sets", "stranded_share"]
        rates = [name for name in vars(CALIBRATED) if name not in slack]
        cards = [f"{owner}.sustained_share" for owner in ("ampere", "hopper", "H100-96GB-HBM2e")]
        cards.append("H100-96GB-HBM2e.attention_share")  # Its peak is unpublished.
        for name, value in (fit(memory, slack, []) | fit(speed, rates, cards)).items():
            print(f"{name} = {value:.3g}")
    elif options.rows:
        for run in memory + speed:
            role = "fitted" if run.is_fitted else "held out" if run.is_scored else "not scored"
            errors = (f"{ratio(run, work) - 1:+7.1%}" for work in (run.as_published, run.as_recipe))
            print(f"{run.row['id']:18} {run.row['model'][:20]:20} {run.hardware!s:22} {role:10}", *errors)
    else:
        print_table("Peak memory", memory)
        fitting = [run for run in failed if has_room(estimate_memory(run.as_recipe), run.hardware)]
        print(f"\nOf {len(failed)} runs that ran out of memory, {len(fitting)} are said to fit.")
        ran = [run for run in memory if run.is_scored]
        refused = [run for run in ran if not has_room(estimate_memory(run.as_published), run.hardware)]
        print(f"Of the {len(ran)} that ran, {len(refused)} are said not to.")
        print_table("Tokens per second", speed)
        print_long_contexts(speed)


if __name__ == "__main__":
    main()
