"""Build a recipe's model, parallelize it, and shard it with the engine that the recipe names."""

import logging
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

from launcher.core.errors import SettingError
from launcher.engines.base import Engine
from launcher.engines.deepspeed_config import deepspeed_config, kept_blocks
from launcher.model.spec import ModelSpec
from launcher.optim.build import ShardedOptimizer
from launcher.optim.custom import OptimizerFactory
from launcher.optim.spec import OptimizerSpec
from launcher.parallel.mesh import Meshes
from launcher.parallel.parallelize import parallelize
from launcher.recipe.layout import Layout
from launcher.recipe.schema import Recipe, masked_end


def build_engine(
    recipe: Recipe,
    layout: Layout,
    spec: ModelSpec,
    device: torch.device,
    optimizer_factory: OptimizerFactory | None = None,
) -> Engine:
    """Build the sharded model and its optimizer. The weights are undefined until `Engine.fill`."""
    precision, seq_len = recipe.train.precision, recipe.data.seq_len
    model = spec.build(device, precision, recipe.model.dropout, masked_end(recipe.data))
    meshes = Meshes.of(layout.dims, device, spec.vocab)
    model = parallelize(model, meshes, layout, recipe.train, seq_len, device)
    optimizer_for = partial(
        ShardedOptimizer,
        spec=OptimizerSpec.of(recipe.optimizer, spec),
        parameters=spec.parameters(),
        factory=optimizer_factory,
    )
    if meshes.pipeline:
        from launcher.engines.pipeline import PipelineEngine

        return PipelineEngine(model, meshes, layout, precision, optimizer_for, device)

    kept = 0
    if spec.shape:
        rank_tokens = layout.micro_batch * seq_len / meshes.ranks
        kept = kept_blocks(spec.shape, rank_tokens, layout.dims.tp, layout.activation_checkpointing)

    if layout.engine == "fsdp":
        from launcher.engines.fsdp import FsdpEngine

        return FsdpEngine(model, meshes, layout, precision, optimizer_for, device, kept)

    _import_deepspeed(device)
    from launcher.engines.deepspeed import DeepSpeedEngine

    config = deepspeed_config(layout, spec, precision, recipe.parallel.nvme_path, gpu=device.type == "cuda")
    return DeepSpeedEngine(model, layout, config, precision, optimizer_for, device, kept)


def _import_deepspeed(device: torch.device) -> None:
    # DeepSpeed picks its device when it is imported, and would take a GPU despite `device: cpu`.
    os.environ["DS_ACCELERATOR"] = device.type
    # It builds its NVMe operation with ninja, which lies in a virtual environment that may not be activated.
    os.environ["PATH"] = os.pathsep.join(
        [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    )
    from deepspeed.accelerator import get_accelerator

    if (chosen := get_accelerator().device_name()) != device.type:
        raise SettingError(
            "train.device",
            f"This run is on {device.type}, but DeepSpeed has already chosen {chosen} for this process, and "
            "cannot change. Start a new process, or use parallel.engine: fsdp.",
        )
    # It logs to standard output, which is for results.
    for handler in logging.getLogger("DeepSpeed").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    # Meant for DeepSpeed's authors: it calls collectives by their old names.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
