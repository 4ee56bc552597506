"""Other ways to compute the decoder's blocks, applied from outside: Triton's kernels, and fp8."""

import importlib.util
import os
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from launcher.errors import SettingError
from launcher.model.decoder import Attention, SwiGLU

_FP8_ALIGNMENT = 16


def check_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        problem = "Triton is not installed; it comes with torch's CUDA builds"
    elif device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        problem = "this run has no GPU"
    else:
        return
    raise SettingError("train.kernels", f"train.kernels is triton, but {problem}. Use train.kernels: torch.")


def use_triton(blocks: Sequence[nn.Module]) -> None:
    from pretrain_kernels.triton.rms_norm import rms_norm
    from pretrain_kernels.triton.rope import rope
    from pretrain_kernels.triton.swiglu import swiglu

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


def use_fp8(blocks: Sequence[nn.Module], tokens: int, device: torch.device) -> None:
    """The blocks' projections multiply in fp8, with one scale for each tensor. A CPU emulates that."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise SettingError(
            "train.precision",
            "train.precision is fp8, which needs torchao. Install 'pretrain-launcher[fp8]', or use bf16.",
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
