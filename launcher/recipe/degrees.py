"""List and check the degrees of tensor, context, expert and pipeline parallelism that a decoder allows."""

import math

from launcher.core.errors import RuledOut, SettingError
from launcher.recipe.experts import MoeShape
from launcher.recipe.sections import Parallel, Train


def tensor_degrees(kv_heads: int, seq_len: int) -> list[int]:
    return divisors(math.gcd(kv_heads, seq_len))


def context_degrees(heads: int, seq_len: int, tensor: int) -> list[int]:
    """List the valid context-parallel degrees. KV heads are repeated as needed, so only query heads count."""
    return divisors(math.gcd(heads // tensor, seq_len // tensor))


def check_degrees(
    parallel: Parallel, seq_len: int, heads: int | None, kv_heads: int | None, layers: int | None
) -> None:
    """Check the tensor, context and pipeline degrees. The counts are None until `model.init_from` is read."""
    if layers:
        _check_stage_count(parallel, layers)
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


def _check_stage_count(parallel: Parallel, layers: int) -> None:
    if parallel.pipeline > layers:
        raise SettingError(
            "parallel.pipeline",
            f"parallel.pipeline is {parallel.pipeline}, but each stage needs a block, and the model has "
            f"{layers}. Use at most {layers}.",
        )
    if (stages := parallel.pipeline * parallel.pipeline_chunks) > layers:
        raise SettingError(
            "parallel.pipeline_chunks",
            f"parallel.pipeline_chunks is {parallel.pipeline_chunks}, which makes {stages} stages. Each "
            f"needs a block, and the model has {layers}. Use at most {layers // parallel.pipeline}.",
        )


def expert_degrees(moe: MoeShape | None, ranks: int) -> list[int]:
    return divisors(math.gcd(moe.experts, ranks)) if moe else [1]


def check_expert_degree(parallel: Parallel, moe: MoeShape | None) -> None:
    if moe is None:
        if parallel.expert > 1:
            raise RuledOut(
                "parallel.expert",
                "parallel.expert splits the experts of model.moe, and this model has none. It cannot split "
                "those of a model.hf or a model.factory. Set it to 1.",
                "model.moe",
                "model.hf",
                "model.factory",
            )
        return
    if moe.experts % parallel.expert:
        raise SettingError(
            "parallel.expert",
            f"parallel.expert is {parallel.expert}, but must divide the {moe.experts} experts. "
            f"Use one of {', '.join(map(str, divisors(moe.experts)))}.",
        )
    # Ranks with unequal parts would compile unlike graphs, whose exchanges might come in another order.
    if (width := moe.shared * moe.ffn) % parallel.tensor:
        raise SettingError(
            "parallel.tensor",
            f"parallel.tensor is {parallel.tensor}, but must divide the shared experts' width, {width}. "
            f"Make model.moe.ffn a multiple of {parallel.tensor}.",
        )


def tensor_conflict(train: Train) -> SettingError | None:
    """Return the error if the recipe's loss cannot run on a vocabulary that is split over ranks."""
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
            f"parallel.tensor is {tensor}, but a node has {node_ranks} ranks, and a tensor group must "
            f"stay within one node. Use one of {', '.join(map(str, divisors(node_ranks)))}.",
        )


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
