"""Describe a model without building it. Imports torch only to build one, or for an external model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from launcher.core.errors import SettingError
from launcher.core.slices import Shape, WeightSource
from launcher.recipe.hf_config import BUFFERS_FILE, read_config, vocab_of
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Model
from launcher.recipe.shape import ModelShape, ParameterSpec, with_shape

if TYPE_CHECKING:
    import torch

    from launcher.model.external.spec import ExternalModelSpec
    from launcher.model.parts import ModelParts


class ModelSpec(Protocol):
    """A description of the built-in decoder, a `model.hf` or a `model.factory`."""

    @property
    def shape(self) -> ModelShape | None:
        """The built-in decoder's shape. None for an external model."""

    @property
    def vocab(self) -> int: ...

    @property
    def hidden(self) -> int: ...

    @property
    def parameter_count(self) -> int: ...

    @property
    def block_parameter_count(self) -> int:
        """The parameter count of the largest block."""

    def parameters(self) -> dict[str, ParameterSpec]: ...

    def tensors(self) -> dict[str, Shape]:
        """Return the parameters' shapes, as a checkpoint lists them."""

    def build(
        self, device: torch.device, precision: str, dropout: float = 0.0, eos_id: int | None = None
    ) -> ModelParts:
        """Build the model on the meta device, to run on `device`. `eos_id` turns on document masking."""

    def initial_weights(self, seed: int, std: float, ranks: int) -> WeightSource: ...

    def flops_per_token(self, seq_len: int) -> float: ...

    def extra_files(self) -> Mapping[str, bytes]:
        """Return the files that a checkpoint needs for the model to be rebuilt from it alone."""

    def fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of the user's own model code."""

    def notes(self) -> list[str]:
        """Return log lines that say how training differs from a plain call of the model."""

    def complete(self, recipe: Recipe, tokenizer_vocab: int | None) -> Recipe:
        """Fill in the recipe's keys that the model decides. Refuse data that does not suit the model."""


@dataclass(frozen=True)
class DecoderSpec:
    """The `ModelSpec` of the built-in decoder."""

    shape: ModelShape

    @property
    def vocab(self) -> int:
        return self.shape.vocab

    @property
    def hidden(self) -> int:
        return self.shape.hidden

    @property
    def parameter_count(self) -> int:
        return self.shape.parameter_count

    @property
    def block_parameter_count(self) -> int:
        return self.shape.block_parameter_count

    def parameters(self) -> dict[str, ParameterSpec]:
        return self.shape.parameters()

    def tensors(self) -> dict[str, Shape]:
        return self.shape.tensors()

    def build(
        self, device: torch.device, precision: str, dropout: float = 0.0, eos_id: int | None = None
    ) -> ModelParts:
        from launcher.model.decoder import build_decoder

        return build_decoder(self.shape, device, precision, dropout, eos_id)

    def initial_weights(self, seed: int, std: float, ranks: int) -> WeightSource:
        from launcher.model.init import RandomWeights

        return RandomWeights(self.shape, seed, std)

    def flops_per_token(self, seq_len: int) -> float:
        return self.shape.flops_per_token(seq_len)

    def extra_files(self) -> Mapping[str, bytes]:
        return {}

    def fingerprints(self) -> dict[str, str]:
        return {}

    def notes(self) -> list[str]:
        return []

    def complete(self, recipe: Recipe, tokenizer_vocab: int | None) -> Recipe:
        return with_shape(recipe, self.shape)


def external_model(
    model: Model,
    *,
    seq_len: int,
    vocab: int | None,
    trusted: Collection[str],
    carried: Path | None = None,
    commit: str | None = None,
) -> ExternalModelSpec:
    """Describe a `model.hf` or a `model.factory`. `vocab` applies if the recipe gives none.

    `carried` is a checkpoint's copy of the model's files. Without it, a hub model is read at `commit`.
    """
    from launcher.model.external.factory import factory_model
    from launcher.model.external.hugging_face import RUN_OPTIONS, hf_model, needs_own_code, own_code_refused

    if model.factory:
        if (vocab := model.vocab or vocab) is None:
            raise SettingError("model.vocab", "No tokenizer supplies model.vocab. Set it, or data.tokenizer.")
        built = factory_model(model.factory, model.options, vocab=vocab, seq_len=seq_len)
        if carried and (carried / BUFFERS_FILE).is_file():
            return replace(built, files={BUFFERS_FILE: (carried / BUFFERS_FILE).read_bytes()})
        return built
    assert model.hf
    if carried:
        if model.hf not in trusted and needs_own_code(read_config(str(carried))):
            raise own_code_refused(model.hf, "model.hf")
        options = {name: value for name, value in model.options.items() if name in RUN_OPTIONS}
        return hf_model(str(carried), options, key="model.hf", trusted=model.hf in trusted)
    options = model.options
    if model.vocab and model.vocab != vocab_of(read_config(model.hf, commit)):
        options = {"vocab_size": model.vocab, **options}
    return hf_model(model.hf, options, key="model.hf", trusted=model.hf in trusted, revision=commit)
