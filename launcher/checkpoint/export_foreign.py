"""Exporting a `model.hf` through transformers, which alone knows how its tensors are named in files."""

from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.load import Reader
from launcher.checkpoint.manifest import TOKENIZER
from launcher.checkpoint.shard import cut
from launcher.model.hugging_face import hf_model
from launcher.slices import WEIGHT, Box, Slice

_CHUNK_BYTES = 32 << 20


def save_pretrained(reader: Reader, folder: Path, dtype: torch.dtype, max_shard_bytes: int) -> list[Path]:
    """Returns the files of weights, and their index. The whole model is in memory meanwhile."""
    module: Any = hf_model(str(reader.folder / TOKENIZER), {}, key="model.hf", trusted=False).skeleton()
    for name, parameter in module.named_parameters():
        whole = Box.whole(tuple(parameter.shape))
        values = torch.empty(whole.shape, dtype=dtype)
        for box in cut(whole, _CHUNK_BYTES):
            reader.fill(Slice(name, WEIGHT, box.offset, rows := torch.empty(box.shape, dtype=torch.float32)))
            values[box.within(whole)] = rows
        # In place, so that tied weights stay tied.
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values))
    module.save_pretrained(folder, max_shard_size=max_shard_bytes)
    return sorted(folder.glob("model*.safetensors*"))
