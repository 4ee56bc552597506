"""Cut a pipeline's workload into those of its ranks and stages, to which the other formulas apply.

Here a rank is a place in the pipeline. The `stage_size` GPUs that share one are alike.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from launcher.plan.workload import Part, Workload, matrix_count
from launcher.recipe.pipeline import stage_layers
from launcher.recipe.shape import ModelShape


def rank_work(work: Workload, rank: int) -> Workload:
    """Return the work of one rank, as a model that has only its blocks."""
    if work.dims.pp == 1:
        return work
    shape, part = _parts(work.shape, work.seq_len, work.dims.pp, work.dims.chunks)[rank]
    own = replace(work, shape=shape, part=part)
    return replace(own, moments=2 - matrix_count(shape) / own.sizes.total) if work.muon else own


def distinct_ranks(work: Workload) -> dict[int, int]:
    """Count each set of alike ranks, by its first, which has the most micro-batches in flight."""
    return _distinct_ranks(work.shape, work.seq_len, work.dims.pp, work.dims.chunks)


def stage_works(work: Workload) -> list[Workload]:
    """Cut a rank's work into that of each of its stages."""
    part, stages = work.part, []
    assert part
    for start, stop in itertools.pairwise([0, *itertools.accumulate(part.stage_blocks)]):
        mode = work.activation_checkpointing
        if not isinstance(mode, str):  # The share is of the rank's blocks, from its first on.
            mode = len(range(start, min(stop, work.recomputed_blocks))) / (stop - start)
        own = Part(
            rank=0,  # Only a rank's schedule depends on it, and alike stages should be equal.
            stage_blocks=(stop - start,),
            has_embedding=part.has_embedding and start == 0,
            has_head=part.has_head and stop == work.shape.layers,
            is_tied=False,
        )
        shape = _with_blocks(work.shape, range(start, stop))
        stages.append(replace(work, shape=shape, part=own, activation_checkpointing=mode))
    return stages


@lru_cache(maxsize=256)
def _parts(shape: ModelShape, seq_len: int, ranks: int, chunks: int) -> list[tuple[ModelShape, Part]]:
    stages, parts = stage_layers(shape, seq_len, ranks, chunks), []
    for rank in range(ranks):
        own, is_first, is_last = stages[rank::ranks], rank == 0, rank == ranks - 1
        is_tied = shape.tie_embeddings and (is_first or is_last)
        part = Part(rank, tuple(map(len, own)), is_first, is_last, is_tied)
        parts.append((_with_blocks(shape, tuple(itertools.chain(*own))), part))
    return parts


@lru_cache(maxsize=256)
def _distinct_ranks(shape: ModelShape, seq_len: int, ranks: int, chunks: int) -> dict[int, int]:
    alike: dict[tuple[ModelShape, Part], list[int]] = {}
    for own, part in _parts(shape, seq_len, ranks, chunks):
        alike.setdefault((own, part._replace(rank=0)), []).append(part.rank)
    return {each[0]: len(each) for each in alike.values()}


@lru_cache(maxsize=1024)
def _with_blocks(shape: ModelShape, layers: Sequence[int]) -> ModelShape:
    """Keep these blocks. The embedding and the head are then on different ranks, and so two tensors."""
    dense = sum(layer not in shape.sparse_layers for layer in layers)
    full = tuple(index for index, layer in enumerate(layers) if not shape.windows[layer])
    return replace(
        shape,
        layers=len(layers),
        tie_embeddings=False,
        full_attention_every=None,
        full_attention_layers=full if shape.sliding_window else None,
        moe=replace(shape.moe, dense_layers=dense) if shape.moe and dense < len(layers) else None,
    )
