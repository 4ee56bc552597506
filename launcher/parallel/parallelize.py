"""Apply to a model from outside: the kinds of parallelism, kernels, recomputation and compilation."""

import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from launcher.core.errors import SettingError
from launcher.core.torch_private import (
    ALL_TO_ALL,
    ATTENTION_DROPOUT_ARGUMENT,
    REDUCE_SCATTER,
    SCALED_MM,
    UNSAFE_VIEW,
    has_mesh_per_parameter,
    varlen_attention_op,
)
from launcher.model.decoder import Attention, Block, Decoder, SparseBlock, SwiGLU
from launcher.model.parts import ModelParts
from launcher.parallel.context import split_context
from launcher.parallel.expert import split_experts
from launcher.parallel.mesh import Meshes
from launcher.parallel.pipeline import split_stages
from launcher.parallel.tensor import split_tensors
from launcher.recipe.layout import Layout, fp8_conflict, stage_layers
from launcher.recipe.sections import Train

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.addmm.default, SCALED_MM}
_ALWAYS_KEPT = {
    varlen_attention_op(),
    ALL_TO_ALL,
    _aten.max.default,  # One number, for which fp8 reads a whole tensor.
}
_ROUTING = {_aten.topk.default, torch.ops.pretrain.plan_exchange.default}
"""Never recomputed. Compiled kernels may round otherwise the second time, and choose other experts."""
_INTO_EXPERTS = {torch.ops.pretrain.to_experts.default, torch.ops.pretrain.spread_linear.default}
_Q, _K, _V, _O, _GATE, _UP, _DOWN = range(7)
"""The decoder block's matmuls, in order. With experts, the last three are those of the shared ones."""
log = logging.getLogger(__name__)

# These two passes go by dependencies and not by timings, and keep the collectives in their order, so all
# ranks agree. The other way round, most matmuls are done before a collective starts.
_OVERLAP: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}
_FP8_ALIGNMENT = 16


def parallelize(
    model: ModelParts, meshes: Meshes, layout: Layout, train: Train, seq_len: int, device: torch.device
) -> ModelParts:
    """Split, swap kernels, recompute and compile, in that order. An engine then shards the result."""
    if meshes.ranks > 1:
        assert isinstance(model.module, Decoder), "the recipe's checks refuse any other"
        if meshes.context:
            split_context(model.module, meshes)
        if meshes.tensor:
            model = replace(model, offsets=split_tensors(model.module, meshes.tensor))
    if isinstance(model.module, Decoder) and model.module.shape.moe:
        _check_expert_mesh(layout)
        experts = split_experts(model.module, meshes)
        model = replace(model, offsets={**model.offsets, **experts}, experts=experts.keys())
    if meshes.pipeline:
        assert isinstance(model.module, Decoder)
        layers = stage_layers(model.module.shape, seq_len, layout.dims.pp, layout.dims.chunks)
        model = split_stages(model, meshes, layers)
    if not model.blocks and layout.activation_checkpointing not in ("none", 0):
        raise SettingError(
            "train.activation_checkpointing",
            "train.activation_checkpointing recomputes blocks, and the model has none. Keep its blocks in an "
            "nn.ModuleList, or set it to none.",
        )
    if train.kernels == "triton":
        check_triton(device)
        if model.is_decoder and not layout.compile:
            use_triton(model.blocks)
    if train.precision == "fp8":
        check_fp8_layout(layout)
        use_fp8(model.blocks, layout.micro_batch * seq_len // layout.dims.cp, device)
    recompute(model.blocks, layout.activation_checkpointing, meshes, compiled=layout.compile)
    if layout.compile:
        compile_blocks(model.blocks, whole=model.is_decoder, overlap=meshes.tensor is not None)
    return model


def _check_expert_mesh(layout: Layout) -> None:
    if layout.dims.has_expert_mesh and not has_mesh_per_parameter():
        key = "parallel.expert" if layout.dims.ep > 1 else "parallel.tensor"
        raise SettingError(
            key, f"{key} needs a later torch than {torch.__version__} for a model with experts. Install 2.13."
        )


@dataclass(frozen=True)
class _SavePolicy:
    """What selective checkpointing saves besides a block's input, attention's output and received tensors."""

    every: int
    """Save every n-th matmul, starting with the first. With 0, save nothing but the routing."""
    excluded: frozenset[int] = frozenset()
    """The indices of matmuls that are recomputed anyway."""
    residual: bool = False
    """Save the residual stream between attention and the MLP."""
    rotations: bool = False
    """Save q and k after RoPE."""
    random_attention: bool = True
    """Save attention's output even with dropout. A later dropout would then replay with another mask."""
    routing: bool = True
    """Whether to keep `topk`. Not in an external block, which may change its result in place."""


def recompute(
    blocks: Sequence[nn.Module], mode: str | float, meshes: Meshes | None = None, *, compiled: bool = False
) -> None:
    """Apply activation checkpointing.

    `mode` is `none`, `elementwise`, `selective`, `full`, or the share of blocks to recompute in full.
    """
    if mode in ("elementwise", "selective"):
        # One object for all blocks, or each would be compiled anew.
        policy = _save_policy(blocks[0], mode == "selective", meshes or Meshes(), compiled)
        contexts = partial(_contexts, replace(policy, routing=isinstance(blocks[0], Block)))
        for block in blocks:
            block.forward = _checkpointed(block.forward, context_fn=contexts)
            for layer in () if isinstance(block, Block) else block.modules():
                if type(layer) is nn.Linear:
                    layer.register_forward_hook(_clone_output)
        return
    share = {"none": 0.0, "full": 1.0}[mode] if isinstance(mode, str) else mode
    # The first blocks: they are recomputed last, when the others' activations have been freed.
    for block in blocks[: round(share * len(blocks))]:
        options = {"context_fn": _ONLY_ROUTING} if isinstance(block, SparseBlock) else {}
        block.forward = _checkpointed(block.forward, **options)


def _checkpointed(forward: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    def run(*inputs: Any, **named: Any) -> Tensor:
        # torch replays dropout's random numbers only on the devices of the tensors that it is passed.
        tensors = [value for value in named.values() if isinstance(value, Tensor)]

        def call(*given: Any) -> Tensor:
            return forward(*given[: len(inputs)], **named)

        out: Tensor = checkpoint(call, *inputs, *tensors, use_reentrant=False, **options)
        return out

    return run


def _clone_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
    """Clone a saved output, which an external model may change in place. The compiler does this itself."""
    return output if torch.compiler.is_compiling() else output.clone()


def _save_policy(block: nn.Module, selective: bool, meshes: Meshes, compiled: bool) -> _SavePolicy:
    excluded = set()
    if meshes.ranks > 1:
        # Recomputation stops before down_proj, except under ZeRO-3, which never splits a block.
        excluded.add(_DOWN)
    if meshes.tensor:
        # o has the tokens of the whole group until it is scattered. In `selective`, q makes room for that.
        excluded |= {_O, _Q} if selective else {_O}
    if meshes.context and selective:
        excluded |= {_Q, _V}  # They are kept as they are received.
    if selective or not compiled or not isinstance(block, Block):
        return _SavePolicy(
            2 if selective else 1, frozenset(excluded), random_attention=isinstance(block, Block)
        )
    # The compiler drops what it does not need, so these take the place of o, q and k, and save their
    # kernels. A norm of q and k would need both.
    return _SavePolicy(
        1, frozenset(excluded), residual=True, rotations=isinstance(block.self_attn.q_norm, nn.Identity)
    )


def _contexts(policy: _SavePolicy) -> Any:
    # Older releases of torch ask again while recomputing, so each pass must count from the start.
    passes = {is_recompute: _PassState(policy) for is_recompute in (False, True)}
    return create_selective_checkpoint_contexts(partial(_policy_fn, passes))


_ONLY_ROUTING = partial(_contexts, _SavePolicy(every=0))


@dataclass
class _PassState:
    """Decides op by op what one forward or recompute pass through a block saves."""

    policy: _SavePolicy
    matmuls: int = 0
    scatters: int = 0
    after_kept_matmul: bool = False

    def keeps(self, op: Any, inputs: tuple[Any, ...]) -> bool:
        after_kept_matmul, self.after_kept_matmul = self.after_kept_matmul, False
        if op in _ROUTING or not self.policy.every:
            return op in _ROUTING and self.policy.routing
        if op in _INTO_EXPERTS:
            return self.policy.every == 1  # They have each token several times, so `selective` does without.
        if op in _MATMULS:
            keep = self.matmuls % self.policy.every == 0 and self.matmuls not in self.policy.excluded
            self.matmuls, self.after_kept_matmul = self.matmuls + 1, keep
            return keep
        if op == UNSAFE_VIEW:
            # This is how `matmul` returns its result. torch refuses a kept tensor that was changed in
            # place, but would miss a change made through this view, and give a wrong gradient.
            return after_kept_matmul
        if op in ATTENTION_DROPOUT_ARGUMENT:
            return self.policy.random_attention or not any(inputs[ATTENTION_DROPOUT_ARGUMENT[op] :][:1])
        if op == REDUCE_SCATTER:
            self.scatters += 1
            return self.scatters == 1  # The backward pass needs attention's, and not the MLP's.
        if op == _aten.add.Tensor:
            # The residual stream's, and not a rotation's.
            return self.policy.residual and inputs[0].ndim == 3
        if op == _aten.cat.default:
            return self.policy.rotations
        return op in _ALWAYS_KEPT


def _policy_fn(passes: dict[bool, _PassState], ctx: Any, op: Any, *inputs: Any, **_: Any) -> CheckpointPolicy:
    keep = passes[ctx.is_recompute].keeps(op, inputs)
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def can_compile(device: torch.device) -> bool:
    """Try compiling a small function. A compiler, Python's headers or Triton may be missing or broken."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        log.warning(
            "torch.compile does not work on this machine, so training runs eagerly and more slowly (%s). "
            "Install a C++ compiler and Python's headers, or set train.compile: false.",
            reason,
        )
        return False
    return True


def compile_blocks(blocks: Sequence[nn.Module], *, whole: bool = True, overlap: bool = False) -> None:
    """Compile each block. Without `whole`, graph breaks are allowed, which external models often need.

    With `overlap`, matmuls that do not depend on one of the block's collectives overlap with it.
    """
    options = _OVERLAP if overlap else None
    # Compile `forward` and not the module, so that the engines' hooks stay outside the graph.
    for block in blocks:
        block.forward = torch.compile(block.forward, fullgraph=whole, dynamic=False, options=options)


def check_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        problem = "Triton is not installed; it comes with torch's CUDA builds"
    elif device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        problem = "this run has no GPU"
    else:
        return
    raise SettingError("train.kernels", f"train.kernels is triton, but {problem}. Use train.kernels: torch.")


def use_triton(blocks: Sequence[nn.Module]) -> None:
    from pretrain_kernels.triton.blocks import rms_norm, rope, swiglu

    def normalise(norm: nn.RMSNorm, x: Tensor) -> Tensor:
        out: Tensor = rms_norm(x, norm.weight, norm.eps)
        return out

    for module in (module for block in blocks for module in block.modules()):
        if isinstance(module, nn.RMSNorm):
            module.forward = partial(normalise, module)  # type: ignore[method-assign]
        elif isinstance(module, Attention):
            module.rotate = rope
        elif isinstance(module, SwiGLU):
            module.activate = swiglu


def check_fp8_layout(layout: Layout) -> None:
    """Check again, since a machine without a working compiler runs a compiled recipe eagerly."""
    mode = layout.activation_checkpointing
    if conflict := fp8_conflict(layout.engine, layout.zero_stage, mode, compiled=layout.compile):
        raise conflict


def use_fp8(blocks: Sequence[nn.Module], tokens: int, device: torch.device) -> None:
    """Run the blocks' linear layers in fp8, with per-tensor scaling. A CPU emulates that."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise SettingError(
            "train.precision",
            "train.precision is fp8, which needs torchao. Run `pip install torchao`, or use bf16.",
        ) from None
    layers = [module for block in blocks for module in block.modules() if type(module) is nn.Linear]
    if not layers:
        raise SettingError(
            "train.precision", "train.precision is fp8, but no block has an nn.Linear. Use bf16."
        )
    sizes = [tokens, *(size for layer in layers for size in layer.weight.shape)]
    config = Float8LinearConfig(emulate=device.type != "cuda", pad_inner_dim=False)
    if odd := [size for size in sizes if size % _FP8_ALIGNMENT]:
        raise SettingError(
            "train.precision",
            f"train.precision is fp8, which needs each projection's widths, and a micro-batch's tokens, "
            f"to be multiples of {_FP8_ALIGNMENT}. One is {odd[0]}. Change it, or use bf16.",
        )
    for block in blocks:
        convert_to_float8_training(
            block, config=config, module_filter_fn=lambda module, _: type(module) is nn.Linear
        )
