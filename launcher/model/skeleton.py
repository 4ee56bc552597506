"""Running someone else's constructor without holding its weights."""

import math
import random
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.errors import SettingError
from launcher.slices import Box, Slice

Constructor = Callable[[], nn.Module]

_GROUP_ELEMENTS = 1 << 29


def skeleton(construct: Constructor) -> nn.Module:
    """Parameters are on the meta device. Buffers are real, since only the constructor knows their values."""
    with _only(real=(), seed=0):
        return construct()


class OwnWeights:
    """Fills slices with the values that the model's own initialisation gives, in any layout.

    The constructor runs once for each 2 GiB of parameters, with all others on the meta device. So a model
    below that size gets exactly what `torch.manual_seed(seed)` and a plain call would give it.
    """

    def __init__(self, construct: Constructor, seed: int, *, twice: bool = False) -> None:
        """With `twice`, a constructor that gives other weights for the same seed is refused."""
        self._construct, self._seed, self._twice = construct, seed, twice
        with _only(real=(), seed=seed) as created:
            named = dict(construct().named_parameters())
        number = {id(parameter): index for index, parameter in enumerate(created)}
        self._groups: list[Container[int]] = [range(len(created))]
        self._group_of = dict.fromkeys(named, 0)
        # A parameter made by copying a module was not seen being created, so cannot be singled out.
        if _elements(named) > _GROUP_ELEMENTS and all(id(each) in number for each in named.values()):
            total = 0
            for name, parameter in named.items():
                self._group_of[name], total = total // _GROUP_ELEMENTS, total + parameter.numel()
            self._groups = [
                {number[id(named[name])] for name, own in self._group_of.items() if own == group}
                for group in range(max(self._group_of.values()) + 1)
            ]
        self._built: tuple[int, dict[str, nn.Parameter]] | None = None

    def fill(self, piece: Slice) -> None:
        group = self._group_of[piece.name]
        if self._built is None or self._built[0] != group:
            self._built = None
            first = _digests(self._build(group)) if self._twice else {}
            self._built = group, self._build(group)
            if first and (differing := first.items() - _digests(self._built[1]).items()):
                raise SettingError(
                    "model.factory",
                    f"model.factory gives {min(differing)[0]} other values each time, so the ranks would "
                    "start from different weights. Use the global generator of torch, NumPy or random.",
                )
        fill_from(self._built[1][piece.name], piece)

    def _build(self, group: int) -> dict[str, nn.Parameter]:
        # A CPU's generator uses only 32 bits of a seed.
        seed = zlib.crc32(f"{self._seed} {group}".encode()) if group else self._seed
        with _only(self._groups[group], seed):
            return dict(self._construct().named_parameters())


def _digests(named: dict[str, nn.Parameter]) -> dict[str, int]:
    real = {name: each.detach() for name, each in named.items() if not each.is_meta}
    return {
        name: xxhash.xxh3_64_intdigest(each.float().cpu().numpy().tobytes()) for name, each in real.items()
    }


def fill_from(whole: Tensor, piece: Slice) -> None:
    piece.data.copy_(whole.detach()[piece.box.within(Box.whole(tuple(whole.shape)))])


def _elements(named: dict[str, nn.Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in named.values())


@contextmanager
def _only(real: Container[int], seed: int) -> Iterator[list[nn.Parameter]]:
    """Move each new parameter to the meta device, unless its number, in order of creation, is in `real`."""
    created: list[nn.Parameter] = []
    kept: dict[int, nn.Parameter] = {}

    def divert(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or id(parameter) in kept:
            return
        if len(created) not in real:
            # In place, so that a module which is given the same parameter later still shares it.
            meta = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            meta.__dict__.update(parameter.__dict__)
            torch.utils.swap_tensors(parameter, meta)
        created.append(parameter)
        kept[id(parameter)] = parameter

    with _seeded(seed), register_module_parameter_registration_hook(divert):
        yield created


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """All three global generators, or ranks that hold the same weight could start with other values."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
