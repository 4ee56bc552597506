import pytest
import torch
import torch.nn.functional as F

from pretrain_kernels import head
from pretrain_kernels.chunks import chunk_tokens
from pretrain_kernels.cross_entropy import gradient_kernel, linear_cross_entropy
from pretrain_kernels.head import TILE
from pretrain_kernels.split_vocabulary import compiled_halves
from tests.kernels.watch import LargestTensor


def problem(tokens=37, hidden=24, vocab=257, dtype=torch.float32, spread=1.0):
    random = torch.Generator().manual_seed(0)
    x = torch.randn(1, tokens, hidden, generator=random).to(dtype).requires_grad_()
    weight = (torch.randn(vocab, hidden, generator=random) * spread / hidden**0.5).to(dtype).requires_grad_()
    targets = torch.randint(vocab, (1, tokens), generator=random)
    targets[0, ::5] = -100
    return x, weight, targets


def exact(x, weight, targets, scale):
    x, weight = (tensor.detach().double().requires_grad_() for tensor in (x, weight))
    loss = scale * F.cross_entropy((x @ weight.T)[0], targets[0], reduction="sum")
    return loss, *torch.autograd.grad(loss, (x, weight))


def error(value, expected):
    return ((value.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("chunk", [1, 8, 37, 100])
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-6), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)]
)
def test_loss_and_gradients_match_float64_autograd(chunk, dtype, bound):
    x, weight, targets = problem(dtype=dtype)
    loss = 3 * linear_cross_entropy(x, weight, targets, 0.25, chunk=chunk)
    loss.backward()
    assert loss.dtype == torch.float32
    for value, expected in zip((loss, x.grad, weight.grad), exact(x, weight, targets, 0.75), strict=True):
        assert error(value, expected) < bound


@pytest.mark.parametrize("vocab", [TILE - 1, TILE, TILE + 1, 2 * TILE + 77])
def test_a_cpus_tiles_join_up(vocab):
    x, weight, targets = problem(vocab=vocab, spread=3)
    targets[0, 1:5] = torch.tensor([0, vocab - 1, vocab - 1, min(TILE, vocab) - 1])
    loss = linear_cross_entropy(x, weight, targets, 0.5, chunk=16)
    loss.backward()
    for value, expected in zip((loss, x.grad, weight.grad), exact(x, weight, targets, 0.5), strict=True):
        assert error(value, expected) < 1e-6


def test_the_eager_rule_that_gpus_run_in_fp32_matches_autograd():
    logits = 5 * problem()[0][0].detach()
    targets, scales = torch.arange(37) % 24, torch.linspace(0, 2, 37)
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(wide, targets, reduction="none")
    losses = gradient_kernel("eager")(logits, targets[:, None], scales[:, None])
    assert error(losses[:, 0], expected) < 1e-6
    assert error(logits, torch.autograd.grad(expected @ scales.double(), wide)[0]) < 1e-6


def test_huge_logits_do_not_overflow():
    x, weight, targets = problem(vocab=2 * TILE + 1, spread=300)
    loss = linear_cross_entropy(x, weight, targets)
    loss.backward()
    for value, expected in zip((loss, x.grad, weight.grad), exact(x, weight, targets, 1), strict=True):
        assert error(value, expected) < 1e-4


def test_the_loss_scale_keeps_rare_tokens_gradients_alive_in_fp16():
    x, weight, targets = problem(tokens=8, vocab=50_000, dtype=torch.float16, spread=4)
    linear_cross_entropy(x, weight, targets, 4096.0).backward()
    expected = exact(x, weight, targets, 4096.0)[2]
    rare = (expected.norm(dim=1) < 1e-3) & (expected.norm(dim=1) > 1e-4)
    assert rare.sum() > 100
    assert error(weight.grad[rare], expected[rare]) < 0.02


def test_a_batch_of_ignored_targets_gives_zeros():
    x, weight, targets = problem()
    loss = linear_cross_entropy(x, weight, torch.full_like(targets, -100))
    loss.backward()
    assert loss == 0 and not x.grad.any() and not weight.grad.any()


def test_the_loss_is_the_same_without_gradients():
    x, weight, targets = problem()
    with torch.no_grad():
        loss = linear_cross_entropy(x, weight, targets, chunk=8)
    assert loss == linear_cross_entropy(x, weight, targets, chunk=8)


def test_no_tensor_is_as_large_as_the_logits():
    x, weight, targets = problem(tokens=2048, hidden=8, vocab=1000)
    with LargestTensor() as largest:
        linear_cross_entropy(x, weight, targets).backward()
    assert largest.elements == 256 * 1000


def test_a_second_backward_is_an_error_not_a_wrong_gradient():
    loss = linear_cross_entropy(*problem())
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()


@pytest.mark.slow
def test_the_softmax_that_gpus_run_compiled_equals_the_eager_one():
    logits = [(5 * problem()[0][0].detach()).bfloat16() for _ in range(2)]
    for each in logits:
        each[:, 20:] = -torch.inf
    rest = torch.arange(37)[:, None] % 20, torch.linspace(0, 2, 37)[:, None]
    torch.testing.assert_close(
        gradient_kernel("compiled")(logits[0], *rest), gradient_kernel("eager")(logits[1], *rest)
    )
    torch.testing.assert_close(*logits)


def test_a_gpu_adds_each_chunks_product_in_fp32_without_rounding_it(monkeypatch):
    def addmm(total, left, right, dtype, *, beta=1, alpha=1, out):
        assert total is out and total.dtype == dtype == torch.float32 and left.dtype == torch.bfloat16
        return out.addmm_(left.float(), right.float(), beta=beta, alpha=alpha)

    def gradient(chunk):
        x, weight, targets = problem(dtype=torch.bfloat16)
        return torch.autograd.grad(linear_cross_entropy(x, weight, targets, chunk=chunk), weight)[0]

    whole, rounded = gradient(37), gradient(8)
    library = torch.library.Library("aten", "IMPL")
    library.impl("addmm.dtype_out", addmm, "CPU")
    monkeypatch.setattr(head, "_multiplies_into_fp32", lambda *_: True)
    assert (gradient(8) != whole).float().mean() < 0.01 < 0.2 < (rounded != whole).float().mean()


@pytest.mark.slow
def test_the_halves_that_a_split_vocabulary_runs_compiled_on_gpus_match_autograd():
    logits, targets = 5 * problem()[0][0].detach(), torch.arange(37)[:, None] % 24
    scales, wide = torch.linspace(0, 2, 37)[:, None], logits.double().requires_grad_()
    expected = F.cross_entropy(wide, targets[:, 0], reduction="none")
    gradient = torch.autograd.grad(expected @ scales[:, 0].double(), wide)[0]
    summarise, gradient_ = compiled_halves()
    ranks = [
        (F.pad(part, (0, 4), value=-torch.inf), targets % 12 * is_own, is_own)
        for part, is_own in zip(logits.split(12, 1), (targets < 12, targets >= 12), strict=True)
    ]
    summaries = torch.stack([summarise(*rank) for rank in ranks])
    for (own, *rest), wanted in zip(ranks, gradient.split(12, 1), strict=True):
        assert error(gradient_(own, summaries, *rest, scales)[:, 0], expected) < 1e-6
        assert error(own[:, :12], wanted) < 1e-6 and not own[:, 12:].any()


def test_chunks_are_even():
    assert [chunk_tokens(tokens, "cpu") for tokens in (1, 256, 257, 2048)] == [1, 256, 129, 256]
    # On a GPU, all but the last are whole tiles.
    assert [chunk_tokens(tokens, "cuda") for tokens in (1, 4095, 4097, 9000)] == [1, 4095, 2176, 3072]
