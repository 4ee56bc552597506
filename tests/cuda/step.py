"""`python -m tests.cuda.step RECIPE RANKS [KEY=VALUE...]` prints the counts of a rank's third step, as JSON.

The other ranks do not exist. The layout, the engine and the step are the trainer's own.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from tests.cuda.standin import install, subject

# The first step compiles, and ZeRO-3 prefetches only once it has seen one.
_EARLIER_STEPS = 2
_DOCUMENT_TOKENS = 1000
_NCCL_ID_BYTES = 128


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.step", description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("ranks", type=int)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--traffic", action="store_true", help="add the bytes that kernels read and write")
    parser.add_argument("--rank", type=int, default=0, help="another than the first, for a later stage")
    flags = parser.parse_intermixed_args()
    if "tests.cuda.standin.hooks" not in sys.modules:
        os.execve(sys.executable, sys.orig_argv, install.environment())

    # Libraries print to standard output too.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        spec = subject.spec_of(flags.recipe, flags.overrides, Path(folder))
        counts = count_step(spec, flags.ranks, flags.rank, traffic=flags.traffic)
    print(json.dumps(counts, indent=2), file=results, flush=True)
    os._exit(0)  # Taking a large model apart takes seconds.


def count_step(spec, size, rank=0, *, traffic=False):
    import torch

    from launcher.core.ranks import claim_rank
    from launcher.engines.build import build_engine
    from launcher.plan.layouts import layout_changes, with_layout
    from launcher.train.device import choose_device, configure_torch, joined
    from launcher.train.setup import build_objective, choose_layout
    from tests.cuda.standin import books, operators
    from tests.support.layouts import BareTrainer

    if traffic:
        operators.estimate_compiled_bytes()
    with as_one_rank_of(size, rank):
        ranks = claim_rank()
        device = choose_device(spec.recipe.train, ranks)
        configure_torch(device, ranks, deterministic=spec.recipe.train.deterministic)
        with joined(device, ranks, spec.recipe.recovery.hang_timeout_s) as world:
            layout = choose_layout(spec.recipe, spec.model, world)
            recipe = with_layout(spec.recipe, layout)
            engine = build_engine(spec.recipe, layout, spec.model, device)
            engine.fill(_zero, optimizer_steps=0)
            trainer = BareTrainer(
                recipe, layout, engine, world, *build_objective(spec, layout, engine, world)
            )
            rows = recipe.train.global_batch // layout.dims.batch_ranks
            batches = _batches(rows, recipe.data.seq_len, recipe.data.eos_id or 0)
            with _without_collecting():
                for _ in range(_EARLIER_STEPS):
                    trainer.update(*next(batches), lr=1e-4)
                    gc.collect()  # As the loop does after compiling, which leaves tensors in cycles.
                earlier = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
                torch.cuda.reset_peak_memory_stats()
                with operators.tracing() as traced, books.counting() as counts:
                    trainer.update(*next(batches), lr=1e-4)

    so_far = counts["so_far"]
    counts["allocated_bytes"] = so_far["allocated_bytes"]
    for key, peak in zip(("allocated_bytes", "reserved_bytes"), earlier, strict=True):
        so_far[key] = max(so_far[key], peak)
    plan = subject.plan_of(recipe, spec.model.shape, size, rank)
    return {
        "layout": layout_changes(plan.work) | {"train.compile": recipe.train.compile},
        "micro_batches": rows // recipe.train.micro_batch,
        "planned": {"allocated_bytes": plan.memory.peak_bytes, "reserved_bytes": plan.memory.reserved_bytes},
        **counts,
        **(traced if traffic else {key: traced[key] for key in ("attention_flops", "grouped_flops")}),
    }


@contextmanager
def _without_collecting():
    """As in a run, where only the loop collects garbage."""
    gc.freeze()
    gc.disable()
    yield
    gc.unfreeze()
    gc.enable()


def _batches(rows, seq_len, eos_id):
    """Inputs and targets. Documents end at random, so that each batch has another number of them."""
    import torch

    generator = torch.Generator().manual_seed(0)
    while True:
        ends = torch.rand(rows, seq_len, generator=generator) < 1 / _DOCUMENT_TOKENS
        tokens = torch.where(ends, eos_id, int(eos_id == 0))
        yield tokens, tokens


def _zero(piece):
    piece.data.zero_()


def as_one_rank_of(size, rank=0):
    """NCCL's stand-in needs no other ranks, but the rendezvous and gloo would wait for them."""
    import torch.distributed as dist

    os.environ.update(
        RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    os.environ["LOCAL_WORLD_SIZE"] = str(min(size, subject.NODE_RANKS))
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(size)  # Or rank 0 would wait for other roots' ids.
    store, new_group = _answering_store() if rank else dist.HashStore(), dist.new_group

    def alone_on_gloo(ranks=None, **options):
        return new_group([rank] if options.get("backend") == "gloo" else ranks, **options)

    patches = ExitStack()
    for name, replacement in {
        "torch.distributed.new_group": alone_on_gloo,
        "launcher.train.device._store": lambda *_: store,
        "launcher.train.setup.on_rank_zero": lambda choose, _: choose(),
        "launcher.train.setup.host_ram_bytes": lambda: subject.NODE_RAM_BYTES,
        "launcher.pretrained.source.ModelSource.weights": lambda *_: nullcontext(_zero),
    }.items():
        patches.enter_context(patch(name, replacement))
    return patches


def _answering_store():
    """Gives any id that NCCL expects from rank 0."""
    import torch.distributed as dist

    class Store(dist.Store):
        def set(self, key, value):
            known.set(key, value)

        def get(self, key):
            return known.get(key) if known.check([key]) else bytes(_NCCL_ID_BYTES)

        def add(self, key, value):
            return known.add(key, value)

        def check(self, keys):
            return known.check(keys)

        def wait(self, keys, timeout=None):
            pass

        def clone(self):
            return self

    known = dist.HashStore()
    return Store()


if __name__ == "__main__":
    main()
