"""Recomputing changes no gradient."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from launcher.model.decoder import Decoder
from launcher.parallel.parallelize import recompute
from launcher.recipe.shape import resolve_shape
from tests.support.layouts import recipe_for

MODES = ("elementwise", "selective", "full")


def prepared(model, blocks, mode, compiled):
    recompute(blocks, mode, compiled=compiled)
    if compiled:
        torch.compiler.reset()
        for block in blocks:
            # All of compiling that decides what is kept, without the seconds of building kernels.
            block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager_decomp_partition")
    return model


def decoder_gradients(mode, compiled=False, dropout=0.0, eos_id=None, **keys):
    torch.manual_seed(0)
    model = Decoder(resolve_shape(recipe_for(model=keys).model), dropout, eos_id)
    prepared(model, list(model.layers), mode, compiled)
    model(torch.randint(9, (2, 16))).square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("variant", [{}, {"dropout": 0.3}, {"qk_norm": True, "eos_id": 3}], ids=str)
def test_an_eager_decoders_gradients_are_the_same_to_the_bit(variant):
    expected = decoder_gradients("none", **variant)
    for mode in MODES:
        torch.testing.assert_close(decoder_gradients(mode, **variant), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [{"dropout": 0.3}, {"qkv_bias": True}], ids=str)
def test_a_compiled_decoders_gradients_are_the_same(variant):
    with torch._inductor.config.patch(fallback_random=True):
        expected = decoder_gradients("none", compiled=True, **variant)
        torch.testing.assert_close(decoder_gradients("elementwise", compiled=True, **variant), expected)


def test_elementwise_repeats_no_product():
    def flops(mode):
        with FlopCounterMode(display=False) as counter:
            decoder_gradients(mode)
        return counter.get_total_flops()

    assert flops("none") == flops("elementwise") < flops("selective") < flops("full")


class InPlace(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8, bias=bias), nn.Linear(8, 8, bias=bias)

    def forward(self, x):
        return self.down(self.up(x).mul_(2).sin())


class InPlaceByHand(InPlace):
    def forward(self, x):
        return self.down((x @ self.up.weight).mul_(2).sin())


def own_gradients(kind, mode, bias=False, compiled=False):
    torch.manual_seed(0)
    block = kind(bias)
    prepared(block, [block], mode, compiled)(torch.randn(2, 3, 8)).sum().backward()
    return [parameter.grad for parameter in block.parameters()]


@pytest.mark.parametrize(("bias", "compiled"), [(False, False), (True, False), (False, True)])
def test_another_model_may_change_a_layers_output_in_place(bias, compiled):
    for mode in MODES[:2]:
        found = own_gradients(InPlace, mode, bias, compiled)
        torch.testing.assert_close(found, own_gradients(InPlace, "none", bias))


def test_any_other_change_to_a_kept_product_is_refused():
    with pytest.raises(RuntimeError, match="has been mutated"):
        own_gradients(InPlaceByHand, "selective")
