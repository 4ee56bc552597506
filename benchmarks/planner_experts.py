"""Compare the planner's speed with published runs with experts: python -m benchmarks.planner_experts

We measured none of them, and fitted nothing to them. benchmarks/data/README.md says where they come from.
"""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.planner_published import STAGES, Run, ratio, read_rows, workload
from launcher.plan.hardware import cluster, load_catalogue
from launcher.plan.workload import Traits, Workload
from launcher.recipe.degrees import expert_degrees

GPT_OSS_WINDOW = 128
Row = dict[str, str]


def nearest_recipe(row: Row, train: dict[str, Any], parallel: dict[str, Any]) -> dict[str, Any]:
    """Latent attention counts as plain. Unless stated, the micro-batch is 1 and nothing is recomputed."""
    keys = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    model: dict[str, Any] = {key: row[key] or None for key in keys}
    model |= {"tie_embeddings": row["tied"] == "true", "qk_norm": row["model"].startswith("Qwen3")}
    if row["experts"]:
        shared = int(row.get("shared_experts", 0))
        model["moe"] = {"experts": row["experts"], "active": row["top_k"], "ffn": row["expert_ffn"]}
        if shared:
            model["moe"] |= {"shared": shared, "dense_layers": row["dense_layers"], "router": "sigmoid"}
    recompute = row["activation_checkpointing"] or "none"
    return {
        "output": "unused",
        "model": model,
        "data": {"seq_len": row["seq_len"], "sources": {"any": "builtin:python"}},
        "train": {
            "steps": 1000,
            "micro_batch": row["micro_batch"] or 1,
            "global_batch": row["global_batch"],
            "precision": "fp8" if "fp8" in row["precision"] else "bf16",
            "activation_checkpointing": "full" if recompute == "on" else recompute,
            **train,
        },
        "parallel": {
            "engine": "fsdp",
            "tensor": row["tp"],
            "context": row["cp"],
            "expert": row["ep"] or 1,
            **parallel,
        },
    }


def runs_of(
    name: str, recipe: Callable[[Row], dict[str, Any]], as_published: Callable[[Row, Workload], Workload]
) -> list[Run]:
    catalogue, runs = load_catalogue(), []
    for row in read_rows(name):
        settings, hardware = recipe(row), cluster(catalogue[row["gpu"]], int(row["gpus"]))
        work = workload(settings, hardware)
        if "sliding" in row["attention"]:
            work = replace(
                work, shape=replace(work.shape, sliding_window=GPT_OSS_WINDOW, full_attention_every=2)
            )
        runs.append(Run(row, settings, hardware, work, as_published(row, work)))
    return runs


def load_runs() -> list[Run]:
    def recipe(row: Row) -> dict[str, Any]:
        has_fused_kernels = "torchtitan" not in row["framework"]
        return nearest_recipe(row, {"compile": has_fused_kernels}, {"zero_stage": STAGES[row["sharding"]]})

    def as_published(row: Row, work: Workload) -> Workload:
        return replace(work, traits=Traits(stock_engine=True, even_load=row["routing"] != "real"))

    return runs_of("experts", recipe, as_published)


def error_of(run: Run) -> float:
    """An expert degree that the source does not state is taken to be the best one."""
    work = run.as_published
    degrees = [work.dims.ep] if run.row["ep"] else expert_degrees(work.shape.moe, run.hardware.count)
    return max(ratio(run, replace(work, dims=replace(work.dims, ep=degree))) for degree in degrees) - 1


def main() -> None:
    groups: dict[str, list[float]] = {}
    for row, error in (found := [(run.row, error_of(run)) for run in load_runs()]):
        name = f"{row['id'].split('-')[1]} | {row['model']} | {row['gpus']} x {row['gpu']} | {row['ep']}"
        groups.setdefault(name, []).append(error)
    print("| Source | Model | GPUs | Expert degree | Errors |\n|---|---|---|--:|---|")
    for name, own in groups.items():
        print(f"| {name} | {', '.join(f'{error:+.0%}' for error in sorted(own))} |")
    median = statistics.median(abs(error) for _, error in found)
    bias = statistics.median(error for _, error in found)
    print(f"\n{len(found)} runs: median error {median:.0%}, bias {bias:+.0%}.")
    low, *_, high = statistics.quantiles((1 / (1 + error) for _, error in found), n=10, method="inclusive")
    print(f"Four in five lie between {low:.2f} and {high:.2f} times the prediction.")


if __name__ == "__main__":
    main()
