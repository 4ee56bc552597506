"""Divide a run's ranks, batches and blocks: parallel dimensions, the batch schedule and pipeline stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from launcher.core.errors import SettingError
from launcher.recipe.degrees import check_within_node, divisors, tensor_conflict
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Parallel, Train
from launcher.recipe.shape import ModelShape

_EMBEDDING_SHARE = 1 / 8
"""The embedding's cost, as a share of the head's. It has no matmul, but a whole gradient to write and add."""
_NEAR = 3
"""A block may go from the costliest rank to any stage, and from others this many stages away."""


@dataclass(frozen=True)
class ParallelDims:
    """How the ranks are grouped. A tensor group is `tp` neighbouring ranks, and so shares a node.

    Weights are sharded over `dp_shard` tensor groups, and that is repeated `dp_replicate` times. Context
    parallelism takes no ranks of its own: `cp` neighbouring tensor groups read the same sequences.

    Nor does expert parallelism: `ep` neighbouring ranks split the experts. Tensor parallelism leaves experts
    whole, so each is sharded over the `expert_shards` ranks that hold it, from any tensor rank.

    All that is within one of the `pp` consecutive parts of the world, each of which runs `chunks` stages of a
    pipeline. So the messages between stages, which are the smallest, go furthest.
    """

    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    pp: int = 1
    chunks: int = 1

    @classmethod
    def of(cls, parallel: Parallel, ranks: int) -> ParallelDims:
        """Group the ranks. `check_layout` must have accepted this number of them."""
        groups = ranks // (parallel.tensor * parallel.pipeline)
        shards = 1 if parallel.zero_stage == 0 else parallel.shard_size or groups
        degrees = parallel.context, parallel.tensor, parallel.expert, parallel.pipeline
        return cls(groups // shards, shards, *degrees, parallel.pipeline_chunks)

    @property
    def stage_size(self) -> int:
        """The number of ranks that have the same blocks."""
        return self.dp_replicate * self.dp_shard * self.tp

    @property
    def world_size(self) -> int:
        return self.pp * self.stage_size

    @property
    def degrees(self) -> dict[str, int]:
        """The degrees by the names of their keys."""
        return {"tensor": self.tp, "context": self.cp, "expert": self.ep, "pipeline": self.pp}

    @property
    def batch_ranks(self) -> int:
        """The number of parts into which a batch is split."""
        return self.stage_size // (self.cp * self.tp)

    def batch_rank(self, rank: int) -> int:
        """Return the index of the part of each batch that a rank reads."""
        return rank % self.stage_size // (self.cp * self.tp)

    def replica(self, rank: int) -> int:
        """Return which of the `dp_replicate` copies of the weights a rank holds a shard of."""
        return rank % self.stage_size // (self.dp_shard * self.tp)

    @property
    def has_expert_mesh(self) -> bool:
        """Whether experts are sharded over other ranks than the rest of a block."""
        return self.ep > 1 or self.tp > 1

    @property
    def expert_shards(self) -> int:
        return math.lcm(self.dp_shard * self.tp, self.ep) // self.ep

    @property
    def expert_replicas(self) -> int:
        return self.stage_size // (self.expert_shards * self.ep)

    def expert_replica(self, rank: int) -> int:
        return rank % self.stage_size // (self.expert_shards * self.ep)


def teacher_shards(parallel: Parallel, dims: ParallelDims) -> int:
    """Return over how many neighbouring ranks a large teacher is sharded. Only the last stage has one."""
    return parallel.shard_size * dims.tp if parallel.shard_size else dims.stage_size


@dataclass(frozen=True)
class Layout:
    """How a recipe runs on its ranks, with each `auto` decided. None of it changes what is trained."""

    dims: ParallelDims
    engine: Literal["deepspeed", "fsdp"]
    zero_stage: int
    keep_gathered: bool
    offload: str
    micro_batch: int
    accumulation: int
    """Micro-batches per rank in a step at the full batch size."""
    activation_checkpointing: str | float
    compile: bool

    @classmethod
    def of(cls, recipe: Recipe, ranks: int) -> Layout:
        """Build the layout of a recipe in which the planner has replaced each `auto`."""
        train, parallel = recipe.train, recipe.parallel
        assert train.micro_batch != "auto" and parallel.zero_stage != "auto"
        assert train.activation_checkpointing != "auto"
        dims = ParallelDims.of(parallel, ranks)
        return cls(
            dims=dims,
            engine=parallel.engine,
            zero_stage=parallel.zero_stage,
            keep_gathered=parallel.keep_gathered is True,
            offload=parallel.offload,
            micro_batch=train.micro_batch,
            accumulation=accumulation_steps(train.global_batch, train.micro_batch, dims.batch_ranks),
            activation_checkpointing=train.activation_checkpointing,
            compile=train.compile,
        )

    def __str__(self) -> str:
        parts = [f"{self.engine} stage {self.zero_stage}"]
        parts += [f"{name} {degree}" for name, degree in self.dims.degrees.items() if degree > 1]
        if self.dims.chunks > 1:
            parts[-1] += f" in {self.dims.chunks} chunks"
        if self.keep_gathered and self.zero_stage == 3:
            parts.append("weights kept gathered")
        return ", ".join(parts)


@dataclass(frozen=True)
class BatchSchedule:
    """The global batch size as a function of the tokens trained on."""

    seq_len: int
    full_batch: int
    early_batches: range = range(0)
    """The batch sizes of the ramp, in order. Each lasts an equal share of `ramp_tokens`."""
    ramp_tokens: int = 0

    @classmethod
    def of(cls, train: Train, seq_len: int) -> BatchSchedule:
        ramp_tokens = train.batch_ramp.tokens if train.batch_ramp else 0
        return cls(seq_len, train.global_batch, early_batches(train), ramp_tokens)

    def batch(self, tokens: int) -> int:
        """Return the number of sequences in the step that begins at `tokens`."""
        if tokens >= self.ramp_tokens:
            return self.full_batch
        return self.early_batches[tokens * len(self.early_batches) // self.ramp_tokens]

    def tokens_after(self, tokens: int, steps: int) -> int:
        while steps > 0 and tokens < self.ramp_tokens:
            taken = min(steps, self._steps_to(self._next_rise(tokens), tokens))
            tokens, steps = tokens + taken * self.batch(tokens) * self.seq_len, steps - taken
        return tokens + steps * self.full_batch * self.seq_len

    def steps_to_reach(self, target: int, tokens: int) -> int:
        """Return the fewest steps from `tokens` that reach `target`; negative if it was passed steps ago."""
        steps = 0
        while tokens < min(target, self.ramp_tokens):
            taken = self._steps_to(min(target, self._next_rise(tokens)), tokens)
            tokens, steps = self.tokens_after(tokens, taken), steps + taken
        return steps + self._steps_to(target, tokens)

    def _steps_to(self, target: int, tokens: int) -> int:
        return -((tokens - target) // (self.batch(tokens) * self.seq_len))

    def _next_rise(self, tokens: int) -> int:
        sizes = len(self.early_batches)
        return -(-(tokens * sizes // self.ramp_tokens + 1) * self.ramp_tokens // sizes)


def early_batches(train: Train) -> range:
    """Return the ramp's global batch sizes, without the full one."""
    ramp = train.batch_ramp
    return range(ramp.start, train.global_batch, ramp.increment or ramp.start) if ramp else range(0)


def accumulation_steps(global_batch: int, micro_batch: int, ranks: int) -> int:
    """Return the micro-batches per rank in one step. Refuse a batch that does not split exactly."""
    steps, left_over = divmod(global_batch, micro_batch * ranks)
    if left_over:
        # `auto` helps only if the ranks themselves can split the batch.
        or_auto = "" if global_batch % ranks else ", or set micro_batch: auto"
        raise SettingError(
            "train.global_batch",
            f"train.global_batch is {global_batch}, which {_ranks(ranks)} with micro_batch {micro_batch} "
            f"cannot split.\nUse {_nearest_multiples(global_batch, micro_batch * ranks)}{or_auto}.",
        )
    return steps


def micro_batches(global_batch: int, ranks: int) -> list[int]:
    """List every micro-batch size that splits the global batch exactly, ascending."""
    if global_batch % ranks:
        fewer = max(count for count in divisors(global_batch) if count < ranks)
        raise SettingError(
            "train.global_batch",
            f"train.global_batch is {global_batch}, which {_ranks(ranks)} cannot split.\n"
            f"Use {_nearest_multiples(global_batch, ranks)}, or run on {_ranks(fewer)}.",
        )
    return divisors(global_batch // ranks)


def allowed_micro_batches(train: Train, dims: ParallelDims) -> list[int]:
    """List the sizes for `micro_batch: auto`, ascending. They suit a pipeline, and each batch of a ramp."""
    sizes = _splitting_micro_batches(train, dims.batch_ranks)
    if not (allowed := [size for size in sizes if _unscheduled_batch(train, dims, size) is None]):
        _check_schedule(train, dims, 1)
    return allowed


def _splitting_micro_batches(train: Train, ranks: int) -> list[int]:
    sizes = micro_batches(train.global_batch, ranks)
    _check_ramp(train, ranks, 1)
    unit = math.gcd(train.global_batch, *early_batches(train)[:2])
    return [size for size in sizes if unit % (size * ranks) == 0]


def _unscheduled_batch(train: Train, dims: ParallelDims, micro_batch: int) -> int | None:
    """Return a batch size that a pipeline cannot run. Interleaving needs rounds of equal size."""
    for batch in (train.global_batch, *early_batches(train)) if dims.pp > 1 else ():
        count = batch // (micro_batch * dims.batch_ranks)
        if count < dims.pp or (dims.chunks > 1 and count % (count // dims.pp)):
            return batch
    return None


def _check_schedule(train: Train, dims: ParallelDims, micro_batch: int) -> None:
    if (batch := _unscheduled_batch(train, dims, micro_batch)) is None:
        return
    key = "train.global_batch" if batch == train.global_batch else "train.batch_ramp"
    count, unit = batch // (micro_batch * dims.batch_ranks), micro_batch * dims.batch_ranks * dims.pp
    needs = (
        f"at least {dims.pp}" if count < dims.pp else f"rounds of equal size, as a multiple of {dims.pp} has"
    )
    advice = (
        f"Use {_nearest_multiples(batch, unit)}"
        if batch == train.global_batch
        else f"Make its start and increment multiples of {unit}"
    )
    sizes = _splitting_micro_batches(train, dims.batch_ranks)
    if others := [size for size in sizes if _unscheduled_batch(train, dims, size) is None]:
        advice += f", or set train.micro_batch to {others[-1]}"
    raise SettingError(
        key,
        f"{key} has a batch of {batch}, which gives each pipeline {count} micro-batch(es) of {micro_batch}. "
        f"With parallel.pipeline {dims.pp} it needs {needs}.\n{advice}.",
    )


def check_layout(recipe: Recipe, ranks: int) -> None:
    """Refuse a recipe that cannot run on this many ranks. Call it again once `auto` is resolved."""
    train, stages = recipe.train, recipe.parallel.pipeline
    if train.precision == "fp8":
        lowest_stage, mode = zero_stages(recipe.parallel)[0], train.activation_checkpointing
        if conflict := fp8_conflict(recipe.parallel.engine, lowest_stage, mode, compiled=train.compile):
            raise conflict
    if ranks % stages:
        raise SettingError(
            "parallel.pipeline",
            f"parallel.pipeline is {stages}, which does not divide {_ranks(ranks)}.\nUse one of "
            f"{', '.join(map(str, divisors(ranks)))}, or run on {_nearest_multiples(ranks, stages)} ranks.",
        )
    try:
        _check_stage(recipe, ranks // stages)
    except SettingError as error:
        if stages == 1:
            raise
        counted = f"Ranks are counted within each of the pipeline's {stages} parts."
        raise SettingError(error.key, f"{error}\n{counted}") from None
    dims = ParallelDims.of(recipe.parallel, ranks)
    if train.micro_batch == "auto":
        allowed_micro_batches(train, dims)
    else:
        _check_schedule(train, dims, train.micro_batch)


def zero_stages(parallel: Parallel) -> range:
    """Return the recipe's stage, or all that `auto` may choose."""
    if parallel.zero_stage != "auto":
        return range(parallel.zero_stage, parallel.zero_stage + 1)
    if parallel.engine == "deepspeed":
        return range({"none": 0, "optimizer": 1}.get(parallel.offload, 3), 4)
    return range(0 if parallel.shard_size is None else 1, 4)


def fp8_conflict(
    engine: str, zero_stage: int, activation_checkpointing: str | float, *, compiled: bool
) -> SettingError | None:
    """Return the error if fp8 cannot run in this layout. `auto` can still choose full recomputation."""
    is_zero_3 = (engine, zero_stage) == ("deepspeed", 3)
    if not is_zero_3 or compiled or activation_checkpointing in ("full", 1, "auto"):
        return None
    return SettingError(
        "train.precision",
        "train.precision is fp8, whose eager layers would keep every block's gathered weights under "
        "deepspeed's stage 3. Compile, recompute in full, or use fsdp.",
    )


def _check_stage(recipe: Recipe, ranks: int) -> None:
    train, parallel = recipe.train, recipe.parallel
    ranks_per_sequence = parallel.tensor * parallel.context
    if ranks % ranks_per_sequence:
        raise SettingError(
            "parallel.tensor" if parallel.tensor > 1 else "parallel.context",
            f"parallel.tensor times parallel.context is {ranks_per_sequence}, which does not divide "
            f"{_ranks(ranks)}.\nMake it one of {', '.join(map(str, divisors(ranks)))}, "
            f"or run on {_nearest_multiples(ranks, ranks_per_sequence)} ranks.",
        )
    if ranks % parallel.expert:
        experts = recipe.model.moe and recipe.model.moe.experts
        raise SettingError(
            "parallel.expert",
            f"parallel.expert is {parallel.expert}, which does not divide {_ranks(ranks)}.\nUse one of "
            f"{', '.join(map(str, divisors(math.gcd(experts or ranks, ranks))))}, "
            f"or run on {_nearest_multiples(ranks, parallel.expert)} ranks.",
        )
    # The ranks of a tensor group hold different weights, so sharding is across tensor groups.
    if parallel.shard_size is not None and (groups := ranks // parallel.tensor) % parallel.shard_size:
        among = _ranks(groups) if parallel.tensor == 1 else f"the {groups} tensor groups"
        raise SettingError(
            "parallel.shard_size",
            f"parallel.shard_size is {parallel.shard_size}, which does not divide {among}.\n"
            f"Use one of {', '.join(map(str, divisors(groups)))}, or null to shard over all of them.",
        )
    try:
        _check_batch(train, parallel, ranks // ranks_per_sequence)
    except SettingError as error:
        if ranks_per_sequence == 1:
            raise
        counted = f"These are data-parallel ranks. Each is {ranks_per_sequence} ranks that share a sequence."
        raise SettingError(error.key, f"{error}\n{counted}") from None


def _check_batch(train: Train, parallel: Parallel, batch_ranks: int) -> None:
    if train.micro_batch == "auto":
        _splitting_micro_batches(train, batch_ranks)
        return
    steps = accumulation_steps(train.global_batch, train.micro_batch, batch_ranks)
    _check_ramp(train, batch_ranks, train.micro_batch)
    if (
        parallel.engine == "deepspeed"
        and parallel.zero_stage == 0
        and train.precision != "fp32"
        and steps > 1
    ):
        raise SettingError(
            "parallel.zero_stage",
            f"parallel.zero_stage is 0, where deepspeed would add up the gradients of {steps} micro-batches "
            f"in {train.precision} and lose the small ones.\nUse zero_stage: 1, which adds them in fp32.",
        )


def check_slots(recipe: Recipe, slots: Sequence[int]) -> None:
    """Run `check_layout` for nodes with `slots` ranks each, and keep tensor groups within a node."""
    check_layout(recipe, sum(slots))
    for count in slots:
        check_within_node(recipe.parallel.tensor, count)


def check_loss(recipe: Recipe) -> None:
    """Refuse a loss that tensor parallelism cannot run. Only training calls this: it can still be planned."""
    if recipe.parallel.tensor > 1 and (conflict := tensor_conflict(recipe.train)):
        raise conflict


def _check_ramp(train: Train, ranks: int, micro_batch: int) -> None:
    unit = ranks * micro_batch
    # The sizes are evenly spaced, so if the first two can be split, all can.
    for size, name in zip(early_batches(train), ("start", "increment"), strict=False):
        if size % unit:
            layout = _ranks(ranks) + (f" with micro_batch {micro_batch}" if micro_batch > 1 else "")
            or_lower = "" if size % ranks else ", or lower train.micro_batch"
            raise SettingError(
                f"train.batch_ramp.{name}",
                f"train.batch_ramp has a batch of {size}, which {layout} cannot split.\n"
                f"Make its start and increment multiples of {unit}{or_lower}.",
            )


def _nearest_multiples(number: int, unit: int) -> str:
    below = number // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


@lru_cache(maxsize=256)
def stage_layers(shape: ModelShape, seq_len: int, ranks: int, chunks: int) -> tuple[range, ...]:
    """Return each stage's blocks. Each has at least one, and the costliest rank as few as may be.

    Stage `s` runs on the ranks of `s % ranks`, so with several chunks each rank has every `ranks`-th stage.
    """
    blocks, head = shape.block_flops_per_token(seq_len), 6 * shape.vocab * shape.hidden
    stages, usual = ranks * chunks, sum(blocks) / len(blocks)
    ends = [0.0] * stages
    ends[0] += _EMBEDDING_SHARE * head
    ends[-1] += head
    counts, costs = [1] * stages, [usual + end for end in ends]
    for _ in range(shape.layers - stages):
        # A tie goes to the later rank, which has fewer micro-batches in flight.
        rank = min(reversed(range(ranks)), key=lambda rank: round(sum(costs[rank::ranks]) / usual, 6))
        stage = min(reversed(range(rank, stages, ranks)), key=lambda stage: round(costs[stage] / usual, 6))
        counts[stage] += 1
        costs[stage] += usual
    if len(set(blocks)) > 1:
        counts = _improved(counts, blocks, ends, ranks)
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _improved(counts: list[int], blocks: Sequence[float], ends: Sequence[float], ranks: int) -> list[int]:
    """Where blocks differ in cost, move one at a time for as long as that helps."""
    before = [0.0, *itertools.accumulate(blocks)]

    def by_rank(counts: Sequence[int]) -> list[float]:
        bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
        costs = [before[stop] - before[start] + end for (start, stop), end in zip(bounds, ends, strict=True)]
        return [sum(costs[rank::ranks]) for rank in range(ranks)]

    def worst_first(counts: Sequence[int]) -> list[float]:
        return sorted(by_rank(counts), reverse=True)

    while True:
        worst = max(range(ranks), key=by_rank(counts).__getitem__)
        moves = [
            [count - (stage == giver) + (stage == taker) for stage, count in enumerate(counts)]
            for giver, taker in itertools.permutations(range(len(counts)), 2)
            if counts[giver] > 1 and (giver % ranks == worst or abs(giver - taker) <= _NEAR)
        ]
        if (best := min([counts, *moves], key=worst_first)) == counts:
            return counts
        counts = best
