"""From a recipe's `model` section to something that can be built. Imports torch only for foreign models."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from launcher.core.errors import SettingError
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Model
from launcher.recipe.shape import ModelShape, with_shape

if TYPE_CHECKING:
    from launcher.model.external.spec import ExternalModelSpec

ModelSpec: TypeAlias = "ModelShape | ExternalModelSpec"


def external_model(
    model: Model,
    *,
    seq_len: int,
    vocab: int | None,
    trusted: Collection[str],
    carried: Path | None = None,
    commit: str | None = None,
) -> ExternalModelSpec:
    """`vocab` is for a recipe that gives none. `carried` is a checkpoint's copy of the model's files.

    Without that, a hub model is read at `commit`.
    """
    from launcher.model.external.factory import factory_model
    from launcher.model.external.hugging_face import RUN_OPTIONS, hf_model, needs_own_code, own_code_refused
    from launcher.recipe.hf_config import BUFFERS_FILE, read_config, vocab_of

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


def fitted(recipe: Recipe, model_spec: ModelSpec, tokenizer_vocab: int | None) -> Recipe:
    """The recipe with what the blueprint settles filled in, if data and model suit each other."""
    if isinstance(model_spec, ModelShape):
        return with_shape(recipe, model_spec)
    if recipe.data.seq_len > model_spec.context:
        raise SettingError(
            "data.seq_len",
            f"data.seq_len is {recipe.data.seq_len}, but the model has {model_spec.context} positions. "
            "Lower it, or raise max_position_embeddings in model.options.",
        )
    if tokenizer_vocab and tokenizer_vocab > model_spec.vocab:
        raise SettingError(
            "model.vocab",
            f"The tokenizer has {tokenizer_vocab} ids, but the model only {model_spec.vocab}. "
            "Use the model's own tokenizer, or raise model.vocab.",
        )
    model_spec.tensors()  # Refuses what cannot be trained, before any data is tokenised.
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"vocab": model_spec.vocab})})
