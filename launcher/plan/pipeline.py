"""Cut a pipeline's workload into its ranks and stages, and count a rank's live tensors through its schedule.

Here a rank is a place in the pipeline. The `stage_size` GPUs that share one are alike. A stage runs a pass as
a small model would. Beside it lie the other micro-batches in flight, the messages, and the weights and
gradients of the rank's other stages.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from operator import le, mul
from typing import NamedTuple

from launcher.plan.activations import Usage, activations, saves_input
from launcher.plan.fsdp_memory import Progress, between_passes, pass_timeline, update_usage
from launcher.plan.workload import FP32, Part, Workload, muon_moments
from launcher.recipe.layout import stage_layers
from launcher.recipe.shape import ModelShape


def rank_work(work: Workload, rank: int) -> Workload:
    """Return the work of one rank, as a model that has only its blocks."""
    if work.dims.pp == 1:
        return work
    shape, part = _parts(work.shape, work.seq_len, work.dims.pp, work.dims.chunks)[rank]
    own = replace(work, shape=shape, part=part, teacher=work.teacher if part.has_head else None)
    return replace(own, moments=muon_moments(shape, own.sizes.total)) if work.muon else own


def distinct_ranks(work: Workload) -> dict[int, int]:
    """Count each set of alike ranks, by its first, which has the most micro-batches in flight."""
    return _distinct_ranks(work.shape, work.seq_len, work.dims.pp, work.dims.chunks)


def _stage_works(work: Workload) -> list[Workload]:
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


class _Pass(NamedTuple):
    """A pass of one of a rank's stages, with the state in which it finds all of them."""

    stage: int
    is_forward: bool
    is_last: bool
    """Whether it is the stage's last backward pass."""
    progress: tuple[Progress, ...]


class _StageMemory:
    """One stage's bytes. A search meets the same stage in many ranks and states, so they are remembered."""

    def __init__(self, work: Workload) -> None:
        self.work, self.held = work, activations(work)
        self.output = 0 if work.has_head else work.stream_bytes
        received = 0 if work.has_embedding or saves_input(work) else work.stream_bytes
        self.in_flight = self.held.saved_bytes + self.output + received + _joined_weight_bytes(work)
        """What a micro-batch holds between its two passes."""
        self.resting = cache(partial(between_passes, work))
        self.peaks = cache(self._peaks)

    def _peaks(self, progress: Progress, is_last: bool) -> tuple[list[Usage], Usage]:
        """Return a forward pass's peaks, and a backward pass's."""
        forward, backward = [], []
        for each in pass_timeline(self.work, self.held, progress, is_last):
            if each.phase in ("forward", "loss"):
                forward.append(each)
            elif each.phase == "early backward":
                backward.append(each)
            else:  # Below the top block, the gradient that was received lies beside the stream's.
                backward.append(each._replace(buffers=each.buffers + self.output))
        # Both forward ones, because the allocator's slack allows for fuller chunks of the loss.
        return forward, max(backward, key=lambda each: each.total)


_stage_memory = lru_cache(maxsize=1024)(_StageMemory)


def _joined_weight_bytes(work: Workload) -> float:
    """Count the joined weights of q, k and v, and of gate and up, which tensor parallelism's backward needs.

    In a pipeline, a compiled block that is not recomputed holds them for each micro-batch in flight. Without
    one, the stand-in shows no such copies. fp8 layers have their own backward pass, and join nothing.
    """
    if work.dims.tp == 1 or not work.compile or work.precision == "fp8":
        return 0
    saving = work.shape.blocks[work.rerun_blocks :]
    inward = sum(each.numel for block in saving for each in block.values() if each.tp_dim == 0)
    return inward / work.dims.tp * work.width


def pipeline_timeline(work: Workload) -> Iterator[Usage]:
    """Yield the possible peaks of a rank's step."""
    part, dims, stages = work.part, work.dims, list(map(_stage_memory, _stage_works(work)))
    assert part
    stream = work.stream_bytes
    # Plain 1F1B holds on to an output that it sent while filling. The interleaved schedule posts receives
    # early: about one waits at the peak, and two on the last rank.
    if dims.chunks == 1:
        waiting = 0 if part.has_head else stream
    else:
        waiting = 2 * stream if part.has_head else stream
    # A stage keeps the last gradient that it sent until it sends the next. NCCL's batches let go of it.
    sent = stream if dims.chunks == 1 or work.device == "cpu" else 0

    for now, counts in _fullest_passes(dims.pp, dims.chunks, work.accumulation, part.rank).items():
        running, progress = stages[now.stage], now.progress[now.stage]
        weights, gradients, messages = 0.0, 0.0, waiting
        for index, (stage, each) in enumerate(zip(stages, now.progress, strict=True)):
            messages += sent if each.has_gradients and (index or not part.has_embedding) else 0
            if index != now.stage:
                resting = stage.resting(each)
                weights, gradients = weights + resting.weights, gradients + resting.gradients
        saved = max(sum(map(mul, own, (stage.in_flight for stage in stages))) for own in counts)
        saved -= running.held.saved_bytes  # The running pass counts its own.
        forward, backward = running.peaks(progress, now.is_last)
        for own in forward if now.is_forward else [backward]:
            yield Usage(
                own.phase,
                own.weights + weights,
                own.gradients + gradients,
                own.buffers + messages,
                own.activations + saved,
                own.loss,
            )
    # The other copy's gradient arrives beside this one's, which an offloading rank brings back first.
    tied = work.table_parameters / dims.dp_shard * FP32 * (2 if work.offloads else 1)
    yield (update := update_usage(work))
    if part.is_tied:
        yield update._replace(phase="last reduction", buffers=tied)


def schedule(ranks: int, chunks: int, micro_batches: int, rank: int) -> list[tuple[int, bool]]:
    """List a rank's passes as (its stage, is forward), in the order of torch's 1F1B, plain or interleaved."""
    total, each_round = chunks * micro_batches, _round_size(ranks, chunks, micro_batches)
    warm_up = warm_up_passes(ranks, chunks, micro_batches, rank)
    forward = [(number // each_round % chunks, True) for number in range(total)]
    backward = [(chunks - 1 - stage, False) for stage, _ in forward]
    steady = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
    return [*forward[:warm_up], *steady, *backward[total - warm_up :]]


def warm_up_passes(ranks: int, chunks: int, micro_batches: int, rank: int) -> int:
    """Count the forward passes that a rank runs before it begins to alternate. One more is then in flight."""
    later = ranks - 1 - rank
    passes = later if chunks == 1 else (chunks - 1) * _round_size(ranks, chunks, micro_batches) + 2 * later
    return min(passes, chunks * micro_batches)


@lru_cache(maxsize=4096)
def _fullest_passes(
    ranks: int, chunks: int, micro_batches: int, rank: int
) -> dict[_Pass, list[tuple[int, ...]]]:
    """Map each kind of pass to its stages' micro-batches in flight, wherever those can be the most."""
    # Further rounds only repeat the third.
    if micro_batches > (enough := 4 * _round_size(ranks, chunks, micro_batches)):
        return _fullest_passes(ranks, chunks, enough, rank)
    in_flight, ended, progress = [0] * chunks, [0] * chunks, [Progress()] * chunks
    found: dict[_Pass, list[tuple[int, ...]]] = {}
    for stage, is_forward in schedule(ranks, chunks, micro_batches, rank):
        if is_forward:
            in_flight[stage] += 1
        else:
            ended[stage] += 1
        is_last = ended[stage] == micro_batches
        counts = found.setdefault(_Pass(stage, is_forward, is_last, tuple(progress)), [])
        if not any(all(map(le, in_flight, other)) for other in counts):
            counts[:] = [*(other for other in counts if not all(map(le, other, in_flight))), tuple(in_flight)]
        if not is_forward:
            in_flight[stage] -= 1
        progress[stage] = Progress(not is_last, is_forward, ended[stage] > 0)
    return found


def _round_size(ranks: int, chunks: int, micro_batches: int) -> int:
    """Count the micro-batches that a stage runs before the rank turns to its next."""
    return ranks if chunks == 1 else micro_batches // max(1, micro_batches // ranks)
