"""Filling an engine: from the run's checkpoint, another run's, a Hugging Face model, or at random."""

from collections.abc import Callable
from pathlib import Path

from launcher import heartbeat
from launcher.checkpoint import store
from launcher.checkpoint.load import Reader, load_latest
from launcher.checkpoint.saved import Saved
from launcher.engines.base import Engine
from launcher.model.init import RandomWeights
from launcher.model.skeleton import OwnWeights
from launcher.origins.choice import first_weights
from launcher.recipe.shape import ModelShape
from launcher.slices import WEIGHT, Slice
from launcher.train.intent import Intent
from launcher.train.world import World


def restore(engine: Engine, intent: Intent, world: World) -> Saved | None:
    """Returns the checkpoint whose position the run goes on from, if any."""
    recipe, shape, run = intent.recipe, intent.shape, Path(intent.recipe.output)

    def everything(reader: Reader) -> None:
        reader.require_tensors(shape.tensors())
        engine.fill(reader.fill, reader.manifest.optimizer_steps)

    def weights_only(fill: Callable[[Slice], None]) -> None:
        def weight_or_zero(piece: Slice) -> None:
            if piece.kind == WEIGHT:
                fill(piece)
            else:
                piece.data.zero_()
            heartbeat.advance()

        engine.fill(weight_or_zero, optimizer_steps=0)

    if manifest := load_latest(run, everything, world.host_group):
        return Saved(store.step_folder(run, manifest.position.step), manifest)
    if intent.saved:
        with Reader(intent.saved.folder) as reader:
            everything(reader)
    elif first := first_weights(recipe, intent.commits):
        with first.weights(shape) as fill:
            weights_only(fill)
    elif isinstance(shape, ModelShape):
        weights_only(RandomWeights(shape, recipe.seed, recipe.model.init_std).fill)
    else:
        must_agree = recipe.model.factory is not None and world.size > 1
        weights_only(OwnWeights(shape.construct, recipe.seed, twice=must_agree).fill)
    return intent.saved
