"""Measuring a foreign model by running it on tensors that have only a size.

Fake tensors are a private part of torch; tests/model/test_foreign.py fails if an upgrade moves them.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from launcher.errors import Untraceable
from launcher.model.adapter import Adapter

if TYPE_CHECKING:
    from launcher.model.foreign import Foreign

_aten = torch.ops.aten
_MOST_SECONDS = 60


@dataclass(frozen=True)
class Traced:
    """For one sequence, run op by op."""

    blocks: int
    in_blocks: int
    """Their parameters."""
    hidden: int
    flops: float
    block_bytes: int
    """What the largest block keeps for the backward pass, its input included."""
    largest_bytes: int
    """Of any one tensor in a block."""
    other_bytes: int
    """What the rest of the model keeps."""
    logits: int
    """The width of the logits."""
    fused: bool


def trace_model(model: Foreign, seq_len: int, precision: str) -> Traced:
    if isinstance(result := _try_tracing(model, seq_len, precision), str):
        raise Untraceable(f"The model of {model.key} cannot be sized, because {result}.")
    return result


@cache
def _try_tracing(model: Foreign, seq_len: int, precision: str) -> Traced | str:
    adapter, hidden = model.adapted(), model.hidden
    module = adapter.network.module.train()
    try:
        with _quiet(), FakeTensorMode(allow_non_fake_inputs=True), _AsOnAGpu():
            _give_fake_weights(module, torch.float32 if precision == "fp32" else torch.bfloat16)
            return _measure(adapter, torch.zeros(1, seq_len, dtype=torch.int64), hidden)
    except TimeoutError:
        return f"tracing it takes more than {_MOST_SECONDS} s"
    except Exception as error:
        said = str(error).strip().partition("\n")[0][:200]
        return f"it does not run without values ({type(error).__name__}: {said})"


def _measure(adapter: Adapter, tokens: Tensor, hidden: int) -> Traced:
    module, blocks = adapter.network.module, adapter.network.blocks
    with torch.no_grad():
        adapter.try_fusing(lambda: module(tokens, lambda out, _: out), has_values=False)
    weights = {parameter.untyped_storage()._cdata for parameter in module.parameters()}
    kept: dict[int, tuple[int | None, Tensor]] = {}
    inside: list[int | None] = [None]
    widths: list[int] = []

    def keep(tensor: Tensor) -> Tensor:
        if (key := tensor.untyped_storage()._cdata) not in weights:
            kept.setdefault(key, (inside[-1], tensor))
        return tensor

    def enter(number: int, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        inside.append(number)
        widths.extend(each.shape[-1] for each in inputs[:1] if isinstance(each, Tensor))

    with ExitStack() as stack:
        for number, block in enumerate(blocks):
            stack.enter_context(block.register_forward_pre_hook(partial(enter, number)))
            stack.enter_context(block.register_forward_hook(lambda *_: inside.append(None)))
        counter = stack.enter_context(FlopCounterMode(display=False, custom_mapping=_FLOPS))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor))
        logits = module(tokens, lambda hidden, weight: hidden if weight is None else hidden @ weight.T)
    sizes: Counter[int | None] = Counter()
    for owner, tensor in kept.values():
        sizes[owner] += tensor.untyped_storage().nbytes()
    other_bytes = sizes.pop(None, 0)
    # The backward pass does twice the forward's products.
    flops = 3.0 * counter.get_total_flops()
    return Traced(
        blocks=len(blocks),
        in_blocks=sum(parameter.numel() for block in blocks for parameter in block.parameters()),
        hidden=max(widths, default=hidden),
        flops=flops,
        block_bytes=max(sizes.values(), default=0),
        largest_bytes=max((tensor.nbytes for owner, tensor in kept.values() if owner is not None), default=0),
        other_bytes=other_bytes,
        logits=logits.shape[-1],
        fused=adapter.fused,
    )


def _give_fake_weights(module: nn.Module, dtype: torch.dtype) -> None:
    fakes: dict[int, nn.Parameter] = {}
    for owner in module.modules():
        for name, meta in list(owner.named_parameters(recurse=False)):
            fake = fakes.setdefault(id(meta), nn.Parameter(torch.empty(meta.shape, dtype=dtype)))
            fakes[-id(meta)] = meta  # Kept alive, so that its id is not given to another.
            setattr(owner, name, fake)


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    batch, heads, length, width = query
    return int(2 * batch * heads * length * key[2] * (width + value[3]))


_FLOPS = {_aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}


class _AsOnAGpu(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.process_time() + _MOST_SECONDS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.process_time() > self._deadline:
            raise TimeoutError  # A recurrent model's reference code loops over the tokens.
        if func is torch._grouped_mm:
            # Sending every row to the first expert is as much work and memory, and can be faked in fp32.
            return args[0] @ args[1][0]
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) < 5:
            kwargs = (kwargs or {}) | {"dropout_p": 0.0}  # With dropout, a CPU would keep every score.
        return func(*args, **kwargs or {})


@contextmanager
def _quiet() -> Iterator[None]:
    """torch logs a traceback for each operation that it cannot fake."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
