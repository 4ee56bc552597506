"""Open the runs and Hugging Face models that a recipe names, and resolve its model from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from launcher.checkpoint.fetch import as_folder
from launcher.checkpoint.hf_import import (
    HubWeights,
    download_weights,
    has_weights,
    nonzero_output_biases,
    weight_files,
)
from launcher.checkpoint.manifest import TOKENIZER, read_extra_files
from launcher.checkpoint.saved import SavedCheckpoint, names_a_run, open_final, open_named
from launcher.core import hub
from launcher.core.commits import Commits
from launcher.core.errors import InputError, SettingError
from launcher.core.files import checksum
from launcher.core.redaction import same_but_for_secrets
from launcher.core.slices import WeightSource
from launcher.data.tokenizer import Tokenizer, load_tokenizer, read_tokenizer
from launcher.data.tokenizer_files import has_tokenizer
from launcher.model.mup import at_width_ratio
from launcher.model.spec import DecoderSpec, ModelSpec, external_model
from launcher.pretrained.revisions import model_commit, recorded_commit
from launcher.recipe.hf_config import (
    CONFIG_FILE,
    context_of,
    has_output_bias,
    read_config,
    shape_from_config,
    vocab_of,
)
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Model
from launcher.recipe.shape import ModelShape, resolve_shape

if TYPE_CHECKING:
    from launcher.model.external.spec import ExternalModelSpec


_SAMPLED_BYTES = 1 << 16
_INIT_FROM = "model.init_from"


@dataclass(frozen=True)
class ModelSource:
    """An existing model: one of our runs, a Hugging Face folder or a hub id."""

    key: str
    """The recipe key or the flag that names it."""
    source: str
    run: SavedCheckpoint | None
    gets_bos: bool = True
    """Whether its input begins with the BOS token that its tokenizer adds."""
    commit: str | None = None
    """The commit at which all files of a hub model are read."""

    @classmethod
    def open(cls, key: str, source: str, commit: str | None = None) -> ModelSource:
        run = open_named(key, source) if names_a_run(source) else None
        return cls(key, source, run, commit=commit)

    @classmethod
    def named(cls, name: str) -> ModelSource:
        """Open a command's MODEL: a run, a checkpoint, a Hugging Face folder or a hub id."""
        path = as_folder(name)
        if (path / CONFIG_FILE).is_file():
            return cls("MODEL", str(path), None)
        # With runs/ in the working folder, runs/tiyn is a mistake and no hub id.
        if hub.is_model_id(name) and not (len(path.parts) > 1 and path.parent.is_dir()):
            return cls("MODEL", name, None, commit=Commits().of_model(name, None, has_weights))
        return cls("MODEL", name, open_final(path))

    def config(self) -> dict[str, Any]:
        """Read a Hugging Face model's config."""
        return read_config(self.source, self.commit)

    @cached_property
    def has_tokenizer(self) -> bool:
        return bool(self.run.manifest.tokenizer) if self.run else has_tokenizer(self.source, self.commit)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self.has_tokenizer:
            return None
        if self.run:
            return read_tokenizer(self.run.folder / TOKENIZER)
        return load_tokenizer(self.source, self.commit)

    @property
    def vocab(self) -> int | None:
        return self.run.recipe.model.vocab if self.run else vocab_of(self.config())

    @property
    def context(self) -> int:
        """The longest sequence that the model was made for."""
        return self.run.recipe.data.seq_len if self.run else context_of(self.config())

    def bos_id(self) -> int | None:
        """Return the token that the model expects every text to begin with. Our own runs expect none."""
        if self.gets_bos and not self.run and self.tokenizer and self.tokenizer.start_ids:
            return self.tokenizer.start_ids[0]
        return None

    def fingerprint(self) -> str:
        """Hash the weights. Hugging Face files are only sampled, because every rank reads them."""
        if self.run:
            return self.run.manifest.first_checksum or self.run.manifest.checksum
        samples = []
        for path in weight_files(download_weights(self.source, self.commit), self.source):
            with path.open("rb") as file:
                for eighth in range(8):
                    file.seek(path.stat().st_size * eighth // 8)
                    samples.append(file.read(_SAMPLED_BYTES))
        return checksum(b"".join(samples))

    def model_spec(self, trusted: Collection[str]) -> ModelSpec:
        """Return the model that computes what this source does, with its constant buffers."""
        architecture = self.architecture(trusted)
        if self.run and architecture.shape is None:
            files = read_extra_files(self.run.folder, self.run.manifest)
            return replace(_external(architecture), files=files)
        if self.has_nonzero_output_biases():
            architecture = self._hf_model(trusted)
        return self.with_constants(architecture)

    def has_nonzero_output_biases(self) -> bool:
        """Whether it is a Llama with biases on `o_proj`, which the built-in decoder cannot hold."""
        if self.run or not has_output_bias(self.config()):
            return False
        return bool(nonzero_output_biases(self.source, self.commit))

    def architecture(self, trusted: Collection[str]) -> ModelSpec:
        """Return our decoder if it computes the same function, else an external model. Reads no weights."""
        if self.run:
            model, name, carried = self.run.recipe.model, self.run.folder, self.run.folder / TOKENIZER
            if not model.is_external:
                return DecoderSpec(self.decoder_shape())
        elif factory := (config := self.config()).get("factory"):
            model = Model(factory=factory, options=config["options"], vocab=config["vocab"])
            name = carried = Path(self.source)
        else:
            with suppress(InputError):
                return DecoderSpec(self.decoder_shape())
            return self._hf_model(trusted)
        # A checkpoint or an export may be anyone's, and must not be able to name code for us to run.
        if model.factory and model.factory not in trusted:
            raise SettingError(
                self.key,
                f"{name} needs the code of {model.factory}, which would run with your rights. If you trust "
                f"it, add `trust_code: [{model.factory}]` to the recipe, or --trust-code to the command.",
            )
        return external_model(model, seq_len=self.context, vocab=None, trusted=trusted, carried=carried)

    def _hf_model(self, trusted: Collection[str]) -> ModelSpec:
        from launcher.model.external.hugging_face import hf_model

        # It is not trained, so it needs no balance loss.
        options = {"output_router_logits": False}
        return hf_model(
            self.source, options, key=self.key, trusted=self.source in trusted, revision=self.commit
        )

    def decoder_shape(self) -> ModelShape:
        if self.run:
            return resolve_shape(self.run.recipe.model)
        return shape_from_config(self.config(), self.source)

    def with_constants(self, model: ModelSpec, stored_as: ModelSpec | None = None) -> ModelSpec:
        """Add this source's constant buffers to `model`. `stored_as` is its shape here, if that differs."""
        if model.shape:
            return model
        from launcher.model.external.hugging_face import with_buffers_of
        from launcher.model.external.skeleton import final_buffers

        if self.run:
            constants = final_buffers(read_extra_files(self.run.folder, self.run.manifest))
            return replace(_external(model), files={**model.extra_files(), **constants})
        if "factory" in self.config():
            return model
        stored = with_buffers_of(
            partial(download_weights, self.source, self.commit), _external(stored_as or model)
        )
        return replace(_external(model), files={**stored.files, **_external(model).files})

    @contextmanager
    def weights(self, model: ModelSpec) -> Iterator[WeightSource]:
        """Yield the weights with which `model` computes what this source does."""
        ratio = model.shape.width_ratio if model.shape else 1
        if self.run:
            from launcher.checkpoint.load import Reader

            with Reader(self.run.folder) as reader:
                reader.require_tensors(model.tensors())
                yield at_width_ratio(reader, self.decoder_shape().width_ratio if model.shape else 1, ratio)
        elif model.shape or "factory" in self.config():
            yield at_width_ratio(HubWeights(self.source, model.shape, self.commit), 1, ratio)
        else:
            from launcher.model.external.hugging_face import pretrained
            from launcher.model.external.skeleton import ModuleWeights

            yield ModuleWeights(pretrained(download_weights(self.source, self.commit), _external(model)))


def open_init_from(
    recipe: Recipe, commits: Commits, saved: SavedCheckpoint | None = None
) -> ModelSource | None:
    """Open `model.init_from`. On resume, use the run's checkpoint, because the source may no longer exist."""
    if (source := recipe.model.init_from) is None:
        return None
    if saved and saved.recipe.model.init_from == source:
        return ModelSource(_INIT_FROM, source, saved)
    return ModelSource.open(_INIT_FROM, source, model_commit(recipe.model, source, commits))


def choose_model(
    recipe: Recipe,
    saved: SavedCheckpoint | None,
    init_from: ModelSource | None,
    teacher: ModelSource | None,
    tokenizer_size: int | None,
    commits: Commits,
    grown_vocab: int | None = None,
) -> ModelSpec:
    """Resolve the architecture from the recipe, `init_from`, the teacher and the checkpoint.

    No weights are read, so the result lacks the constant buffers of `init_from`. `grown_vocab` replaces the
    vocabulary of `init_from`.
    """
    model = recipe.model.model_copy(update={"vocab": grown_vocab}) if grown_vocab else recipe.model
    if teacher and not (model.vocab or model.hf or init_from):
        # Pad to the teacher's size, or transformers would refuse the student as its draft model.
        vocab = saved.recipe.model.vocab if saved else max(teacher.vocab or 0, tokenizer_size or 0)
        model = model.model_copy(update={"vocab": vocab or None})
    if not model.is_external:
        if init_from and init_from.run and (theirs := init_from.run.recipe.model).is_external:
            raise SettingError(
                _INIT_FROM,
                f"{init_from.source} trained {theirs.hf or theirs.factory}. Name that in this recipe too.",
            )
        base = init_from.decoder_shape() if init_from else None
        base = replace(base, vocab=grown_vocab) if base and grown_vocab else base
        return DecoderSpec(resolve_shape(model, base, tokenizer_size))
    if model.factory and init_from and not init_from.run:
        raise SettingError(
            _INIT_FROM, f"{_INIT_FROM} must be a run's folder or checkpoint when model.factory is set."
        )
    # Prefer a checkpoint's copy of the config: the hub may be unreachable, or have changed.
    runs = [saved] if saved else []
    if init_from and init_from.run and model.revision in (None, init_from.run.recipe.model.revision):
        runs.append(init_from.run)
    same = next((run for run in runs if _is_same_model(model, run.recipe.model)), None)
    hf = None if saved else model.hf
    if same and hf and (copied := recorded_commit(same, hf, same.recipe.model.revision)):
        # So that a later `model.revision` is compared with the commit that the copy came from.
        commits.keep(hub.ref_name("model", hf, model.revision), copied, str(same.folder))
    return external_model(
        model,
        seq_len=recipe.data.seq_len,
        vocab=same.recipe.model.vocab if same else tokenizer_size,
        trusted=recipe.trust_code,
        carried=same.folder / TOKENIZER if same else None,
        commit=model_commit(model, model.hf, commits) if model.hf and not same else None,
    )


def _external(model: ModelSpec) -> ExternalModelSpec:
    assert model.shape is None
    return cast("ExternalModelSpec", model)


def _is_same_model(model: Model, trained: Model) -> bool:
    # The balance loss may be turned on or off, since the config does not decide that.
    ours, theirs = (
        [each.hf, each.factory, each.options | ({"output_router_logits": None} if each.hf else {})]
        for each in (model, trained)
    )
    return same_but_for_secrets(ours, theirs) and model.vocab in (None, trained.vocab)
