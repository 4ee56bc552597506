"""A checkpoint's weights as a Hugging Face model folder, written by one process a few rows at a time."""

import json
import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import ValidationError

from launcher.checkpoint.export_folder import RECORD, Record, adopt, read_record, scratch, staged
from launcher.checkpoint.files import write_new
from launcher.checkpoint.hf_import import HEAD, INDEX_FILE, SINGLE_FILE
from launcher.checkpoint.load import Reader
from launcher.checkpoint.manifest import TOKENIZER, Manifest, check_files, read_extra_files, read_manifest
from launcher.checkpoint.shard import cut, frame_header
from launcher.errors import InputError
from launcher.recipe.hf_config import BUFFERS_FILE, CONFIG_FILE, config_from_shape, read_config
from launcher.recipe.schema import Model
from launcher.recipe.shape import resolve_shape
from launcher.slices import WEIGHT, Box, Shape, Slice

log = logging.getLogger(__name__)

Dtype = Literal["fp32", "bf16"]

MAX_SHARD_BYTES = 5 * 10**9
_CHUNK_BYTES = 32 << 20
_DTYPES = {"fp32": (torch.float32, "F32"), "bf16": (torch.bfloat16, "BF16")}


@dataclass(frozen=True)
class _OutputShard:
    tensors: dict[str, Shape]
    names: dict[str, str]
    """What each is called in the file."""
    dtype: Dtype

    @property
    def data_bytes(self) -> int:
        return sum(map(math.prod, self.tensors.values())) * _DTYPES[self.dtype][0].itemsize

    @property
    def size(self) -> int:
        return len(self.header()) + self.data_bytes

    def header(self) -> bytes:
        dtype, code = _DTYPES[self.dtype]
        entries, start = {}, 0
        for name, shape in self.tensors.items():
            stop = start + math.prod(shape) * dtype.itemsize
            entries[self.names[name]] = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
            start = stop
        return frame_header({"__metadata__": {"format": "pt"}, **entries})


def default_dtype(manifest: Manifest) -> Dtype:
    return "fp32" if _setting(manifest, "train", "precision") == "fp32" else "bf16"


def export(checkpoint: Path, out: Path, dtype: Dtype, max_shard_bytes: int = MAX_SHARD_BYTES) -> None:
    with Reader(checkpoint) as reader:
        manifest = reader.manifest
        check_files(checkpoint, manifest)
        model, carried = _model(checkpoint, manifest), read_extra_files(checkpoint, manifest)
        if "tokenizer.json" not in carried:
            log.warning("%s was trained without a tokenizer, so the export has none.", checkpoint)
        documents = _configs(checkpoint, manifest, model, dtype, carried)
        # A model with its own code is not run here, and its tensors have one name in memory and in files.
        converts = bool(model.hf) and not any(name.endswith(".py") for name in carried)
        names = {
            name: name if model.is_foreign or name == HEAD else f"model.{name}" for name in manifest.tensors
        }
        shards = {} if converts else _plan_shards(manifest.tensors, names, dtype, max_shard_bytes)
        if constants := carried.get(BUFFERS_FILE) if shards else None:
            # One more shard, as far as transformers is concerned.
            shards = {name.replace("model.", "model-weights."): shard for name, shard in shards.items()}
        if shards and SINGLE_FILE not in shards:
            documents[INDEX_FILE] = _index(shards, safetensors.torch.load(constants) if constants else ())
        small = {name: json.dumps(value, indent=2).encode() + b"\n" for name, value in documents.items()}
        # Whatever a checkpoint calls its tokenizer's files, they do not stand in for the model's.
        reserved = {*small, *shards, SINGLE_FILE, INDEX_FILE, RECORD}
        small |= {name: content for name, content in carried.items() if name not in reserved}
        sizes = {name: shard.size for name, shard in shards.items()} | {
            name: len(small[name]) for name in small
        }
        record = Record(
            checkpoint=manifest.checksum,
            step=manifest.position.step,
            dtype=dtype,
            files=sizes,
            run=manifest.run.id if manifest.run else None,
        )
        with staged(out, record) as stage:
            for name, shard in shards.items():
                _write_weights(stage / name, shard, reader)
            if converts:
                from launcher.checkpoint.export_foreign import save_pretrained

                with scratch(stage) as folder:
                    adopt(stage, record, save_pretrained(reader, folder, _DTYPES[dtype][0], max_shard_bytes))
            for name in sorted(small, key=lambda name: name == CONFIG_FILE):
                write_new(stage / name, small[name])


def is_export_of(out: Path, checkpoint: Path) -> bool:
    """Whether `out` is a complete export of that checkpoint, in any dtype."""
    record = read_record(out)
    if record is None or record.checkpoint != read_manifest(checkpoint).checksum:
        return False
    # People edit configs and templates by hand, and that is no reason to overwrite them.
    return all(
        (out / name).is_file() and (not name.endswith(".safetensors") or (out / name).stat().st_size == size)
        for name, size in record.files.items()
    )


def _setting(manifest: Manifest, section: str, key: str) -> Any:
    keys = manifest.recipe.get(section)
    return keys.get(key) if isinstance(keys, dict) else None


def _model(checkpoint: Path, manifest: Manifest) -> Model:
    # Only the model's keys are read, so a change to the rest of the recipe's schema cannot block an export.
    try:
        model = Model.model_validate(manifest.recipe.get("model"))
        shape = None if model.is_foreign else resolve_shape(model)
    except (ValidationError, InputError) as error:
        raise InputError(
            f"{checkpoint} cannot be exported: its recipe gives no decoder's shape. {error}"
        ) from error
    if shape and (shape.layers > len(manifest.tensors) or shape.tensors() != manifest.tensors):
        raise InputError(
            f"{checkpoint} cannot be exported: its tensors are not those of the decoder in its recipe."
        )
    return model


def _plan_shards(
    tensors: dict[str, Shape], names: dict[str, str], dtype: Dtype, max_shard_bytes: int
) -> dict[str, _OutputShard]:
    """A tensor is never split, so one that is over the limit gets a file to itself."""
    groups: list[dict[str, Shape]] = [{}]
    for name, shape in tensors.items():
        if groups[-1] and _OutputShard(groups[-1] | {name: shape}, names, dtype).size > max_shard_bytes:
            groups.append({})
        groups[-1][name] = shape
    files = [f"model-{n:05d}-of-{len(groups):05d}.safetensors" for n in range(1, len(groups) + 1)]
    return {
        name: _OutputShard(group, names, dtype)
        for name, group in zip(files if len(groups) > 1 else [SINGLE_FILE], groups, strict=True)
    }


def _index(shards: dict[str, _OutputShard], constants: Iterable[str]) -> dict[str, Any]:
    files = {shard.names[name]: file for file, shard in shards.items() for name in shard.tensors}
    return {
        "metadata": {"total_size": sum(shard.data_bytes for shard in shards.values())},
        "weight_map": files | dict.fromkeys(constants, BUFFERS_FILE),
    }


def _configs(
    checkpoint: Path, manifest: Manifest, model: Model, dtype: Dtype, tokenizer: dict[str, bytes]
) -> dict[str, Any]:
    positions = _setting(manifest, "data", "seq_len")
    if not isinstance(positions, int):
        raise InputError("The checkpoint cannot be exported: its recipe has no data.seq_len.")
    ids = _special_ids(tokenizer)
    generation = {key: value for key, value in ids.items() if value is not None}
    if model.factory:
        config = model.model_dump(include={"factory", "options", "vocab"}) | {"seq_len": positions}
    elif model.hf:
        config = read_config(str(checkpoint / TOKENIZER))
        # A model may use its padding id in training, so only the id that ends a text follows the tokenizer.
        config |= {key: value for key, value in generation.items() if key == "eos_token_id"}
    else:
        shape = resolve_shape(model)
        if (scaling := shape.rope_scaling) and scaling.original_seq_len:
            # transformers expects the length that the scaling is meant for, even if this run's was shorter.
            positions = max(positions, round(scaling.original_seq_len * scaling.factor))
        # A null id stays in the config, or transformers would assume its own default.
        config = config_from_shape(shape, positions) | ids
    name = str(_DTYPES[dtype][0]).removeprefix("torch.")
    return {CONFIG_FILE: config | {"dtype": name, "torch_dtype": name}, "generation_config.json": generation}


def _special_ids(tokenizer: dict[str, bytes]) -> dict[str, int | None]:
    ids: dict[str, int | None] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if "tokenizer.json" not in tokenizer:
        return ids
    from tokenizers import Tokenizer

    try:
        vocabulary = Tokenizer.from_buffer(tokenizer["tokenizer.json"])
        named: dict[str, Any] = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            named |= {key: value for key, value in json.loads(tokenizer.get(file, b"{}")).items() if value}
        for key in ids:
            if token := named.get(key.removesuffix("_id")):
                ids[key] = vocabulary.token_to_id(token["content"] if isinstance(token, dict) else token)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        log.warning("The tokenizer's files cannot be parsed, so the config has no special ids: %s", error)
    return ids


def _write_weights(path: Path, shard: _OutputShard, reader: Reader) -> None:
    with path.open("xb") as file:
        file.write(shard.header())
        for name, shape in shard.tensors.items():
            for box in cut(Box.whole(shape), _CHUNK_BYTES):
                rows = torch.empty(box.shape, dtype=torch.float32, device="cpu")
                reader.fill(Slice(name, WEIGHT, box.offset, rows))
                file.write(rows.to(_DTYPES[shard.dtype][0]).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
