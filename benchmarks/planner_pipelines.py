"""Compare the planner's speed with published runs with a pipeline: python -m benchmarks.planner_pipelines

We measured none of them, and fitted nothing to them. benchmarks/data/README.md says where they come from.
"""

import csv
import statistics
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.planner_experts import GPT_OSS_WINDOW
from benchmarks.planner_published import DATA, stated_traits, weighted_quantile
from launcher.plan.coverage import speed_range, uncovered
from launcher.plan.hardware import Hardware, cluster, load_catalogue
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload, workload_of
from launcher.recipe.layout import Layout
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    hardware: Hardware
    as_recipe: Workload
    as_published: Workload
    """The workload with what is known of its trainer."""

    @property
    def source(self) -> str:
        return self.row["id"].split("-")[1] + (", experts" if self.row["experts"] else "")

    def error(self, work: Workload) -> float:
        speed = estimate_speed(work, self.hardware).tokens_per_s_per_gpu
        return speed / float(self.row["tokens_per_s_per_gpu"]) - 1


def recipe_of(row: dict[str, str]) -> Recipe:
    """What is not stated is taken as a micro-batch of 1, no recomputation, and 2 chunks if interleaved."""
    keys = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    model: dict[str, Any] = {key: row[key] or None for key in keys}
    model |= {"tie_embeddings": row["tied"] == "true", "qk_norm": row["model"].startswith("Qwen3")}
    if row["experts"]:
        model["moe"] = {"experts": row["experts"], "active": row["top_k"], "ffn": row["expert_ffn"]}
    chunks = int(row["vp"] or (2 if "interleaved" in row["schedule"] else 1))
    return Recipe.model_validate(
        {
            "output": "unused",
            "model": model,
            "data": {"seq_len": row["seq_len"], "sources": {"any": "builtin:python"}},
            "train": {
                "steps": 1000,
                "micro_batch": row["micro_batch"] or 1,
                "global_batch": row["global_batch"],
                "precision": "fp8" if "fp8" in row["precision"] else "bf16",
                "activation_checkpointing": row["activation_checkpointing"] or "none",
                "compile": row["compile"] != "false",  # Megatron has fused kernels.
            },
            "parallel": {
                "engine": "fsdp",
                "zero_stage": 1,  # In torch's schedules, FSDP2 keeps whole weights and gradients too.
                "tensor": row["tp"],
                "context": row["cp"],
                "expert": row["ep"] or 1,
                "pipeline": row["pp"],
                "pipeline_chunks": min(chunks, int(row["layers"]) // int(row["pp"])),
            },
        }
    )


def load_runs() -> list[Run]:
    catalogue, runs = load_catalogue(), []
    with (DATA / "published_pipelines.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            recipe, hardware = recipe_of(row), cluster(catalogue[row["gpu"]], int(row["gpus"]))
            shape = resolve_shape(recipe.model)
            if "sliding" in row["attention"]:
                shape = replace(shape, sliding_window=GPT_OSS_WINDOW, full_attention_every=2)
            work = workload_of(recipe, Layout.of(recipe, hardware.count), shape, hardware)
            traits = replace(stated_traits(row), even_load=row["routing"] != "real")
            # As planner_published.py takes the same trainers' runs without a pipeline.
            published = replace(work, traits=traits, fused_loss="megatron" in row["framework"])
            runs.append(Run(row, hardware, work, published))
    return runs


def is_in_range(run: Run) -> bool:
    """Whether the run lies in the range that plans of its kind are given, with or without a pipeline."""
    low, high = speed_range(run.as_published, run.hardware)
    return low <= 1 / (1 + run.error(run.as_published)) <= high


def main() -> None:
    runs = load_runs()
    groups = {
        source: [run for run in runs if run.source == source] for source in sorted({r.source for r in runs})
    }
    print("| Source | Runs | Median error | Bias | Worst | As a recipe |\n|---|--:|--:|--:|--:|--:|")
    for name, own in (groups | {"**All of these**": runs}).items():
        errors = [run.error(run.as_published) for run in own]
        as_recipe = statistics.median(abs(run.error(run.as_recipe)) for run in own)
        print(
            f"| {name} | {len(own)} | {statistics.median(map(abs, errors)):.1%} | "
            f"{statistics.median(errors):+.1%} | {max(errors, key=abs):+.0%} | {as_recipe:.1%} |"
        )
    weights = [1 / len(groups[run.source]) for run in runs]
    published, as_recipe = (
        weighted_quantile([abs(run.error(getattr(run, route))) for run in runs], weights, 0.5)
        for route in ("as_published", "as_recipe")
    )
    print(f"\nWeighted by source, the median error is {published:.1%}, or {as_recipe:.1%} as a recipe.")
    covered = [run for run in runs if not uncovered(run.as_published, run.hardware)]
    print(f"Of the {len(covered)} runs that a range covers, {sum(map(is_in_range, covered))} lie in it.")


if __name__ == "__main__":
    main()
