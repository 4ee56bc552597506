"""Compiling blocks one by one. They share their code, so a deep model compiles as fast as one block."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

log = logging.getLogger(__name__)

# These two passes go by dependencies and not by timings, and keep the collectives in their order, so all
# ranks agree. The other way round, most products are done before a collective starts.
_OVERLAP: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


def can_compile(device: torch.device) -> bool:
    """Try it: a compiler, Python's headers or Triton can each be missing or broken."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        log.warning(
            "torch.compile does not work on this machine, so training runs eagerly and more slowly (%s). "
            "Install a C++ compiler and Python's headers, or set train.compile: false.",
            reason,
        )
        return False
    return True


def compile_blocks(blocks: Sequence[nn.Module], *, whole: bool = True, overlap: bool = False) -> None:
    """Without `whole`, a block may fall into several graphs, as other people's code often must.

    With `overlap`, products that do not depend on one of the block's collectives run beside it.
    """
    options = _OVERLAP if overlap else None
    # `forward` and not the module, so that the engines' hooks stay outside the graph.
    for block in blocks:
        block.forward = torch.compile(block.forward, fullgraph=whole, dynamic=False, options=options)
