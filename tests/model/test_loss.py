"""An odd vocabulary, through every loss and score."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.model.loss import Distillation, NextToken, with_first_token
from pretrain_kernels.distillation import Blend
from pretrain_kernels.split_vocabulary import SplitVocabulary
from tests.kernels.test_cross_entropy import error, problem
from tests.support.layouts import own_world
from tests.support.ranks import on_ranks

VOCAB = 257


class Products(TorchDispatchMode):
    """For each matrix product, whether cuBLAS would find every row of every matrix on 16 bytes."""

    def __init__(self):
        super().__init__()
        self.aligned = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if "mm" in function.name():
            self.aligned.append(all(map(is_aligned, (*args, out))))
        return out


def is_aligned(matrix):
    width = matrix.shape[matrix.stride().index(1)]
    return all(
        size * matrix.itemsize % 16 == 0 for size in (matrix.storage_offset(), max(matrix.stride()), width)
    )


def negative_logits():
    """Padding whose logits were 0 would take nearly all the probability. The chunks have 151 and 150 rows."""
    x, weight, targets = problem(tokens=301, vocab=VOCAB, dtype=torch.float16)
    with torch.no_grad():
        x[..., 0], weight[:, 0] = 2, -4
        targets[0, 1::3] = (x @ weight.T)[0, 1::3].argmax(1)
    return x, weight, targets


def run(objective, x, weight, targets):
    with Products() as products:
        loss = objective.head_fn(targets, targets, torch.zeros(4), 1.0)(x, weight)
        gradients = torch.autograd.grad(loss, (x, weight))
        with torch.no_grad():
            scores = objective.scoring(targets, targets)(x, weight)
    assert len(products.aligned) >= 4 and all(products.aligned)
    return loss.detach(), *gradients, scores[0], scores[1]


def exact(x, weight, targets, teacher_logits=None):
    x, weight = (each.detach().double().requires_grad_() for each in (x, weight))
    counted = targets != -100
    logits = (x @ weight.T)[counted]
    loss = entropy = F.cross_entropy(logits, targets[counted], reduction="sum")
    if teacher_logits is not None:
        loss = (
            entropy + F.kl_div(logits.log_softmax(1), teacher_logits[counted].softmax(1), reduction="sum")
        ) / 2
    hits = (logits.argmax(1) == targets[counted]).sum().double()
    return loss, *torch.autograd.grad(loss, (x, weight)), entropy, hits


def assert_close(found, wanted):
    for value, expected in zip(found, wanted, strict=True):
        assert value.shape == expected.shape and error(value, expected) < 1e-2


@pytest.mark.parametrize("fused", [True, False])
def test_the_next_tokens_loss_is_aligned_and_unchanged_by_padding(fused):
    assert_close(run(NextToken(fused), *negative_logits()), exact(*negative_logits()))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("teachers_vocab", [VOCAB, VOCAB + 2, 384])
def test_distillation_is_aligned_and_unchanged_by_padding(fused, teachers_vocab):
    hidden, head, _ = (each.detach() for each in problem(301, 32, teachers_vocab, torch.float16, spread=2))
    objective = Distillation(lambda _, head_fn, *__: head_fn(hidden, head), Blend(0.5, 1.0, VOCAB), fused)
    taught = hidden.double() @ head[:VOCAB].double().T
    assert_close(run(objective, *negative_logits()), exact(*negative_logits(), taught))


def run_split():
    with own_world() as world:
        x, weight, targets = negative_logits()
        ids = (range(128), range(128, VOCAB))[world.rank]
        objective = NextToken(True, vocabulary=SplitVocabulary(ids, world.host_group))
        return run(objective, x, weight[ids.start : ids.stop], targets)


@pytest.mark.slow
def test_a_split_vocabulary_is_aligned_and_unchanged_by_padding():
    first, second = on_ranks(2, run_split)
    joined = (second[0], first[1] + second[1], torch.cat([first[2], second[2]]), *second[3:])
    assert_close(joined, exact(*negative_logits()))


def test_a_teachers_first_token_reaches_the_hosts_copy_too():
    tokens = torch.tensor([[5, 6], [7, 8]])
    on_device, _, _, on_host = with_first_token(lambda *given: given, 1)(tokens, None, None, tokens.numpy())
    assert on_device.tolist() == on_host.tolist() == [[1, 5, 6], [1, 7, 8]]
