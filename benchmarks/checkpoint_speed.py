"""How long training waits for a save, and how long a load takes, beside the two usual ways.

    torchrun --standalone --nproc-per-node 2 benchmarks/checkpoint_speed.py [--recipe 125m] [--folder DIR]

Each format saves and loads the same engine's fp32 weights and Adam moments. Loads are timed from the
page cache, and again after it has been emptied of the checkpoint.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rich.console import Console
from rich.table import Table
from torch.distributed.tensor import DTensor

from launcher.checkpoint.load import load_latest
from launcher.checkpoint.manifest import RunState
from launcher.checkpoint.save import Checkpointer
from launcher.core.collectives import all_gather_json
from launcher.core.position import Position
from launcher.core.ranks import claim_rank
from launcher.parallel.mesh import DistributedContext
from launcher.recipe.load import load_recipe
from launcher.recipe.shape import resolve_shape
from launcher.train.device import choose_device, configure_torch, joined
from tests.support.layouts import trainer_for

REPEATS = 3


def timed(action: Callable[[], object]) -> float:
    """Until the slowest rank is done."""
    dist.barrier()
    started = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - started


def evict(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder: Path, save, finish, load) -> list[float]:
    """Medians of the stall, the time until the files are on the disk, and a warm and a cold load."""
    rounds = []
    for step in range(1, REPEATS + 1):
        stall_s = timed(partial(save, step))
        durable_s = stall_s + timed(finish) + timed(os.sync)
        warm_s = timed(partial(load, step))
        evict(folder)
        rounds.append((stall_s, durable_s, warm_s, timed(partial(load, step))))
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def ours(engine, recipe, world: DistributedContext, folder: Path) -> list[float]:
    tensors = resolve_shape(recipe.model).tensors()
    checkpointer = Checkpointer(
        folder, recipe.checkpoint, tensors, group=world.checkpoint_group, replicas=engine.replicas
    )
    checkpointer.reserve(engine.slices)

    def save(step: int) -> None:
        checkpointer.save(RunState(recipe={}, position=Position(step=step), optimizer_steps=1), engine.slices)

    def load(step: int) -> None:
        load_latest(folder, lambda reader: engine.fill(reader.fill, 1), world.host_group)

    return measure(folder, save, checkpointer.wait, load)


def deepspeeds(engine, folder: Path) -> list[float]:
    save, load = engine._engine.save_checkpoint, engine._engine.load_checkpoint
    return measure(
        folder, lambda step: save(folder, str(step)), lambda: None, lambda step: load(folder, str(step))
    )


def torchs(engine, folder: Path) -> list[float]:
    masters, state = dict(engine.model.module.named_parameters()), {}
    for piece in engine.slices():
        like = masters[piece.name]
        state[f"{piece.name}.{piece.kind}"] = DTensor.from_local(
            piece.data, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
    return measure(
        folder,
        lambda step: dcp.save(state, checkpoint_id=folder / str(step)),
        lambda: None,
        lambda step: dcp.load(state, checkpoint_id=folder / str(step)),
    )


def after_one_step(recipe, world: DistributedContext):
    trainer = trainer_for(recipe, world)
    tokens = torch.arange(9)[None]
    trainer.update(tokens[:, :-1], tokens[:, 1:], 1e-4)
    return trainer.engine


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--recipe", default="125m")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    flags = parser.parse_args()
    ranks = claim_rank()
    settings = ["train.compile=false", "train.precision=fp32", "train.micro_batch=1", "parallel.zero_stage=3"]
    settings += [f"train.global_batch={ranks.size}", "parallel.shard_size=null"]
    recipes = {
        e: load_recipe(flags.recipe, [*settings, f"parallel.engine={e}"]).recipe
        for e in ("deepspeed", "fsdp")
    }
    device = choose_device(recipes["fsdp"].train, ranks)
    configure_torch(device, ranks, deterministic=False)

    with joined(device, ranks, 600) as world, tempfile.TemporaryDirectory(dir=flags.folder) as own:
        folder, results = Path(all_gather_json(own, world.host_group)[0]), {}
        engine = after_one_step(recipes["deepspeed"], world)
        results["ZeRO-3, pretrain"] = ours(engine, recipes["deepspeed"], world, folder / "a")
        results["ZeRO-3, save_checkpoint"] = deepspeeds(engine, folder / "b")
        engine.close()
        engine = after_one_step(recipes["fsdp"], world)
        results["FSDP2, pretrain"] = ours(engine, recipes["fsdp"], world, folder / "c")
        results["FSDP2, torch.distributed.checkpoint"] = torchs(engine, folder / "d")

    if ranks.rank == 0:
        count = resolve_shape(recipes["fsdp"].model).parameter_count
        table = Table("", "stall, s", "on disk, s", "warm load, s", "cold load, s")
        table.title = f"{count:,} parameters on {ranks.size} x {device.type}"
        for name, seconds in results.items():
            table.add_row(name, *(f"{each:.2f}" for each in seconds))
        Console(width=100).print(table)


if __name__ == "__main__":
    main()
