"""An awkward little model, and a way to train it for a few steps in any layout."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from launcher.core.ranks import claim_rank
from launcher.core.slices import WEIGHT, Box, Slice
from launcher.engines.build import build_engine
from launcher.evaluate.evaluator import Evaluator
from launcher.model.init import RandomWeights
from launcher.model.loss import next_token
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape
from launcher.train.device import configure_torch, joined
from launcher.train.trainer import Stepper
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


@contextmanager
def own_world():
    ranks = claim_rank()
    device = torch.device("cuda", ranks.local_rank) if DEVICE == "cuda" else torch.device("cpu")
    configure_torch(device, ranks, deterministic=False)
    with joined(device, ranks, 0) as world:
        yield world


def stepper_for(recipe, world):
    shape = resolve_shape(recipe.model)
    engine = build_engine(recipe, shape, world.device)
    random = RandomWeights(shape, recipe.seed, recipe.model.init_std)
    engine.fill(lambda piece: random.fill(piece) if piece.kind == WEIGHT else piece.data.zero_(), 0)
    objective = next_token(recipe.train, engine.network.split)
    return Stepper(engine, objective, world, recipe.train.micro_batch, recipe.optimizer.clip)


def scores(stepper, samples, tokenizer=None):
    evaluator = Evaluator(
        stepper.engine.evaluating,
        stepper.objective,
        stepper.world,
        stepper.micro_batch,
        tokenizer,
        stepper.engine.network.split,
    )
    return evaluator.scores({"": samples})


def take_step(stepper, recipe, step, loss_scale=None):
    world, together = stepper.world, stepper.engine.network.split.ranks
    inputs, targets = (
        part.chunk(world.size // together)[world.rank // together] for part in batch(step, recipe)
    )
    loss_scale = loss_scale or (1024.0 if recipe.train.precision == "fp16" else 1.0)
    return stepper.train(inputs, targets, recipe.optimizer.lr, loss_scale)


def own_state(engine):
    """This rank's slices, copied; nothing from a replica."""
    slices = [
        (piece.name, piece.kind, piece.offset, piece.data.cpu().numpy().copy()) for piece in engine.slices()
    ]
    return slices if engine.replica[0] == 0 else []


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


def train_each(recipes):
    """On each rank: train every recipe for its steps."""
    curves = []
    with own_world() as world:
        for recipe in recipes:
            stepper = stepper_for(recipe, world)
            results = [take_step(stepper, recipe, step) for step in range(recipe.train.steps)]
            state = own_state(stepper.engine)
            curves.append(Curve([r.loss for r in results], [r.grad_norm for r in results], state))
            stepper.engine.close()
    return curves
