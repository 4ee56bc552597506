"""What a rank builds once for a start, and keeps through rollbacks."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoint.agree import on_all_ranks, on_rank_zero
from launcher.checkpoint.lock import RunLock
from launcher.checkpoint.save import Saver
from launcher.engines.base import DTYPES, Engine
from launcher.engines.build import build_network
from launcher.engines.frozen import Frozen
from launcher.errors import SettingError
from launcher.model.attention import HeadsSeen, Trial, check_flash3, choose, preferring, prepare_to_prefer
from launcher.model.blueprint import Blueprint
from launcher.model.compile import compile_blocks
from launcher.model.split import Split
from launcher.monitor.memory import PeakMemory
from launcher.recipe.schema import Parallel, Recipe
from launcher.recipe.shape import ModelShape
from launcher.train.buffer_state import BufferState
from launcher.train.compile_cache import CompileCache
from launcher.train.evaluation import Evaluator
from launcher.train.intent import Intent
from launcher.train.objective import Distillation, Objective, next_token, way_of, with_first_token
from launcher.train.step import Stepper
from launcher.train.stragglers import Stragglers
from launcher.train.supervision import Supervision
from launcher.train.world import World
from pretrain_kernels.distillation import Blend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rig:
    stepper: Stepper
    evaluator: Evaluator
    saver: Saver
    stragglers: Stragglers
    memory: PeakMemory
    supervision: Supervision
    compiled: CompileCache | None
    buffers: BufferState

    @classmethod
    def of(
        cls,
        intent: Intent,
        recipe: Recipe,
        stepper: Stepper,
        lock: RunLock | None,
        memory: PeakMemory,
        supervision: Supervision,
    ) -> "Rig":
        engine, world = stepper.engine, stepper.world
        saver = Saver(
            Path(intent.recipe.output),
            # An early stop exports the best checkpoint, whatever else is kept.
            recipe.checkpoint.model_copy(update={"keep_best": True})
            if recipe.eval.patience
            else recipe.checkpoint,
            intent.shape.tensors(),
            group=world.saver_group,
            replica=engine.replica,
            stream=engine.streams,
            extra_files=intent.files,
            lock=lock,
        )
        saver.reserve(engine.slices)
        evaluator = Evaluator(
            engine.evaluating,
            stepper.objective,
            world,
            stepper.micro_batch,
            intent.tokenizer,
            engine.network.split,
            stepper.attention,
        )
        compiled = CompileCache(recipe, world.device) if recipe.train.compile else None
        if compiled:
            compiled.load()
        stragglers = Stragglers(engine.network.blocks, world)
        buffers = BufferState(engine.network.module, intent.shape, world)
        return cls(stepper, evaluator, saver, stragglers, memory, supervision, compiled, buffers)


def build_stepper(intent: Intent, recipe: Recipe, engine: Engine, world: World) -> Stepper:
    """`recipe` has no `auto` left, and the engine is filled."""
    if not isinstance(intent.shape, ModelShape):
        for note in intent.shape.notes(intent.shape.outline):
            log.info("%s", note)
    # Until a kernel is chosen, only torch's own run.
    with preferring("flash"):
        with engine.evaluating() as model, (seen := HeadsSeen()):
            engine.network.inspect(
                lambda tokens, readout: model(world.put(tokens), readout), recipe.train.loss == "fused"
            )
        objective = _objective(intent, recipe, world, engine.network.split)
    assert isinstance(recipe.train.micro_batch, int)
    attention = _attention(intent.shape, recipe, world, seen)
    prepare_to_prefer(attention, world.device)
    return Stepper(
        engine,
        objective,
        world,
        recipe.train.micro_batch,
        recipe.optimizer.clip,
        attention,
    )


def _attention(shape: Blueprint, recipe: Recipe, world: World, seen: HeadsSeen) -> str:
    """Rank 0's choice, so that all ranks round alike."""
    train, masks = recipe.train, recipe.data.mask_documents
    if train.attention not in ("auto", "flash3"):
        return train.attention
    is_ours = isinstance(shape, ModelShape)
    if train.attention == "flash3" and not is_ours:
        raise SettingError(
            "train.attention",
            "train.attention is flash3, which needs the built-in decoder: it would fail on another model's "
            "dropout. Use auto or flash.",
        )
    heads = _own_heads(shape, recipe.parallel) if isinstance(shape, ModelShape) else seen.heads
    if world.device.type != "cuda" or heads is None or (train.attention == "auto" and train.deterministic):
        return "flash"
    size = (int(train.micro_batch), recipe.data.seq_len, *heads)
    trial = Trial(*size, DTYPES[train.precision], world.device, recipe.model.dropout, masks)
    chosen: str = train.attention
    if chosen == "auto":
        # Not `math`, which holds every score.
        names = ["flash", *["flash3"] * is_ours, *["cudnn", "efficient"] * (not masks)]
        chosen = on_rank_zero(lambda: choose(trial, names), world.host_group)
        log.info("The attention kernel is %s.", chosen)
    if chosen == "flash3":
        on_all_ranks(lambda: check_flash3(trial), world.host_group)
    return chosen


def _own_heads(shape: ModelShape, parallel: Parallel) -> tuple[int, int, int]:
    """A rank's query heads and key heads, and their width."""
    together = parallel.tensor * parallel.context
    heads = shape.heads // together
    return heads, math.gcd(max(shape.kv_heads // together, 1), heads), shape.head_dim


def _objective(intent: Intent, recipe: Recipe, world: World, split: Split) -> Objective:
    train, distill, teacher = recipe.train, recipe.distill, intent.teacher
    if distill is None or teacher is None:
        return next_token(train, split)
    blueprint = teacher.origin.blueprint(recipe.trust_code)
    precision = distill.teacher_precision(train.precision)
    is_sharded = distill.shards_teacher(blueprint.parameters, train.precision)
    shards = (recipe.parallel.shard_size or world.size) if is_sharded else 1
    log.info(
        "The teacher has %s parameters, in %s%s.",
        f"{blueprint.parameters:,}",
        precision,
        f", sharded over {shards} ranks" if shards > 1 else "",
    )
    network = build_network(blueprint, recipe, world.device, 0.0, precision)
    if train.compile:
        compile_blocks(network.blocks, whole=network.is_ours)
    with teacher.origin.weights(blueprint) as fill:
        frozen = Frozen(network, fill, DTYPES[precision], world.device, shards)
    blend = Blend(distill.alpha, distill.temperature, teacher.shared_vocab)
    prompted = with_first_token(frozen, teacher.origin.bos_id() if distill.bos else None)
    return Distillation(prompted, blend, train.loss == "fused", way_of(train))
