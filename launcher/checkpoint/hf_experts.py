"""Translate between our stacks of experts and the tensors of a Hugging Face folder, one for each expert."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from launcher.core.slices import Shape, Slice, WeightSource
from launcher.recipe.hf_experts import moe_family
from launcher.recipe.shape import ModelShape

_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Rows(NamedTuple):
    """The rows of one of our tensors that a folder stores under a name of their own."""

    name: str
    first: int
    shape: Shape


def folder_tensors(shape: ModelShape) -> dict[str, Rows]:
    """List a folder's tensors by their names there, without the prefix `model.`."""
    is_mixtral, tensors = moe_family(shape) == "mixtral", {}
    for name, parameter in (shape.parameters() | shape.biases()).items():
        key = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
        if not parameter.experts:
            tensors[key] = Rows(name, 0, parameter.shape)
            continue
        (owner, projection, _), one = key.rsplit(".", 2), parameter.stacked_shape[1:]
        projection = _MIXTRAL_NAMES[projection] if is_mixtral else projection
        for expert in range(parameter.experts):
            tensors[f"{owner}.{expert}.{projection}.weight"] = Rows(name, expert * one[0], one)
    return tensors


def empty_tensors(shape: ModelShape) -> dict[str, Shape]:
    """List the weights that GLM-4-MoE has even without shared experts. They have no elements."""
    if not shape.moe or shape.moe.shared or moe_family(shape) != "glm4_moe":
        return {}
    sizes = {"gate": (0, shape.hidden), "up": (0, shape.hidden), "down": (shape.hidden, 0)}
    return {
        f"layers.{layer}.mlp.shared_experts.{name}_proj.weight": size
        for layer in shape.sparse_layers
        for name, size in sizes.items()
    }


@dataclass(frozen=True)
class ByFolderNames:
    """A `WeightSource` for a folder's tensors, which reads from one for ours."""

    weights: WeightSource
    tensors: Mapping[str, Rows]

    def fill(self, piece: Slice) -> None:
        rows, (row, *others) = self.tensors[piece.name], piece.offset
        self.weights.fill(Slice(rows.name, piece.kind, (rows.first + row, *others), piece.data))
