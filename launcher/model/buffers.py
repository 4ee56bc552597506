"""Checkpoints hold no buffer's current value, so one that training changes must not go unnoticed."""

import logging
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor, nn

from launcher.errors import SettingError

log = logging.getLogger(__name__)


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Any other is by torch's convention a cache, and may change."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


class BufferWatch:
    def __init__(self, module: nn.Module, names: Iterable[str], key: str) -> None:
        self._module, self._key = module, key
        self._known = {name: self._digest(name) for name in names}

    def refuse_changes(self) -> None:
        if problem := self._problem():
            raise SettingError(self._key, problem)

    def warn_of_changes(self) -> None:
        if problem := self._problem():
            log.warning("%s", problem)

    def _problem(self) -> str | None:
        """A buffer that has changed is watched no further."""
        changed = [name for name, known in self._known.items() if self._digest(name) != known]
        if not changed:
            return None
        self._known = {name: known for name, known in self._known.items() if name not in changed}
        return (
            f"Training changed the buffer {changed[0]} in the model of {self._key}. Each rank has its own, "
            "and checkpoints and the export lose it. Make it a parameter, or, if it is a cache that can be "
            "built again, register it with persistent=False."
        )

    def _digest(self, name: str) -> int:
        values = self._module.get_buffer(name).detach().cpu().to_dense().flatten()
        # `contiguous` would leave a single element its stride, which a view as bytes refuses.
        packed = values.clone(memory_format=torch.contiguous_format)
        return xxhash.xxh3_64_intdigest(packed.view(torch.uint8).numpy().tobytes())
