"""Buffers that training changes. Checkpoints keep each rank's values, in one file beside the tokenizer."""

from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn

from launcher.recipe.hf_config import BUFFERS_FILE

TRAINED_BUFFERS_FILE = "trained_buffers.safetensors"
"""Its tensors are named `RANK/persistent/NAME` or `RANK/transient/NAME`. Only rank 0's, if all agree."""


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def copy_of(buffer: Tensor) -> Tensor:
    return buffer.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def put_buffer(
    module: nn.Module, name: str, values: Tensor, device: torch.device, *, persistent: bool
) -> None:
    """A buffer that is not persistent, and now has another size or type, is a cache and stays as it is."""
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    current = getattr(owner, attribute, None)
    if current is not None and current.is_sparse:
        setattr(owner, attribute, values.to(device).to_sparse())
    elif current is not None and (current.shape, current.dtype) == (values.shape, values.dtype):
        current.detach().copy_(values)
    elif current is None or persistent:
        owner.register_buffer(attribute, values.to(device, copy=True), persistent=persistent)


def rank_file(buffers: Mapping[str, Tensor], persistent: Mapping[str, object]) -> bytes:
    """One rank's part of the file."""
    kinds = {name: "persistent" if name in persistent else "transient" for name in buffers}
    return safetensors.torch.save({f"{kinds[name]}/{name}": values for name, values in buffers.items()})


def joined_file(ranks: Sequence[bytes]) -> bytes:
    parts = enumerate(map(safetensors.torch.load, ranks))
    return safetensors.torch.save({f"{rank}/{key}": part[key] for rank, part in parts for key in part})


def saved_ranks(file: bytes) -> list[dict[str, tuple[Tensor, bool]]]:
    """Each rank's buffers by name, and whether each is persistent."""
    ranks: dict[int, dict[str, tuple[Tensor, bool]]] = {}
    for key, values in safetensors.torch.load(file).items():
        rank, kind, name = key.split("/", 2)
        ranks.setdefault(int(rank), {})[name] = values, kind == "persistent"
    return [ranks.get(rank, {}) for rank in range(max(ranks, default=0) + 1)]


def final_buffers(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A checkpoint's persistent buffers as one model has them: its constants, and rank 0's trained values."""
    buffers = safetensors.torch.load(files[BUFFERS_FILE]) if BUFFERS_FILE in files else {}
    if TRAINED_BUFFERS_FILE in files:
        first = saved_ranks(files[TRAINED_BUFFERS_FILE])[0]
        buffers |= {name: values for name, (values, persistent) in first.items() if persistent}
    return {BUFFERS_FILE: safetensors.torch.save(buffers, {"format": "pt"})} if buffers else {}


def load_buffers(module: nn.Module, files: Mapping[str, bytes]) -> None:
    """Fill the buffers of a model on the CPU from a checkpoint's files."""
    constants = safetensors.torch.load(files[BUFFERS_FILE]) if BUFFERS_FILE in files else {}
    known = dict(module.named_buffers())
    for name, values in constants.items():
        # Published files may hold them in 16 bits.
        typed = values.to(known[name].dtype) if name in known else values
        put_buffer(module, name, typed, torch.device("cpu"), persistent=True)
    if TRAINED_BUFFERS_FILE in files:
        for name, (values, persistent) in saved_ranks(files[TRAINED_BUFFERS_FILE])[0].items():
            put_buffer(module, name, values, torch.device("cpu"), persistent=persistent)
