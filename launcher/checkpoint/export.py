"""Write a checkpoint's weights as a Hugging Face model folder, from one process."""

import json
import logging
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from huggingface_hub.errors import StrictDataclassError

from launcher.checkpoint.export_config import (
    GENERATION_FILE,
    ID_KEYS,
    PARENT_FILE,
    PROCESSOR_FILES,
    TOKENIZER_FILE,
    Json,
    as_llama,
    carried_parent_files,
    encode,
    export_configs,
    ids_in,
    keeps_ids,
    model_of,
    setting,
    with_dtype,
    with_max_length,
    with_plain_class,
    without_mtp,
)
from launcher.checkpoint.export_folder import RECORD, Record, adopt, read_record, scratch, staged
from launcher.checkpoint.hf_import import HEAD, INDEX_FILE, OUTPUT_BIAS, SINGLE_FILE
from launcher.checkpoint.load import Reader
from launcher.checkpoint.manifest import TOKENIZER, Manifest, check_files, read_extra_files, read_manifest
from launcher.checkpoint.shard import cut, frame_header, header_entries
from launcher.checkpoint.store import SavedCheckpoint
from launcher.core.files import write_new
from launcher.core.slices import WEIGHT, Box, Shape, Slice
from launcher.model.external.hugging_face import hf_model, numbers_positions_by_padding
from launcher.model.external.skeleton import TRAINED_BUFFERS_FILE, final_buffers
from launcher.model.external.spec import ExternalModelSpec
from launcher.recipe.hf_config import BUFFERS_FILE, CONFIG_FILE, has_output_bias, positions_of
from launcher.recipe.sections import Model
from launcher.recipe.shape import resolve_shape

log = logging.getLogger(__name__)

Dtype = Literal["fp32", "bf16"]

MAX_SHARD_BYTES = 5 * 10**9
_CHUNK_BYTES = 32 << 20
_DTYPES = {"fp32": (torch.float32, "F32"), "bf16": (torch.bfloat16, "BF16")}


def export(checkpoint: Path, out: Path, dtype: Dtype, max_shard_bytes: int = MAX_SHARD_BYTES) -> None:
    with Reader(checkpoint) as reader:
        manifest = reader.manifest
        check_files(checkpoint, manifest)
        saved = SavedCheckpoint(checkpoint, manifest)
        model, carried = model_of(saved), read_extra_files(checkpoint, manifest)
        if TOKENIZER_FILE not in carried:
            log.warning("%s was trained without a tokenizer, so the export has none.", checkpoint)
        _warn_of_trouble(saved)
        # transformers may rename tensors on saving. Custom code is not run here, and renames none.
        via_transformers = bool(model.hf) and not any(name.endswith(".py") for name in carried)
        carried |= {**carried_parent_files(saved), **final_buffers(carried)}
        config, generation = export_configs(saved, carried)
        if model.hf:
            config, carried = _external_config(config, carried, checkpoint, is_native=via_transformers)
        config, carried = _with_same_ids(model, config, carried)
        config = with_dtype(config, str(_DTYPES[dtype][0]).removeprefix("torch."))
        documents = {CONFIG_FILE: config, GENERATION_FILE: generation}

        tensors = manifest.tensors | _zero_biases(model, config)
        names = {name: name if model.is_external or name == HEAD else f"model.{name}" for name in tensors}
        shards = {} if via_transformers else _plan_shards(tensors, names, dtype, max_shard_bytes)
        if constants := carried.get(BUFFERS_FILE) if shards and model.hf else None:
            # transformers loads the buffers as one more shard, so the weights need an index.
            shards = {name.replace("model.", "model-weights."): shard for name, shard in shards.items()}
        if shards and SINGLE_FILE not in shards:
            documents[INDEX_FILE] = _index(shards, safetensors.torch.load(constants) if constants else ())
        small = {name: encode(value) for name, value in documents.items()}
        # A file carried in the checkpoint must not replace one of the export's own.
        reserved = {*small, *shards, SINGLE_FILE, INDEX_FILE, RECORD, PARENT_FILE, TRAINED_BUFFERS_FILE}
        if via_transformers:
            reserved.add(BUFFERS_FILE)  # transformers writes the buffers among the weights.
        small |= {name: content for name, content in carried.items() if name not in reserved}
        sizes = {name: shard.size for name, shard in shards.items()}
        sizes |= {name: len(content) for name, content in small.items()}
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
            if via_transformers:
                with scratch(stage) as folder:
                    written = _save_pretrained(reader, carried, folder, _DTYPES[dtype][0], max_shard_bytes)
                    adopt(stage, record, written)
            for name in sorted(small, key=lambda name: name == CONFIG_FILE):
                write_new(stage / name, small[name])


def default_dtype(manifest: Manifest) -> Dtype:
    return "fp32" if setting(manifest, "train", "precision") == "fp32" else "bf16"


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


@dataclass(frozen=True)
class _OutputShard:
    tensors: dict[str, Shape]
    names: dict[str, str]
    """Each tensor's name in the file."""
    dtype: Dtype

    @property
    def data_bytes(self) -> int:
        return sum(map(math.prod, self.tensors.values())) * _DTYPES[self.dtype][0].itemsize

    @property
    def size(self) -> int:
        return len(self.header()) + self.data_bytes

    def header(self) -> bytes:
        dtype, code = _DTYPES[self.dtype]
        tensors = ((self.names[name], shape) for name, shape in self.tensors.items())
        return frame_header(
            {"__metadata__": {"format": "pt"}, **header_entries(tensors, code, dtype.itemsize)}
        )


def _external_config(
    config: Json, files: Mapping[str, bytes], checkpoint: Path, *, is_native: bool
) -> tuple[Json, dict[str, bytes]]:
    """Return a `model.hf`'s trained config with `config`'s special token ids, and the files to export."""
    trained = json.loads(files[CONFIG_FILE])
    ids = {key: config[key] for key in ID_KEYS}
    if not is_native:
        # We cannot tell what a model's own code does with its padding id.
        return _for_serving(config | {"pad_token_id": trained.get("pad_token_id")}), dict(files)
    module: Any = _external_model(checkpoint).meta_module
    if numbers_positions_by_padding(module):
        del ids["pad_token_id"]
    for part in (module.config, module.config.get_text_config(decoder=True)):
        for key, value in ids.items():
            _set_id(part, key, value)
    config = json.loads(module.config.to_json_string(use_diff=False))
    if not any("mtp" in name for name, _ in module.named_parameters()):
        config = without_mtp(config)
    unused = () if config.get("vision_config") else PROCESSOR_FILES
    if config["model_type"] != trained["model_type"]:
        # Such as Mllama, whose language model `AutoModelForCausalLM` finds only under the whole model's type.
        whole = {"model_type": trained["model_type"], "architectures": [type(module).__name__]}
        config = whole | {"text_config": config}
    return _for_serving(config), {name: content for name, content in files.items() if name not in unused}


def _set_id(config: Any, key: str, value: object) -> None:
    """Set a token id as far as the config accepts a list or null. The generation config keeps all EOS ids."""
    for choice in (value, *ids_in(value)[:1]):
        with suppress(StrictDataclassError):
            setattr(config, key, choice)
            return


def _for_serving(config: Json) -> Json:
    """Turn off `output_router_logits`: generation would compute the balance loss and fail on a KV cache."""
    parts = {key: _for_serving(part) for key, part in config.items() if key == "text_config" and part}
    return config | parts | ({"output_router_logits": False} if "output_router_logits" in config else {})


def _external_model(checkpoint: Path) -> ExternalModelSpec:
    return hf_model(str(checkpoint / TOKENIZER), {}, key="model.hf", trusted=False)


def _save_pretrained(
    reader: Reader, files: Mapping[str, bytes], folder: Path, dtype: torch.dtype, max_shard_bytes: int
) -> list[Path]:
    """Save through transformers, with the whole model in memory. Return the weight files and their index."""
    module: Any = replace(_external_model(reader.folder), files=files).skeleton()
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


def _warn_of_trouble(saved: SavedCheckpoint) -> None:
    if saved.manifest.health.blown_up_in_a_row:
        log.warning(
            "The loss was blown up when %s was saved. Judge the export before you use it, and export an "
            "earlier checkpoint if need be.",
            saved.folder,
        )
    if saved.manifest.skipped_in_a_row and not saved.manifest.optimizer_steps:
        log.warning("Every step up to %s was skipped, so the export has the initial weights.", saved.folder)


def _with_same_ids(model: Model, config: Json, files: dict[str, bytes]) -> tuple[Json, dict[str, bytes]]:
    """Adjust the config and files so that `AutoTokenizer` gives the ids used in training, at any length."""
    if model.factory:
        return config, files
    # Without a version, transformers advises a change to a Mistral's tokenizer that would alter its ids.
    config = config | {"transformers_version": version("transformers")}
    if not model.hf:
        parent = json.loads(files.get(PARENT_FILE, b"{}"))
        if not parent or positions_of(config) > positions_of(parent):
            files = with_max_length(files, positions_of(config))
    if not (model.hf or config["model_type"] == "qwen2") or keeps_ids(config, files):
        return config, files
    if not model.hf and has_output_bias(llama := as_llama(config, resolve_shape(model))):
        return llama, files
    return config, with_plain_class(files)


def _zero_biases(model: Model, config: Json) -> dict[str, Shape]:
    if model.is_external or not has_output_bias(config):
        return {}
    shape = resolve_shape(model)
    return {f"layers.{layer}.{OUTPUT_BIAS}": (shape.hidden,) for layer in range(shape.layers)}


def _plan_shards(
    tensors: dict[str, Shape], names: dict[str, str], dtype: Dtype, max_shard_bytes: int
) -> dict[str, _OutputShard]:
    """Group the tensors into files. None is split, so one that is over the limit gets a file to itself."""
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


def _write_weights(path: Path, shard: _OutputShard, reader: Reader) -> None:
    with path.open("xb") as file:
        file.write(shard.header())
        for name, shape in shard.tensors.items():
            for box in cut(Box.whole(shape), _CHUNK_BYTES):
                rows = torch.zeros(box.shape, dtype=torch.float32, device="cpu")
                if name in reader.manifest.tensors:
                    reader.fill(Slice(name, WEIGHT, box.offset, rows))
                file.write(rows.to(_DTYPES[shard.dtype][0]).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
