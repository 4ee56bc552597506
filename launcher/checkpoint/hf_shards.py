"""Write weights as the safetensors files of a Hugging Face folder, without holding them in memory."""

import math
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from launcher.checkpoint.hf_import import SINGLE_FILE
from launcher.checkpoint.shard import cut, frame_header, header_entries
from launcher.core.slices import WEIGHT, Box, Shape, Slice, WeightSource
from launcher.recipe.hf_config import BUFFERS_FILE
from launcher.recipe.shape import ROUTER_BIAS

Dtype = Literal["fp32", "bf16"]

MAX_SHARD_BYTES = 5 * 10**9
CHUNK_BYTES = 32 << 20
_ENTRY_BYTES = 256
"""More than a header takes for a tensor, besides its name."""
DTYPES = {"fp32": (torch.float32, "F32"), "bf16": (torch.bfloat16, "BF16")}


def dtype_name(dtype: Dtype) -> str:
    """Return the type's name in a config."""
    return str(DTYPES[dtype][0]).removeprefix("torch.")


@dataclass(frozen=True)
class OutputShard:
    tensors: dict[str, Shape]
    names: dict[str, str]
    """Each tensor's name in the file."""
    dtype: Dtype

    def dtype_of(self, name: str) -> tuple[torch.dtype, str]:
        # Rounding a router's bias would change the experts that it chooses.
        return DTYPES["fp32" if name.endswith(ROUTER_BIAS) else self.dtype]

    def bytes_of(self, name: str, shape: Shape) -> int:
        return math.prod(shape) * self.dtype_of(name)[0].itemsize

    @property
    def data_bytes(self) -> int:
        return sum(self.bytes_of(*each) for each in self.tensors.items())

    @property
    def size(self) -> int:
        return len(self.header()) + self.data_bytes

    def header(self) -> bytes:
        entries = ((self.names[name], shape, self.dtype_of(name)[1]) for name, shape in self.tensors.items())
        return frame_header({"__metadata__": {"format": "pt"}, **header_entries(entries)})


def plan_shards(
    tensors: dict[str, Shape], names: dict[str, str], dtype: Dtype, max_shard_bytes: int
) -> dict[str, OutputShard]:
    """Group the tensors into files. None is split, so one that is over the limit gets a file to itself."""
    shards, at_most = [OutputShard({}, names, dtype)], 0
    for name, shape in tensors.items():
        last, own_bound = shards[-1], _ENTRY_BYTES + 6 * len(names[name]) + shards[-1].bytes_of(name, shape)
        at_most += own_bound
        # The exact size takes long to find, with the thousands of tensors that experts have.
        if last.tensors and at_most > max_shard_bytes:
            at_most = replace(last, tensors=last.tensors | {name: shape}).size
            if at_most > max_shard_bytes:
                shards.append(OutputShard({}, names, dtype))
                at_most = own_bound
        shards[-1].tensors[name] = shape
    files = [f"model-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
    return dict(zip(files if len(shards) > 1 else [SINGLE_FILE], shards, strict=True))


def shard_index(shards: dict[str, OutputShard], constants: Iterable[str]) -> dict[str, Any]:
    files = {shard.names[name]: file for file, shard in shards.items() for name in shard.tensors}
    return {
        "metadata": {"total_size": sum(shard.data_bytes for shard in shards.values())},
        "weight_map": files | dict.fromkeys(constants, BUFFERS_FILE),
    }


def write_weights(path: Path, shard: OutputShard, weights: WeightSource, zeros: Container[str] = ()) -> None:
    """Write one file, a chunk at a time. The tensors in `zeros` are not asked of `weights`."""
    with path.open("xb") as file:
        file.write(shard.header())
        for name, shape in shard.tensors.items():
            for box in cut(Box.whole(shape), CHUNK_BYTES) if all(shape) else ():
                rows = torch.zeros(box.shape, dtype=torch.float32, device="cpu")
                if name not in zeros:
                    weights.fill(Slice(name, WEIGHT, box.offset, rows))
                file.write(rows.to(shard.dtype_of(name)[0]).view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
