"""From a recipe to a sharded model: split, recompute, compile, shard, in that order."""

import logging
import os
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from launcher.core.errors import SettingError
from launcher.engines.base import Engine
from launcher.engines.deepspeed_config import deepspeed_config, kept_blocks
from launcher.model.decoder import Decoder
from launcher.model.documents import check_masking
from launcher.model.parts import ModelParts
from launcher.model.spec import ModelSpec
from launcher.optim.build import OptimizerFactory, build_optimizer
from launcher.parallel.context import split_context
from launcher.parallel.mesh import Meshes
from launcher.parallel.parallelize import check_triton, compile_blocks, recompute, use_fp8, use_triton
from launcher.parallel.tensor import split_tensors
from launcher.recipe.layout import accumulation_steps
from launcher.recipe.schema import Recipe, document_end
from launcher.recipe.sections import Parallel
from launcher.recipe.shape import ModelShape


def build_engine(
    recipe: Recipe, shape: ModelSpec, device: torch.device, own_optimizer: OptimizerFactory | None = None
) -> Engine:
    """The recipe has no `auto` left. The weights are undefined until `Engine.fill`."""
    train = recipe.train
    network = build_network(shape, recipe, device, recipe.model.dropout, train.precision)
    network = _split(network, recipe.parallel, shape.vocab, device)
    if not network.blocks and train.activation_checkpointing not in ("none", 0):
        raise SettingError(
            "train.activation_checkpointing",
            "train.activation_checkpointing recomputes blocks, and the model has none. Keep its blocks in an "
            "nn.ModuleList, or set it to none.",
        )
    if train.kernels == "triton":
        check_triton(device)
        if network.is_ours and not train.compile:
            use_triton(network.blocks)
    if train.precision == "fp8":
        is_zero_3 = (recipe.parallel.engine, recipe.parallel.zero_stage) == ("deepspeed", 3)
        if is_zero_3 and not train.compile and train.activation_checkpointing != "full":
            raise SettingError(
                "train.precision",
                "train.precision is fp8, whose eager layers would keep every block's gathered weights under "
                "deepspeed's stage 3. Compile, recompute in full, or use fsdp.",
            )
        assert isinstance(train.micro_batch, int)
        use_fp8(network.blocks, train.micro_batch * recipe.data.seq_len // recipe.parallel.context, device)
    recompute(network.blocks, train.activation_checkpointing, network.split, compiled=train.compile)
    if train.compile:
        compile_blocks(network.blocks, whole=network.is_ours, overlap=network.split.tensor is not None)
    optimizer_for = partial(build_optimizer, settings=recipe.optimizer, own=own_optimizer)

    assert isinstance(train.micro_batch, int)
    kept = 0
    if isinstance(shape, ModelShape):
        tokens = train.micro_batch * recipe.data.seq_len / network.split.ranks
        kept = kept_blocks(shape, tokens, recipe.parallel.tensor, train.activation_checkpointing)

    if recipe.parallel.engine == "fsdp":
        from launcher.engines.fsdp import FsdpEngine

        return FsdpEngine(network, recipe.parallel, train.precision, optimizer_for, device, kept)

    _import_deepspeed(device)
    from launcher.engines.deepspeed import DeepSpeedEngine

    config = deepspeed_config(
        recipe.parallel,
        train.precision,
        shape,
        micro_batch=train.micro_batch,
        accumulation=accumulation_steps(train.global_batch, train.micro_batch, dist.get_world_size()),
        gpu=device.type == "cuda",
    )
    keeps_all = recipe.parallel.keep_gathered is True
    return DeepSpeedEngine(network, config, train.precision, optimizer_for, device, kept, keeps_all)


def build_network(
    shape: ModelSpec, recipe: Recipe, device: torch.device, dropout: float, precision: str
) -> ModelParts:
    """The recipe's model or its teacher, on the meta device."""
    if not recipe.data.mask_documents:
        return network_of(shape, dropout)
    if isinstance(shape, ModelShape):
        check_masking(device, precision, shape.head_dim, dropout)
    return network_of(shape, dropout, document_end(recipe.data))


def network_of(shape: ModelSpec, dropout: float = 0.0, eos_id: int | None = None) -> ModelParts:
    if isinstance(shape, ModelShape):
        with torch.device("meta"):
            return Decoder(shape, dropout, eos_id).network()
    if eos_id is not None:
        raise SettingError(
            "data.mask_documents",
            f"data.mask_documents needs the built-in decoder, which that of {shape.key} is not. Turn it off.",
        )
    return shape.adapted().network


def _split(network: ModelParts, parallel: Parallel, vocab: int, device: torch.device) -> ModelParts:
    split, model = Meshes.of(parallel.tensor, parallel.context, vocab, device), network.module
    if split.ranks == 1:
        return network
    assert isinstance(model, Decoder), "check_degrees refuses any other"
    if split.context:
        split_context(model, split)
    return replace(network, split=split, offsets=split_tensors(model, split.tensor) if split.tensor else {})


def _import_deepspeed(device: torch.device) -> None:
    # DeepSpeed picks its device when it is imported, and would take a GPU despite `device: cpu`.
    os.environ["DS_ACCELERATOR"] = device.type
    # It builds its NVMe operation with ninja, which lies beside a Python that may not be activated.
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
