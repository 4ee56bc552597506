"""The planner's bytes for each collective, against what real ranks hand to their process groups."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.plan.workload import Workload
from launcher.recipe.layout import ParallelDims
from launcher.recipe.shape import resolve_shape
from tests.support.collectives import step_bytes
from tests.support.layouts import STAGES, own_world, recipe_for, take_step, trainer_for
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

# Each operation's kind, and which of its arguments is the whole message.
OPERATIONS = {
    "_allgather_base_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "allreduce_": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
}
RANKS, ACCUMULATION = 2, 3


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d" and (found := OPERATIONS.get(operation.overloadpacket.__name__)):
            kind, whole = found[0], args[found[1]]
            self.bytes[kind] += (whole if isinstance(whole, torch.Tensor) else whole[0]).nbytes
        return operation(*args, **kwargs or {})


def count_a_later_step(recipes):
    counts = []
    with own_world() as world:
        for recipe in recipes:
            trainer = trainer_for(recipe, world)
            take_step(trainer, recipe, 0)
            with Counting() as counting:
                take_step(trainer, recipe, 1)
            counts.append(counting.bytes)
    return counts


def test_each_stage_sends_what_the_planner_counts():
    def recipe(engine, stage, precision="bf16", tied=False, recompute="none", **parallel):
        model = {"layers": 4, "hidden": 64, "ffn": 128, "tie_embeddings": tied}
        train = {"precision": precision, "global_batch": 48, "micro_batch": 8}
        train["activation_checkpointing"] = recompute
        return recipe_for(engine, stage, model=model, train=train, parallel=parallel)

    recipes = [recipe(*stage, "bf16" if stage[1] else "fp32") for stage in STAGES]
    recipes.append(recipe("deepspeed", 1, "fp32"))
    recipes += [recipe(engine, 3, tied=True, recompute="full") for engine in ("deepspeed", "fsdp")]
    recipes += [recipe(engine, 3, tied=True, keep_gathered=True) for engine in ("deepspeed", "fsdp")]
    for each, sent in zip(recipes, on_ranks(RANKS, count_a_later_step, recipes)[0], strict=True):
        train, parallel = each.train, each.parallel
        work = Workload(
            resolve_shape(each.model), each.data.seq_len, train.micro_batch, ACCUMULATION,
            ParallelDims.of(parallel, RANKS), parallel.engine, parallel.zero_stage, parallel.keep_gathered,
            precision=train.precision, activation_checkpointing=train.activation_checkpointing,
        )  # fmt: skip
        planned = {kind: size for (_, kind), size in step_bytes(work).items()}
        large = {kind: size for kind, size in sent.items() if size > 1000}
        assert large == pytest.approx(planned, rel=0.01), (parallel, train)
