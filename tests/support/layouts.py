"""An awkward little model, and a way to train it for a few steps in any layout."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from launcher.core.ranks import claim_rank
from launcher.core.slices import WEIGHT, Box, Slice
from launcher.engines.build import build_engine
from launcher.engines.deepspeed_config import deepspeed_config
from launcher.evaluate.evaluator import Evaluator
from launcher.model.init import RandomWeights
from launcher.model.loss import next_token
from launcher.model.parts import describe_parameters
from launcher.model.spec import DecoderSpec
from launcher.optim.build import ShardedOptimizer
from launcher.optim.spec import OptimizerSpec
from launcher.parallel.mesh import Meshes
from launcher.recipe.layout import Layout
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape
from launcher.train.device import configure_torch, joined
from launcher.train.trainer import Trainer
from tests.support.device import DEVICE

MODEL = {
    "layers": 2,
    "hidden": 32,
    "heads": 4,
    "kv_heads": 2,
    "ffn": 50,
    "vocab": 257,
    "tie_embeddings": True,
    "rope_theta": 500_000,
    "init_std": 0.1,
}
BATCH, SEQ_LEN = 18, 16
STAGES = [(engine, stage) for engine in ("fsdp", "deepspeed") for stage in range(4)]


def recipe_for(engine="fsdp", stage=3, *, model=(), data=(), train=(), optimizer=(), parallel=()):
    defaults = {"steps": 4, "global_batch": BATCH, "micro_batch": 3, "precision": "fp32", "compile": False}
    return Recipe.model_validate(
        {
            "output": "unused",
            "model": MODEL | dict(model),
            "data": {"seq_len": SEQ_LEN, "sources": {"unused": "builtin:python"}} | dict(data),
            "train": defaults | dict(train),
            # The clip is below the gradient's norm, so it acts in every step.
            "optimizer": {"lr": 3e-3, "clip": 0.5} | dict(optimizer),
            "parallel": {"engine": engine, "zero_stage": stage} | dict(parallel),
        }
    )


def batch(step, recipe):
    """Inputs and targets. Rows differ in how many targets count, and the first four have none."""
    random = np.random.default_rng(step)
    rows, seq_len = recipe.train.global_batch, recipe.data.seq_len
    tokens = torch.from_numpy(random.zipf(1.3, (rows, seq_len + 1)) % recipe.model.vocab)
    targets = tokens[:, 1:].clone()
    for row, ignored in enumerate(random.integers(0, seq_len, rows)):
        targets[row, : seq_len if row < 4 else ignored] = -100
    return tokens[:, :-1], targets


def initial_weights(recipe):
    shape = resolve_shape(recipe.model)
    random = RandomWeights(shape, recipe.seed, recipe.model.init_std)
    weights = {name: torch.empty(size) for name, size in shape.tensors().items()}
    for name, data in weights.items():
        random.fill(Slice(name, WEIGHT, (0,) * data.ndim, data))
    return weights


@dataclass
class Curve:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    state: object = None
    z_losses: list = field(default_factory=list)
    balance_losses: list = field(default_factory=list)
    loads: list = field(default_factory=list)


@contextmanager
def own_world():
    ranks = claim_rank()
    device = torch.device("cuda", ranks.local_rank) if DEVICE == "cuda" else torch.device("cpu")
    configure_torch(device, ranks, deterministic=False)
    with joined(device, ranks, 0) as world:
        yield world


def engine_for(recipe, device, ranks=None):
    layout = Layout.of(recipe, ranks or dist.get_world_size())
    return build_engine(recipe, layout, DecoderSpec(resolve_shape(recipe.model)), device)


class BareTrainer(Trainer):
    """It has only what `update` needs, so no data, folder or callbacks."""

    def __init__(self, recipe, layout, engine, world, objective, attention=None):
        self.recipe, self.layout, self.engine, self.world = recipe, layout, engine, world
        self.objective, self.attention = objective, attention


def trainer_for(recipe, world):
    engine = engine_for(recipe, world.device)
    random = RandomWeights(resolve_shape(recipe.model), recipe.seed, recipe.model.init_std)
    engine.fill(lambda piece: random.fill(piece) if piece.kind == WEIGHT else piece.data.zero_(), 0)
    objective = next_token(recipe.train, engine.meshes.vocabulary, compiled=recipe.train.compile)
    return BareTrainer(recipe, Layout.of(recipe, world.size), engine, world, objective)


def engine_around(model, recipe, device, accumulation, kept_blocks=0):
    """The recipe's engine and optimizer, around a test's own `ModelParts`."""
    layout = replace(Layout.of(recipe, dist.get_world_size()), accumulation=accumulation)
    parameters, precision = describe_parameters(model.module), recipe.train.precision
    optimizer_for = partial(ShardedOptimizer, spec=OptimizerSpec(recipe.optimizer), parameters=parameters)
    if layout.engine == "fsdp":
        from launcher.engines.fsdp import FsdpEngine

        return FsdpEngine(model, Meshes(layout.dims), layout, precision, optimizer_for, device, kept_blocks)
    from launcher.engines.deepspeed import DeepSpeedEngine

    config = deepspeed_config(layout, resolve_shape(recipe.model), precision, None, gpu=device.type == "cuda")
    return DeepSpeedEngine(model, layout, config, precision, optimizer_for, device, kept_blocks)


def scores(trainer, samples, tokenizer=None):
    evaluator = Evaluator(
        trainer.engine.evaluating,
        trainer.objective,
        trainer.world,
        trainer.layout.micro_batch,
        tokenizer,
        trainer.engine.meshes,
    )
    return evaluator.scores({"": samples})


def take_step(trainer, recipe, step, loss_scale=None):
    dims, rank = trainer.layout.dims, trainer.world.rank
    inputs, targets = (part.chunk(dims.batch_ranks)[dims.batch_rank(rank)] for part in batch(step, recipe))
    loss_scale = loss_scale or (1024.0 if recipe.train.precision == "fp16" else 1.0)
    return trainer.update(inputs, targets, recipe.optimizer.lr, loss_scale)


def own_state(engine):
    """This rank's slices, copied; nothing from a replica."""
    slices = [
        (piece.name, piece.kind, piece.offset, piece.data.cpu().numpy().copy()) for piece in engine.slices()
    ]
    return [piece for piece in slices if engine.replicas(piece[0])[0] == 0]


def assemble(recipe, per_rank):
    """Whole tensors by (name, kind), proving that the ranks hold each element exactly once."""
    shapes, whole, seen = resolve_shape(recipe.model).tensors(), {}, {}
    for name, kind, offset, data in (piece for slices in per_rank for piece in slices):
        index = Box(offset, data.shape).within(Box.whole(shapes[name]))
        whole.setdefault((name, kind), torch.zeros(shapes[name]))[index] = torch.from_numpy(data)
        seen.setdefault((name, kind), torch.zeros(shapes[name]))[index] += 1
    assert {name for name, _ in whole} == set(shapes)
    assert all((count == 1).all() for count in seen.values())
    return whole


def train_one(recipe, world):
    trainer = trainer_for(recipe, world)
    results = [take_step(trainer, recipe, step) for step in range(recipe.train.steps)]
    state = own_state(trainer.engine)
    trainer.engine.close()
    z_losses = [r.extra.get("z_loss", 0.0) for r in results]
    balance = [r.extra.get("balance_loss", 0.0) for r in results], [list(r.expert_loads) for r in results]
    return Curve([r.loss for r in results], [r.grad_norm for r in results], state, z_losses, *balance)


def train_each(recipes):
    """On each rank: train every recipe for its steps."""
    with own_world() as world:
        return [train_one(recipe, world) for recipe in recipes]
