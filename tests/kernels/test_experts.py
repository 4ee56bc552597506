"""The experts' products, expert by expert and grouped, beside plain autograd."""

import pytest
import torch

from pretrain_kernels import experts
from pretrain_kernels.experts import Order, linear_collect, spread_linear
from tests.support.device import DEVICE

EXPERTS, HIDDEN, FFN = 6, 24, 16
pytestmark = pytest.mark.device


def ours(x, weights, chosen, is_sorted):
    counts = chosen.flatten().bincount(minlength=EXPERTS)
    order = Order.of_sorted(len(x), counts.cumsum(0).int()) if is_sorted else Order.of(chosen, counts)
    gate, up = spread_linear(x, weights[:2], order)
    return linear_collect(gate * up, weights[2], order)


def plain(x, weights, chosen, _):
    gate, up, down = (each.unflatten(0, (EXPERTS, -1))[chosen] for each in weights)
    inner = torch.einsum("th,tkfh->tkf", x, gate) * torch.einsum("th,tkfh->tkf", x, up)
    return torch.einsum("tkf,tkhf->th", inner, down)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("tokens", "active"), [(37, 3), (37, 1), (1, 2), (0, 1)])
def test_outputs_and_gradients_match_with_experts_that_get_nothing(
    monkeypatch, is_grouped, dtype, bound, tokens, active
):
    monkeypatch.setattr(experts, "is_grouped", lambda order, *_: is_grouped and len(order.pairs) > 0)
    random = torch.Generator().manual_seed(tokens + active)
    chosen = torch.tensor([1, 2, 4, 5])[torch.rand(tokens, 4, generator=random).topk(active).indices]
    chosen = (chosen.sort(0).values if active == 1 else chosen).to(DEVICE)
    shapes = [(tokens, HIDDEN), *[(EXPERTS * FFN, HIDDEN)] * 2, (EXPERTS * HIDDEN, FFN), (tokens, HIDDEN)]
    *values, gradient = (torch.randn(shape, generator=random).to(DEVICE, dtype) for shape in shapes)
    found = []
    for function, kind in ((ours, dtype), (plain, torch.float64)):
        x, *weights = leaves = [each.to(kind, copy=True).requires_grad_() for each in values]
        out = function(x, weights, chosen, active == 1)
        found.append([out, *torch.autograd.grad(out, leaves, gradient.to(kind))])
    for value, expected in zip(*found, strict=True):
        assert value.shape == expected.shape and (value - expected).norm() <= bound * expected.norm()
    assert not any(stack.unflatten(0, (EXPERTS, -1))[[0, 3]].any() for stack in found[0][2:])
