"""Balance a mixture of experts over a step's whole batch, and report how even its load is."""

import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from launcher.checkpoint.manifest import RunState
from launcher.core import files
from launcher.core.errors import PretrainError
from launcher.model.decoder import Decoder, SparseBlock
from launcher.monitor.expert_loads import EXPERT_LOADS, ExpertLoads
from launcher.recipe.experts import MoeShape
from launcher.recipe.layout import ParallelDims
from launcher.train.callbacks import Callback, StepResult

log = logging.getLogger(__name__)

_WINDOW_STEPS = 100


class Balance:
    """The routers' part in one step. For a model without our experts, it does nothing."""

    def __init__(self, model: nn.Module, dims: ParallelDims, rows: int) -> None:
        """`rows` is the number of sequences that this rank reads."""
        self._moe, self._blocks = None, []
        if isinstance(model, Decoder):
            self._moe, self._blocks = model.shape.moe, [model.layers[n] for n in model.shape.sparse_layers]
        self._sequences, self._averaged_ranks = rows * dims.batch_ranks, dims.stage_size // dims.tp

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
        none = is_taken.new_zeros(self._moe.experts + 1, dtype=torch.float64)  # For another stage's block.
        tallies = torch.stack(
            [each.take_tally() if isinstance(each, SparseBlock) else none for each in self._blocks]
        )
        dist.all_reduce(tallies)
        if self._moe.bias_rate:
            counts = tallies[:, :-1]
            moves = (counts.sum(1, keepdim=True) - self._moe.experts * counts).sign().float() * is_taken
            for block, move in zip(self._blocks, moves * self._moe.bias_rate, strict=True):
                if isinstance(block, SparseBlock):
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
            "expert_load_max": max(map(_fullest, loads)),
        }, loads


def load_by_block(moe: MoeShape, loads: Sequence[Sequence[float]]) -> dict[str, float]:
    by_layer = enumerate(loads, start=moe.dense_layers)
    return {f"expert_load_max/layers.{layer}": _fullest(load) for layer, load in by_layer}


def _fullest(load: Sequence[float]) -> float:
    return max(load) * len(load) / (sum(load) or 1)


class LoadWatch(Callback):
    """Records the latest steps' loads for the report, and warns once of each collapsed block."""

    def __init__(self, run: Path, moe: MoeShape) -> None:
        self._path, self._moe = run / EXPERT_LOADS, moe
        self._latest: deque[NDArray[np.int64]] = deque(maxlen=_WINDOW_STEPS)
        self._step = 0
        self._collapsed: set[int] = set()

    def on_step_end(self, state: RunState, result: StepResult) -> bool:
        if state.position.step != self._step + 1:  # A rollback.
            self._latest.clear()
        self._step = state.position.step
        self._latest.append(np.array(result.expert_loads, np.int64))
        if self._step % _WINDOW_STEPS == 0:
            self._report()
        return False

    def close(self) -> None:
        if self._latest:
            self._report()

    def _report(self) -> None:
        moe, first, last = self._moe, self._step + 1 - len(self._latest), self._step
        tokens = np.sum(self._latest, axis=0).tolist()
        loads = ExpertLoads(first_step=first, last_step=last, first_layer=moe.dense_layers, tokens=tokens)
        for layer, starved in loads.collapsed(moe.active):
            if layer not in self._collapsed:
                self._collapsed.add(layer)
                log.warning(
                    "The router of layers.%d has collapsed: in steps %d to %d, %d of its %d experts got "
                    "under a tenth of an even load. If that lasts, raise model.moe.%s, or warm up longer.",
                    *(layer, first, last, starved, moe.experts),
                    "balance_loss" if moe.router == "softmax" else "bias_rate",
                )
        try:
            files.check_ours(self._path, files.EXPERT_LOADS)
            files.replace(self._path, loads.model_dump_json())
        except PretrainError as error:  # A picture is no reason to stop training.
            log.warning("The experts' loads were not recorded. %s", error)
