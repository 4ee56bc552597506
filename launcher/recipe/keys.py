"""The schema seen as a tree of keys: what may stand where, and what a wrong key probably meant."""

import difflib
from collections.abc import Iterator
from typing import get_args

from pydantic.fields import FieldInfo

from launcher.recipe.schema import Recipe, Section, Source
from launcher.recipe.values import show

Key = tuple[str, ...]

SOURCES: Key = ("data", "sources")
ANY_SOURCE = "NAME"

# What transformers, Megatron and DeepSpeed call our keys.
_FOREIGN_NAMES = {
    "batch_size": "train.global_batch",
    "block_size": "data.seq_len",
    "bf16": "train.precision",
    "d_model": "model.hidden",
    "dataset": "data.sources",
    "dim": "model.hidden",
    "dtype": "train.precision",
    "eval_steps": "eval.every",
    "fp16": "train.precision",
    "grad_clip": "optimizer.clip",
    "gradient_accumulation_steps": "train.global_batch",
    "gradient_checkpointing": "train.activation_checkpointing",
    "gradient_clipping": "optimizer.clip",
    "intermediate_size": "model.ffn",
    "learning_rate": "optimizer.lr",
    "logging_steps": "log.every",
    "max_grad_norm": "optimizer.clip",
    "num_attention_heads": "model.heads",
    "num_hidden_layers": "model.layers",
    "num_key_value_heads": "model.kv_heads",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "train.micro_batch",
    "save_steps": "checkpoint.every",
}


def section_at(key: Key) -> type[Section] | None:
    """The section whose keys may stand under `key`, if any."""
    if not key:
        return Recipe
    if key[:-1] == SOURCES:
        return Source
    parent = section_at(key[:-1])
    if key == SOURCES or parent is None or key[-1] not in parent.model_fields:
        return None
    annotation = parent.model_fields[key[-1]].annotation
    options = (annotation, *get_args(annotation))
    return next((each for each in options if isinstance(each, type) and issubclass(each, Section)), None)


def all_keys(under: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    """Every key in the schema's order, with a source's keys listed once, under ANY_SOURCE."""
    section = section_at(under)
    if under == SOURCES:
        yield from all_keys((*SOURCES, ANY_SOURCE))
    elif section is not None and under != ("data", "validation"):
        for name, field in section.model_fields.items():
            yield (*under, name), field
            yield from all_keys((*under, name))


def unknown_key_message(key: Key) -> str:
    return f"{show('.'.join(key))} is not a recipe key. {_advice(key[:-1], key[-1])}"


def _advice(parent: Key, name: str) -> str:
    section = section_at(parent)
    if section is None:
        return f"{'.'.join(parent)} takes a value, and has no keys of its own."
    if ":" in name or "=" in name:
        return "Write `key: value`, with a colon and a space."
    siblings = [*section.model_fields, *([] if parent else ["extends"])]
    word = name[:100].lower().replace("-", "_").replace(" ", "_")
    if "." in word and word.split(".")[0] in siblings:
        return f"Only --set takes dotted keys: in a file, indent the rest under `{word.split('.')[0]}:`."
    if close := difflib.get_close_matches(word, siblings, n=1, cutoff=0.85):
        return f"Did you mean {'.'.join((*parent, close[0]))}?"
    if word in _FOREIGN_NAMES:
        return f"Did you mean {_FOREIGN_NAMES[word]}?"
    homes: dict[str, list[str]] = {"extends": ["extends"]}
    for key, _ in all_keys():
        homes.setdefault(key[-1], []).append(".".join(key))
    if word in homes:
        return f"Did you mean {' or '.join(homes[word])}? Check its section and indentation."
    if close := difflib.get_close_matches(word, siblings, n=1):
        return f"Did you mean {'.'.join((*parent, close[0]))}?"
    if close := difflib.get_close_matches(word, list(homes), n=1, cutoff=0.75):
        return f"Did you mean {' or '.join(homes[close[0]])}?"
    return f"The keys here are {', '.join(siblings)}."
