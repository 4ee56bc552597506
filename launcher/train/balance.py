"""Balance a mixture of experts over a step's whole batch, and report how even its load is."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.model.decoder import SparseBlock
from launcher.recipe.layout import ParallelDims


class Balance:
    """The routers' part in one step. For a model without our experts, it does nothing."""

    def __init__(self, blocks: Sequence[nn.Module], dims: ParallelDims, rows: int) -> None:
        """`rows` is the number of sequences that this rank reads."""
        self._blocks = [block for block in blocks if isinstance(block, SparseBlock)]
        self._moe = self._blocks[0].mlp.gate.moe if self._blocks else None
        self._sequences, self._averaged_ranks = rows * dims.batch_ranks, dims.world_size // dims.tp

    def sequence_weight(self, loss_scale: float, device: torch.device) -> Tensor | None:
        """Return what to multiply a sequence's balance loss by. Engines then average over the ranks."""
        if self._moe is None:
            return None
        weight = self._moe.balance_loss * loss_scale * self._averaged_ranks / self._sequences
        return torch.full((), weight, device=device)

    def finish_step(self, is_taken: Tensor) -> Tensor:
        """Add up all ranks' tallies, move the biases unless the step is skipped, and return the sums."""
        if self._moe is None:
            return is_taken.new_empty(0, dtype=torch.float64)
        tallies = torch.stack([block.take_tally() for block in self._blocks])
        dist.all_reduce(tallies)
        if self._moe.bias_rate:
            counts = tallies[:, :-1]
            moves = (counts.sum(1, keepdim=True) - self._moe.experts * counts).sign().float() * is_taken
            for block, move in zip(self._blocks, moves * self._moe.bias_rate, strict=True):
                block.mlp.gate.get_buffer("e_score_correction_bias").add_(move)
        return tallies.flatten()

    def results(self, tallies: Sequence[float]) -> tuple[dict[str, float], list[Sequence[float]]]:
        """Return the metrics, and for each block with experts their numbers of tokens."""
        if self._moe is None:
            return {}, []
        experts = self._moe.experts
        loads = [tallies[start : start + experts] for start in range(0, len(tallies), experts + 1)]
        return {
            "balance_loss": self._moe.balance_loss * sum(tallies[experts :: experts + 1]) / self._sequences,
            "expert_load_max": max(max(load) * experts / sum(load) for load in loads),
        }, loads
