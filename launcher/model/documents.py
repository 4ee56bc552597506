"""Causal attention that stays inside each of the documents that are packed into a row."""

import inspect
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from launcher.core.errors import SettingError
from launcher.core.torch_private import mark_dynamic

_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # since torch 2.12
_WIDEST_HEAD = 256


@dataclass(frozen=True)
class Bounds:
    """For FlashAttention's variable-length kernel, which builds no mask and skips what lies outside.

    FlexAttention would do as well when compiled, but run eagerly, as in evaluation, it holds all scores.
    """

    starts: Tensor
    """Where each document starts in the rows laid end to end, and then their total length."""

    @classmethod
    def of(cls, begins: Tensor, device: torch.device) -> "Bounds":
        starts = F.pad(begins.flatten(), (0, 1), value=True).nonzero().flatten().int()
        if starts.device.type != device.type:
            starts = starts.pin_memory().to(device, non_blocking=True)
        # Otherwise a block would be compiled anew for each number of documents.
        mark_dynamic(starts, 0)
        return cls(starts)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """All are [batch, seq, heads, head_dim]."""
        assert not dropout, "check_masking refuses it"
        if not _VARLEN_GROUPS_HEADS:
            k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in (k, v))
        mixed = varlen_attn(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            self.starts,
            self.starts,
            q.shape[1],
            q.shape[1],
            window_size=(-1, 0),  # causal
            **({"enable_gqa": True} if _VARLEN_GROUPS_HEADS else {}),  # type: ignore[arg-type]
        )
        assert isinstance(mixed, Tensor)
        return mixed.reshape(q.shape)


@dataclass(frozen=True)
class Mask:
    """For a CPU, which has no such kernel."""

    visible: Tensor
    """[batch, 1, seq, seq]"""

    @classmethod
    def of(cls, begins: Tensor) -> "Mask":
        document = begins.cumsum(1)
        return cls((document[:, :, None] == document[:, None, :]).tril()[:, None])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, self.visible, dropout, enable_gqa=True)
        return mixed.transpose(1, 2)


Documents = Bounds | Mask


def find_documents(tokens: Tensor, eos_id: int, device: torch.device) -> Documents:
    """A document ends with its end-of-text token, or with the row. Tokens on a GPU cost a wait for it."""
    begins = F.pad(tokens[:, :-1] == eos_id, (1, 0), value=True)
    return Bounds.of(begins, device) if _has_kernel(device) else Mask.of(begins.to(device))


def _has_kernel(device: torch.device) -> bool:
    return device.type == "cuda"


def check_masking(device: torch.device, precision: str, head_dim: int, dropout: float) -> None:
    """Refuse what the kernel cannot do, where the only other way would be a mask of seq² elements."""
    if device.type != "cuda":
        return
    needs = {
        "16-bit activations. Set train.precision: bf16": precision == "fp32",
        "attention without dropout. Set model.dropout: 0": dropout > 0,
        f"heads whose width is a multiple of 8, up to {_WIDEST_HEAD}. Change model.head_dim": (
            head_dim % 8 > 0 or head_dim > _WIDEST_HEAD
        ),
    }
    unmet = next((need for need, is_unmet in needs.items() if is_unmet), None)
    if unmet is None and torch.cuda.get_device_capability(device) < (8, 0):
        unmet = "an Ampere GPU or a later one. Use other GPUs"
    if unmet:
        raise SettingError(
            "data.mask_documents",
            f"On a GPU, data.mask_documents uses FlashAttention, which needs {unmet}, or turn masking off.",
        )
