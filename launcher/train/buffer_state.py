"""Save and restore the buffers that training changes in a `model.hf` or `model.factory`."""

import logging
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.checkpoint.manifest import MAX_EXTRA_BYTES, read_extra_files
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.core.collectives import all_gather_json, on_all_ranks
from launcher.core.errors import SettingError
from launcher.core.files import checksum
from launcher.model.external.skeleton import (
    TRAINED_BUFFERS_FILE,
    copy_of,
    joined_file,
    persistent_buffers,
    put_buffer,
    rank_file,
    saved_ranks,
)
from launcher.model.external.spec import ExternalModelSpec
from launcher.model.spec import ModelSpec
from launcher.parallel.mesh import DistributedContext

log = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 16 << 20
"""A larger buffer that is not persistent and has changed its shape, such as a mask, is not saved."""


class BufferState:
    """Tracks changed buffers. Every rank makes one before step 1, and calls its methods at the same steps."""

    def __init__(self, module: nn.Module, model: ModelSpec, world: DistributedContext) -> None:
        self._module, self._world = module, world
        external = model if isinstance(model, ExternalModelSpec) else None  # Engines save the decoder's.
        self._key = external.key if external else None
        self._persistent = persistent_buffers(external.meta_module) if external else {}
        self._initial = {name: copy_of(buffer) for name, buffer in module.named_buffers()}
        self._has_warned = False

    def refuse_changes(self) -> None:
        """Raise if a persistent buffer has changed. Called after step 1, when a refusal loses nothing."""

        def check() -> None:
            if self._key and (changed := sorted(self._changed().keys() & self._persistent)):
                raise SettingError(
                    self._key,
                    f"Training changed the buffer {changed[0]} in the model of {self._key}. Each rank has "
                    "its own, so the result can depend on the layout. Make it a parameter, or register it "
                    "with persistent=False.",
                )

        if self._persistent:
            on_all_ranks(check, self._world.host_group)

    def files(self) -> dict[str, bytes]:
        """Return the changed buffers as files for a checkpoint. Only rank 0 gets the content."""
        if self._key is None:
            return {}
        changed, group = self._changed(), self._world.host_group
        if not self._has_warned and (names := sorted(changed.keys() & self._persistent)):
            self._has_warned = True
            log.warning(
                "Training changed the buffer %s in the model of %s. Checkpoints keep each rank's value, and "
                "the export gets that of rank 0.",
                names[0],
                self._key,
            )
        own = rank_file(changed, self._persistent)
        sizes, checksums = zip(*all_gather_json([len(own), checksum(own)], group), strict=True)
        if max(sizes) == len(rank_file({}, {})):
            return {}
        are_equal = len(set(checksums)) == 1
        if (total := sizes[0] if are_equal else sum(sizes)) > MAX_EXTRA_BYTES * 0.9:
            raise SettingError(
                self._key,
                f"Training changed {total:,} bytes of buffers in the model of {self._key}, which is more "
                "than a checkpoint can hold. Make them parameters, or plain attributes if they are caches.",
            )
        parts = [own] if are_equal else self._gather(own, sizes)
        return {TRAINED_BUFFERS_FILE: joined_file(parts)} if self._world.rank == 0 else {}

    def restore(self, saved: SavedCheckpoint | None) -> None:
        """Set the buffers to their values at a checkpoint, or at the start of the run."""
        if self._key is None:
            return
        values = {
            name: (self._initial[name], name in self._persistent)
            for name in self._changed().keys() & self._initial
        }
        if saved and TRAINED_BUFFERS_FILE in saved.manifest.extra_files:
            ranks = saved_ranks(read_extra_files(saved.folder, saved.manifest)[TRAINED_BUFFERS_FILE])
            if len(ranks) not in (1, self._world.size):
                log.info(
                    "%d ranks saved different buffers. They are assigned to ranks round-robin.", len(ranks)
                )
            values |= ranks[self._world.rank % len(ranks)]
        for name, (value, persistent) in values.items():
            put_buffer(self._module, name, value, self._world.device, persistent=persistent)

    def _changed(self) -> dict[str, Tensor]:
        changed = {}
        for name, buffer in self._module.named_buffers():
            initial = self._initial.get(name)
            is_resized = initial is None or initial.shape != buffer.shape
            if is_resized and name not in self._persistent and buffer.nbytes > _MAX_CACHE_BYTES:
                continue
            values = copy_of(buffer)
            if initial is None or is_resized or not torch.equal(_bytes_of(values), _bytes_of(initial)):
                changed[name] = values
        return changed

    def _gather(self, own: bytes, sizes: Sequence[int]) -> list[bytes]:
        """Gather every rank's bytes on rank 0."""
        mine = torch.frombuffer(bytearray(own.ljust(max(sizes))), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes] if self._world.rank == 0 else []
        dist.gather(mine, parts or None, dst=0, group=self._world.host_group)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=False)]


def _bytes_of(values: Tensor) -> Tensor:
    """View as bytes, so that NaN compares equal to itself."""
    # `contiguous` would leave a single element its stride, which a view as bytes refuses.
    return values.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
