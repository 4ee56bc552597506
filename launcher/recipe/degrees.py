"""Which degrees of tensor and context parallelism a model and its sequences allow."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from launcher.errors import SettingError

if TYPE_CHECKING:
    from launcher.recipe.schema import Recipe, Train


def tensor_degrees(kv_heads: int, seq_len: int) -> list[int]:
    return divisors(math.gcd(kv_heads, seq_len))


def context_degrees(heads: int, seq_len: int, tensor: int) -> list[int]:
    """Key heads are repeated as needed, so only the query heads count."""
    return divisors(math.gcd(heads // tensor, seq_len // tensor))


def check_degrees(recipe: Recipe, heads: int | None, kv_heads: int | None) -> None:
    """The heads are None while they are yet to come from `model.init_from`."""
    parallel, seq_len = recipe.parallel, recipe.data.seq_len
    if parallel.tensor == parallel.context == 1:
        return
    key = "parallel.tensor" if parallel.tensor > 1 else "parallel.context"
    if recipe.model.is_foreign or recipe.distill:
        lacking = "distill" if recipe.distill else "model.hf" if recipe.model.hf else "model.factory"
        raise SettingError(
            key, f"{key} works for the built-in decoder alone, and not with {lacking}. Set it to 1."
        )
    if heads is None or kv_heads is None:
        return
    if parallel.tensor not in (allowed := tensor_degrees(kv_heads, seq_len)):
        raise SettingError(
            "parallel.tensor",
            f"parallel.tensor is {parallel.tensor}, but must divide the {kv_heads} key and value heads and "
            f"data.seq_len, {seq_len}. Use one of {', '.join(map(str, allowed))}.",
        )
    if parallel.context not in (allowed := context_degrees(heads, seq_len, parallel.tensor)):
        times = f" times parallel.tensor, {parallel.tensor}," if parallel.tensor > 1 else ""
        raise SettingError(
            "parallel.context",
            f"parallel.context is {parallel.context}, but that{times} must divide the {heads} heads and "
            f"data.seq_len, {seq_len}. Use one of {', '.join(map(str, allowed))}.",
        )


def check_loss(recipe: Recipe) -> None:
    """For training alone: other people's runs of this kind can be planned."""
    if recipe.parallel.tensor > 1 and (conflict := tensor_conflict(recipe.train)):
        raise conflict


def tensor_conflict(train: Train) -> SettingError | None:
    """Why the recipe's loss cannot run on a split vocabulary, if it cannot."""
    problem = "but with parallel.tensor no rank has whole logits"
    if train.loss == "plain":
        return SettingError("train.loss", f"train.loss is plain, {problem}. Use fused.")
    if train.kernels == "triton" and train.compile:
        return SettingError(
            "train.kernels",
            f"train.kernels is triton, which in a compiled run computes only the loss, {problem}. Use torch.",
        )
    return None


def check_within_node(tensor: int, node_ranks: int) -> None:
    if node_ranks % tensor:
        raise SettingError(
            "parallel.tensor",
            f"parallel.tensor is {tensor}, but a node has {node_ranks} ranks, and a tensor group talks "
            f"too much to span nodes. Use one of {', '.join(map(str, divisors(node_ranks)))}.",
        )


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
