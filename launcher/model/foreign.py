"""A model that is not our decoder, as found by running its constructor without weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor, nn

from launcher.errors import SettingError, Untraceable
from launcher.model.adapter import Adapter, Forward, find_blocks
from launcher.model.buffers import load_buffers
from launcher.model.skeleton import Constructor, skeleton

_MOST_DIMENSIONS = 5


@dataclass(frozen=True, eq=False)
class Foreign:
    """It answers the questions that the trainer asks of a `ModelShape`."""

    key: str
    """The recipe key that names it."""
    construct: Constructor
    forward_of: Callable[[nn.Module], Forward]
    vocab: int
    context: int
    """The longest sequence that it takes."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """What a checkpoint must carry, so that the model can be built again from it alone."""
    code_fingerprints: Callable[[nn.Module], dict[str, str]] | None = None
    """From the outline, if the code is the user's own."""
    notes: Callable[[nn.Module], list[str]] = lambda outline: []
    """For a run's log: where training differs from a plain call of the model."""
    unused: Callable[[nn.Module], list[str]] = lambda module: []
    """The names of the parameters that text never reaches."""

    def skeleton(self) -> nn.Module:
        module = skeleton(self.construct)
        load_buffers(module, self.files)
        return module

    def adapted(self) -> Adapter:
        module = self.skeleton()
        adapter = Adapter(
            module, self.forward_of(module), key=self.key, vocab=self.vocab, context=self.context
        )
        adapter.network = replace(adapter.network, unused=self.unused(module))
        return adapter

    @cached_property
    def outline(self) -> nn.Module:
        module = skeleton(self.construct)
        named = dict(module.named_parameters())
        if not named:
            raise SettingError(self.key, f"The model of {self.key} has no parameters, so nothing to train.")
        for name, parameter in named.items():
            if problem := _untrainable(parameter):
                raise SettingError(self.key, f"The model of {self.key} has a parameter, {name}, {problem}.")
        for name, each in module.named_modules():
            if getattr(each, "track_running_stats", False):
                raise SettingError(
                    self.key,
                    f"The model of {self.key} keeps running statistics in {name}, which would differ "
                    "between ranks and depend on the layout. Use LayerNorm or RMSNorm.",
                )
        return module

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.outline.named_parameters()}

    @property
    def parameters(self) -> int:
        return _count(self.outline)

    @property
    def block_parameters(self) -> int:
        """Of the largest block, or of the whole model if it has none."""
        return max(map(_count, find_blocks(self.outline)), default=self.parameters)

    @property
    def hidden(self) -> int:
        """The width of the first embedding, which is the usual size of a norm or a bias."""
        widths = (each.embedding_dim for each in self.outline.modules() if isinstance(each, nn.Embedding))
        return next(widths, 1)

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, as traced. A model with no traced product counts six a parameter."""
        from launcher.model.tracing import trace_model

        try:
            return trace_model(self, seq_len, "bf16").flops / seq_len or 6.0 * self.parameters
        except Untraceable:
            return 6.0 * self.parameters


def _count(module: nn.Module) -> int:
    return sum(math.prod(parameter.shape) for parameter in module.parameters())


def _untrainable(parameter: Tensor) -> str | None:
    if not parameter.requires_grad:
        return "that is frozen. Every parameter is trained: make a constant a buffer"
    if not parameter.is_floating_point() or not parameter.numel():
        return f"that is {parameter.dtype} of shape {list(parameter.shape)}. Use floats, and at least one"
    if not 1 <= parameter.ndim <= _MOST_DIMENSIONS:
        return f"of {parameter.ndim} dimensions. Use 1 to {_MOST_DIMENSIONS}: a scalar can have the shape [1]"
    return None
