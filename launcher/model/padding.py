"""transformers zeroes and freezes the embedding of `pad_token_id`. We never pad, so it is a real token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


@contextmanager
def training_every_row() -> Iterator[None]:
    """Build a model whose token embeddings have no padding row. The config keeps its id."""

    def clear(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if isinstance(module, nn.Embedding) and "position" not in name:
            module.padding_idx = None

    # On registration, which is before transformers initialises the weights.
    with register_module_module_registration_hook(clear):
        yield


def drop_padding_outside(config: Any, vocab: int) -> None:
    """torch refuses to build an embedding with such a row."""
    if isinstance(pad_id := getattr(config, "pad_token_id", None), int) and pad_id >= vocab:
        config.pad_token_id = None


def numbers_positions_by_padding(model: nn.Module) -> bool:
    """Whether the padding id is part of the function, as in RoBERTa, whose positions start after it."""
    positions = (each for name, each in model.named_modules() if "position" in name)
    return any(getattr(each, "padding_idx", None) is not None for each in positions)
