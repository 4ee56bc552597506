"""Read and write expert_loads.json: how many tokens each expert got in a run's latest steps."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

EXPERT_LOADS = "expert_loads.json"
_STARVED = 0.1
"""An expert with less than this share of an even load learns next to nothing."""
_LEAST_EVEN_LOAD = 20
"""With fewer tokens for each expert, chance alone would starve some."""


class ExpertLoads(BaseModel):
    first_step: int
    last_step: int
    first_layer: NonNegativeInt
    tokens: list[list[NonNegativeInt]] = Field(min_length=1)
    """For each block from `first_layer` on, and each of its experts."""

    @property
    def over_mean(self) -> NDArray[np.float64]:
        tokens = np.array(self.tokens, dtype=np.float64)
        relative: NDArray[np.float64] = tokens * tokens.shape[1] / tokens.sum(1, keepdims=True).clip(min=1)
        return relative

    def collapsed(self, active: int) -> Iterator[tuple[int, int]]:
        """Yield each block that starves half of the experts that it can do without, and their number."""
        if np.mean(self.tokens) < _LEAST_EVEN_LOAD:
            return
        for layer, loads in enumerate(self.over_mean, start=self.first_layer):
            if (starved := int((loads < _STARVED).sum())) and 2 * starved >= len(loads) - active:
                yield layer, starved


def read_expert_loads(run: Path, last_step: float) -> ExpertLoads | None:
    """Loads of steps beyond `last_step` were rolled back, and are left out."""
    with suppress(OSError, ValueError):
        loads = ExpertLoads.model_validate_json((run / EXPERT_LOADS).read_bytes())
        return loads if loads.over_mean.size and loads.last_step <= last_step else None
    return None
