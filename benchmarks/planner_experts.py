"""Compare the planner's speed with published runs with experts: python -m benchmarks.planner_experts

We measured none of them, and fitted nothing to them. benchmarks/data/README.md says where they come from.
"""

import csv
import statistics
from dataclasses import replace

from benchmarks.planner_published import DATA, STAGES
from launcher.plan.hardware import cluster, load_catalogue
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Traits, workload_of
from launcher.recipe.layout import Layout
from launcher.recipe.schema import Recipe, expert_degrees
from launcher.recipe.shape import resolve_shape

GPT_OSS_WINDOW = 128


def recipe_of(row: dict[str, str]) -> Recipe:
    """Latent attention counts as plain attention, and recomputation that is not stated as none."""
    shared = int(row["shared_experts"])
    moe = {"experts": row["experts"], "active": row["top_k"], "ffn": row["expert_ffn"], "shared": shared}
    moe |= {"dense_layers": row["dense_layers"], "router": "sigmoid" if shared else "softmax"}
    model = {
        key: row[key] or None for key in ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    }
    recompute = {"": "none", "on": "full"}.get(mode := row["activation_checkpointing"], mode)
    return Recipe.model_validate(
        {
            "output": "unused",
            "model": model | {"moe": moe, "qk_norm": row["model"].startswith("Qwen3")},
            "data": {"seq_len": row["seq_len"], "sources": {"any": "builtin:python"}},
            "train": {
                "steps": 1000,
                "micro_batch": row["micro_batch"],
                "global_batch": row["global_batch"],
                "precision": "fp8" if "fp8" in row["precision"] else "bf16",
                "activation_checkpointing": recompute,
                "compile": "torchtitan" not in row["framework"],  # The others have fused kernels.
            },
            "parallel": {
                "engine": "fsdp",
                "zero_stage": STAGES[row["sharding"]],
                "expert": row["ep"] or 1,
            },
        }
    )


def errors() -> list[tuple[dict[str, str], float]]:
    """Return each run with the predicted speed over the published one, less one."""
    catalogue, found = load_catalogue(), []
    with (DATA / "published_experts.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            recipe, hardware = recipe_of(row), cluster(catalogue[row["gpu"]], int(row["gpus"]))
            shape = resolve_shape(recipe.model)
            if "sliding" in row["attention"]:
                shape = replace(shape, sliding_window=GPT_OSS_WINDOW, full_attention_every=2)
            work = workload_of(recipe, Layout.of(recipe, hardware.count), shape, hardware)
            work = replace(work, traits=Traits(stock_engine=True, even_load=row["routing"] != "real"))
            # A degree that the source does not state is taken to be the best one.
            degrees = [work.dims.ep] if row["ep"] else expert_degrees(shape.moe, hardware.count)
            works = (replace(work, dims=replace(work.dims, ep=degree)) for degree in degrees)
            speed = max(estimate_speed(each, hardware).tokens_per_s_per_gpu for each in works)
            found.append((row, speed / float(row["tokens_per_s_per_gpu"]) - 1))
    return found


def main() -> None:
    groups: dict[str, list[float]] = {}
    for row, error in (found := errors()):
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
