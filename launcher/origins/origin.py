"""A model that exists already, in a run or in Hugging Face's format. Imports torch only to build one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from launcher.checkpoint.files import checksum
from launcher.checkpoint.hf_import import HubWeights, download_weights, nonzero_output_biases, weight_files
from launcher.checkpoint.manifest import TOKENIZER, read_extra_files
from launcher.checkpoint.saved import Saved, open_named
from launcher.checkpoint.store import ever_committed, was_committed
from launcher.data.tokenizer import Tokenizer, load_tokenizer, read_tokenizer
from launcher.data.tokenizer_files import has_tokenizer
from launcher.errors import InputError, SettingError
from launcher.model.blueprint import Blueprint, foreign_model
from launcher.recipe.hf_config import context_of, has_output_bias, read_config, shape_from_config, vocab_of
from launcher.recipe.shape import ModelShape, resolve_shape
from launcher.slices import Slice

_SAMPLED_BYTES = 1 << 16


@dataclass(frozen=True)
class Origin:
    key: str
    """The recipe key or the flag that names it."""
    source: str
    run: Saved | None
    gets_bos: bool = True
    """Whether it is given the first token that its tokenizer adds."""
    commit: str | None = None
    """Of a hub model. All its files are read at this one."""

    @classmethod
    def open(cls, key: str, source: str, commit: str | None = None) -> Origin:
        path = Path(source).expanduser()
        is_run = path.is_dir() and not (path / "config.json").exists()
        is_run = is_run and (was_committed(path) or bool(ever_committed(path)))
        return cls(key, source, open_named(key, source) if is_run else None, commit=commit)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.run.manifest.tokenizer) if self.run else has_tokenizer(self.source, self.commit)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self.has_tokenizer:
            return None
        return (
            read_tokenizer(self.run.folder / TOKENIZER)
            if self.run
            else load_tokenizer(self.source, self.commit)
        )

    @property
    def vocab(self) -> int | None:
        return self.run.recipe.model.vocab if self.run else vocab_of(read_config(self.source, self.commit))

    @property
    def context(self) -> int:
        """The longest sequence that the model was made for."""
        if self.run is None:
            return context_of(read_config(self.source, self.commit))
        return self.run.recipe.data.seq_len

    def bos_id(self) -> int | None:
        """The token with which the model expects every text to begin. Our runs' samples begin anywhere."""
        if self.gets_bos and not self.run and self.tokenizer and self.tokenizer.start_ids:
            return self.tokenizer.start_ids[0]
        return None

    def fingerprint(self) -> str:
        """Of the weights. Other people's files are sampled, since a thousand ranks would each read them."""
        if self.run:
            return self.run.manifest.checksum
        samples = []
        for path in weight_files(download_weights(self.source, self.commit), self.source):
            with path.open("rb") as file:
                for eighth in range(8):
                    file.seek(path.stat().st_size * eighth // 8)
                    samples.append(file.read(_SAMPLED_BYTES))
        return checksum(b"".join(samples))

    def blueprint(self, trusted: Collection[str]) -> Blueprint:
        architecture = self.architecture(trusted)
        if self.run and not isinstance(architecture, ModelShape):
            return replace(architecture, files=read_extra_files(self.run.folder, self.run.manifest))
        if (
            not self.run
            and has_output_bias(read_config(self.source, self.commit))
            and nonzero_output_biases(self.source, self.commit)
        ):
            architecture = self._hf_model(trusted)
        return self.with_constants(architecture)

    def architecture(self, trusted: Collection[str]) -> Blueprint:
        """Our decoder wherever that computes the same function. It needs no weights."""
        if self.run:
            return _blueprint_of_run(self.run, trusted, self.key)
        with suppress(InputError):
            shape = self.decoder_shape()
            # Our attention has no window.
            if shape.sliding_window is None or shape.sliding_window > self.context:
                return shape
        return self._hf_model(trusted)

    def _hf_model(self, trusted: Collection[str]) -> Blueprint:
        from launcher.model.hugging_face import hf_model

        # It is only run, so it needs no balance loss.
        options = {"output_router_logits": False}
        return hf_model(
            self.source, options, key=self.key, trusted=self.source in trusted, revision=self.commit
        )

    def decoder_shape(self) -> ModelShape:
        if self.run:
            return resolve_shape(self.run.recipe.model)
        return shape_from_config(read_config(self.source, self.commit), self.source)

    def with_constants(self, model: Blueprint) -> Blueprint:
        if isinstance(model, ModelShape):
            return model
        from launcher.model.buffers import final_buffers
        from launcher.model.hugging_face import with_buffers_of

        if self.run:
            constants = final_buffers(read_extra_files(self.run.folder, self.run.manifest))
            return replace(model, files={**model.files, **constants})
        return with_buffers_of(partial(download_weights, self.source, self.commit), model)

    @contextmanager
    def weights(self, blueprint: Blueprint) -> Iterator[Callable[[Slice], None]]:
        if self.run:
            from launcher.checkpoint.load import Reader

            with Reader(self.run.folder) as reader:
                reader.require_tensors(blueprint.tensors())
                yield reader.fill
        elif isinstance(blueprint, ModelShape):
            with HubWeights(self.source, blueprint, self.commit) as weights:
                yield weights.fill
        else:
            from launcher.model.hugging_face import pretrained
            from launcher.model.skeleton import fill_from

            model = pretrained(download_weights(self.source, self.commit), blueprint)
            yield lambda piece: fill_from(model.get_parameter(piece.name), piece)


def _blueprint_of_run(run: Saved, trusted: Collection[str], key: str) -> Blueprint:
    model = run.recipe.model
    if not model.is_foreign:
        return resolve_shape(model)
    # A checkpoint may be anyone's, and must not be able to name code for us to run.
    if model.factory and model.factory not in trusted:
        raise SettingError(
            key,
            f"{run.folder} needs the code of {model.factory}, which would run with your rights. If you trust "
            f"it, add `trust_code: [{model.factory}]` to the recipe, or --trust-code to the command.",
        )
    seq_len, carried = run.recipe.data.seq_len, run.folder / TOKENIZER
    return foreign_model(model, seq_len=seq_len, vocab=None, trusted=trusted, carried=carried)
