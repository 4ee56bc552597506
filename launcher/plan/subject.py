"""Find the shape of a recipe's model, or make a recipe for a model size or a Hugging Face config."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.core.errors import InputError, TransientError
from launcher.model.spec import DecoderSpec, ModelSpec, external_model
from launcher.plan.layouts import ALL_AUTO, NO_DEGREES, changed
from launcher.plan.workload import commits_of, config_source, latest_checkpoint, plannable
from launcher.recipe.degrees import divisors
from launcher.recipe.hf_config import read_config, shape_from_config
from launcher.recipe.load import LoadedRecipe, load_recipe, shipped_folder
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape, resolve_shape

if TYPE_CHECKING:
    from launcher.checkpoint.saved import SavedCheckpoint

TOKENS_PER_PARAMETER = 20
"""The Chinchilla rule for the lowest loss at a given compute."""
VOCAB = 49_152
"""The vocabulary size of the shipped recipes' tokenizer."""
BYTES_VOCAB = 257
SMALLEST, LARGEST = 20e6, 2e12
TEMPLATES = {"125m": 125e6, "1b": 1e9, "7b": 7e9, "13b": 13e9, "70b": 70e9}


def shape_of(
    recipe: Recipe,
    saved: "SavedCheckpoint | None" = None,
    *,
    read_tokenizer: bool = True,
    rough: bool = False,
) -> ModelShape:
    """Resolve the model's shape. Read a config or a tokenizer only if the recipe leaves something to it.

    Without `read_tokenizer`, assume the byte tokenizer's vocabulary in its place, which gives a lower bound.
    With `rough`, guess the sizes of a model that cannot be traced. No run may be refused on such a guess.
    """
    try:
        model = _model_of(recipe, saved, read_tokenizer)
    except (InputError, TransientError):
        # A run that has saved no longer needs the `init_from`, config or tokenizer that it began with.
        if saved or not (saved := _any_checkpoint(recipe)):
            raise
        model = _model_of(recipe, saved, read_tokenizer)
    return plannable(model, recipe.data.seq_len, recipe.train.precision, rough=rough)


def _any_checkpoint(recipe: Recipe) -> "SavedCheckpoint | None":
    """Open the folder's or its parent's, or else the bucket's. All of them have the same model."""
    from launcher.checkpoint.fetch import newest_of

    if saved := latest_checkpoint(recipe.output, recipe.train.branch_from):
        return saved
    with suppress(InputError, TransientError):  # The caller's error says what the plan lacks.
        if recipe.checkpoint.remote and (fetched := newest_of(recipe.checkpoint.remote)):
            return latest_checkpoint(str(fetched), None)
    return None


def _model_of(recipe: Recipe, saved: "SavedCheckpoint | None", read_tokenizer: bool) -> ModelSpec:
    model = recipe.model
    if not (model.is_external or model.init_from or recipe.distill):
        ids = None if model.vocab else _tokenizer_vocab(recipe, saved) if read_tokenizer else BYTES_VOCAB
        return DecoderSpec(resolve_shape(model, None, ids))
    from launcher.data.tokenizer import load_tokenizer
    from launcher.pretrained.revisions import tokenizer_commit
    from launcher.pretrained.source import choose_model, open_init_from
    from launcher.pretrained.teacher import open_teacher
    from launcher.pretrained.tokenizer import find_extension

    commits = commits_of(recipe.output, recipe.train.branch_from)
    named = recipe
    if model.init_from:
        named = changed(named, {"model.init_from": config_source(model.init_from, model.revision, commits)})
    if distill := recipe.distill:
        named = changed(named, {"distill.teacher": config_source(distill.teacher, distill.revision, commits)})
    first = open_init_from(recipe if saved else named, commits, saved)
    teacher = open_teacher(named, commits)
    needs_tokenizer = not (model.vocab or model.hf or teacher or (first and not model.factory))
    ids = (_tokenizer_vocab(recipe, saved) if read_tokenizer else BYTES_VOCAB) if needs_tokenizer else None
    extension, data = None, recipe.data
    is_chosen = data.tokenizer not in (None, model.init_from) and "init_from" not in data.tokenizer_yields_to
    if first and not saved and data.tokenizer and is_chosen and read_tokenizer:
        tokenizer = load_tokenizer(data.tokenizer, tokenizer_commit(recipe, commits))
        extension = find_extension(recipe, first, tokenizer, commits)
    model_spec = choose_model(
        recipe, saved, first, teacher, ids, commits, extension.vocab if extension else None
    )
    model_spec.complete(recipe, None)  # Refuses a sequence that is too long for the model.
    return model_spec


def shape_of_size(parameters: float, vocab: int = VOCAB) -> ModelShape:
    """Design a decoder of about this size in the usual proportions, then adjust its depth to match."""

    def shape(hidden: int, layers: int) -> ModelShape:
        small = hidden < 2048
        heads = hidden // (64 if small else 128)
        ffn = math.ceil(hidden * (8 / 3 if small else 3.5) / 256) * 256
        kv_heads = heads if small else heads // 4
        return ModelShape(layers, hidden, heads, kv_heads, hidden // heads, ffn, vocab, tie_embeddings=small)

    widths = (*range(256, 2048, 256), *range(2048, 8192, 512), *range(8192, 24_577, 2048))
    usual = (shape(hidden, 4 + hidden // 128) for hidden in widths)
    nearest = min(usual, key=lambda each: abs(math.log(each.parameter_count / parameters)))
    extra_layers = round((parameters - nearest.parameter_count) / nearest.block_parameter_count)
    return shape(nearest.hidden, max(1, nearest.layers + extra_layers))


def recipe_for_model(model: str, overrides: Sequence[str] = (), gpus: int | None = None) -> LoadedRecipe:
    """Make a recipe for a shipped recipe's name, a size such as `3b`, a hub id, a folder or a config.json."""
    name = model.lower()
    if name in ("tiny", "tiny-moe", "30b-a3b", "405b", *TEMPLATES):
        return _open_recipe(name, [], overrides, gpus)
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?)([mbt])", name)) and not Path(model).exists():
        parameters = float(match[1]) * {"m": 1e6, "b": 1e9, "t": 1e12}[match[2]]
        if not SMALLEST <= parameters <= LARGEST:
            raise InputError(f"--model {model}: sizes run from 20m to 2t. For others, write a recipe.")
        return recipe_for_shape(shape_of_size(parameters), overrides, gpus)
    config = read_config(model)
    try:
        shape = shape_from_config(config, model)
    except InputError:
        return _recipe_for_hf(model, overrides, gpus)
    return recipe_for_shape(shape, [*_tokenizer_for(model, shape.vocab), *overrides], gpus)


def recipe_for_shape(
    shape: ModelShape, overrides: Sequence[str] = (), gpus: int | None = None
) -> LoadedRecipe:
    scaling = shape.rope_scaling and shape.rope_scaling.model_dump(exclude_none=True)
    own = [
        f"model.{key}={json.dumps(value)}"
        for key, value in (asdict(shape) | {"rope_scaling": scaling}).items()
    ]
    return _open_template(shape.parameter_count, own, overrides, gpus)


def batch_remark(loaded: LoadedRecipe, overrides: Sequence[str], gpus: int | None) -> str | None:
    """Say so if a recipe of this module has another batch than its shipped one, to suit the GPUs."""
    if gpus is None or any("global_batch" in override for override in overrides):
        return None
    usual = load_recipe(loaded.files[0].path).recipe.train.global_batch
    if (batch := loaded.recipe.train.global_batch) == usual:
        return None
    below, above = [n for n in divisors(usual) if n < gpus], [n for n in divisors(usual) if n > gpus]
    counts = " or ".join(map(str, below[-1:] + above[:1]))
    return (
        f"train.global_batch was changed from {usual} to {batch} sequences, so that {gpus} GPUs can split "
        f"it. That is another training run. To keep {usual}, use {counts} GPUs."
    )


def _recipe_for_hf(model: str, overrides: Sequence[str], gpus: int | None) -> LoadedRecipe:
    """Make a `model.hf` recipe, for an architecture that the built-in decoder does not implement."""
    named = [f"model.hf={json.dumps(model)}"]
    recipe = _open_recipe("7b", named, overrides, gpus).recipe
    built = external_model(recipe.model, seq_len=recipe.data.seq_len, vocab=None, trusted=recipe.trust_code)
    own = [*named, *_tokenizer_for(model, built.vocab)]
    if built.context < _open_template(built.parameter_count, own, (), gpus).recipe.data.seq_len:
        own.append(f"data.seq_len={built.context}")
    return _open_template(built.parameter_count, own, overrides, gpus)


def _tokenizer_for(model: str, vocab: int) -> list[str]:
    folder = Path(model).parent if Path(model).is_file() else Path(model)
    if not Path(model).exists() or (folder / "tokenizer.json").exists():
        return [f"data.tokenizer={folder}"]
    # The shipped tokenizer may have more ids than this model.
    return ["data.tokenizer=bytes"] if vocab < VOCAB else []


def _open_template(
    parameters: int, own: list[str], overrides: Sequence[str], gpus: int | None
) -> LoadedRecipe:
    """Load the shipped recipe of the nearest size, with this model and a compute-optimal length."""
    template = min(TEMPLATES, key=lambda name: abs(math.log(TEMPLATES[name] / parameters)))
    length = [f"train.tokens={TOKENS_PER_PARAMETER * parameters}", "schedule.warmup_steps=null"]
    return _open_recipe(template, [*own, *length, "output=runs/planned"], overrides, gpus)


def _open_recipe(name: str, own: list[str], overrides: Sequence[str], gpus: int | None) -> LoadedRecipe:
    """Load a shipped recipe with an `auto` layout, on FSDP2, which alone shards within nodes."""
    path = shipped_folder() / f"{name}.yaml"
    opened = {"parallel.engine": "fsdp"} | NO_DEGREES | ALL_AUTO
    own = [*own, *(f"{key}={value}" for key, value in opened.items())]
    if gpus is not None:
        batch = load_recipe(path).recipe.train.global_batch
        own.append(f"train.global_batch={max(1, round(batch / gpus)) * gpus}")
    return load_recipe(path, [*own, *overrides])


def _tokenizer_vocab(recipe: Recipe, saved: "SavedCheckpoint | None") -> int | None:
    from launcher.data.tokenizer import load_tokenizer
    from launcher.pretrained.revisions import tokenizer_commit
    from launcher.pretrained.tokenizer import choose_tokenizer

    commits = commits_of(recipe.output, recipe.train.branch_from)
    if saved and saved.manifest.tokenizer:
        tokenizer, _ = choose_tokenizer(recipe, saved, None, None, commits, reads_sources=False)
        return tokenizer.vocab_size if tokenizer else None
    spec = recipe.data.tokenizer
    return load_tokenizer(spec, tokenizer_commit(recipe, commits)).vocab_size if spec else None
