"""Keeping ranks in step when a model's path depends on its data.

Engines match the ranks' weights and gradients by their order, not by their names. So if one rank uses an
expert where another uses the next, FSDP2 and ZeRO stages 1 and 2 add the two experts' gradients up, silently.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.errors import SettingError


def may_choose(block: nn.Module) -> bool:
    """Whether it has a list of parts, such as experts, to choose from."""
    return any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in block.modules())


def use_every_parameter(block: nn.Module) -> None:
    """Each gets a gradient, zero if need be. They are complete last in the block, and in a fixed order."""
    forward = block.forward

    def run(*inputs: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*inputs, **named)
        values = [*inputs, *named.values()]
        for place, value in enumerate(values):
            if isinstance(value, Tensor) and value.is_floating_point():
                values[place] = value + torch.stack([each[:0].sum() for each in block.parameters()]).sum()
                break
        return forward(*values[: len(inputs)], **dict(zip(named, values[len(inputs) :], strict=True)))

    block.forward = run


class Route:
    """The order in which a model runs its blocks, and its layers outside them."""

    def __init__(self, module: nn.Module, blocks: Sequence[nn.Module], key: str) -> None:
        self._key = key
        self._taken: list[str] = []
        self._first: list[str] | None = None
        in_blocks = {each for block in blocks for each in block.modules()}
        for name, each in module.named_modules():
            is_layer = each not in in_blocks and next(each.parameters(recurse=False), None) is not None
            if name and (is_layer or each in blocks):
                each.register_forward_pre_hook(partial(self._note, name))

    def begin(self) -> None:
        self._taken = []

    def check(self) -> None:
        """After a forward pass in training."""
        if self._first is None:
            self._first = list(self._taken)  # A model that recomputes blocks itself will run them again.
        if self._taken != self._first and dist.is_initialized() and dist.get_world_size() > 1:
            differing = sorted(set(self._taken) ^ set(self._first))
            what = f"{differing[0]} in only some passes" if differing else "its layers in a changing order"
            raise SettingError(
                self._key,
                f"The model of {self._key} runs {what}, so ranks would mix up their gradients. Only inside "
                "a block may the path vary: make the choice there, or turn off layer drop.",
            )

    def _note(self, name: str, *_: object) -> None:
        self._taken.append(name)
