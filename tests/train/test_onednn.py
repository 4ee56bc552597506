import pytest
import torch

from launcher.train import device


@pytest.fixture(autouse=True)
def _unset_afterwards():
    yield
    device.unset_matmul_precision()


@pytest.fixture
def _any_cpu(monkeypatch):
    monkeypatch.setattr(device, "_suits_this_cpu", lambda: True)


@pytest.mark.usefixtures("_any_cpu")
@pytest.mark.parametrize("sizes", [(17, 33, 65), (256, 192, 4096), (1024, 384, 1024), (384, 2048, 128)])
def test_products_keep_the_precision_of_fp32_whichever_library_takes_them(sizes):
    device.prefer_onednn()
    rows, inner, columns = sizes
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(rows, inner, generator=generator), torch.randn(inner, columns, generator=generator)
    for left in (a, a.T.contiguous().T):
        for right in (b, b.T.contiguous().T):
            # Factors rounded to bf16 would give 1e-2.
            assert (left @ right - a.double() @ b.double()).abs().max() < 2e-5 * inner**0.5


@pytest.mark.usefixtures("_any_cpu")
def test_a_library_that_rounds_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.bfloat16().float(), b))
    device.prefer_onednn()
    assert device.is_matmul_precision_unset() and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.usefixtures("_any_cpu")
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_precision_that_the_process_has_chosen_stays(precision):
    torch.set_float32_matmul_precision(precision)
    device.prefer_onednn()
    assert torch.get_float32_matmul_precision() == precision


@pytest.mark.usefixtures("_any_cpu")
def test_a_gpu_in_the_same_process_keeps_its_precision(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    device.prefer_onednn()
    assert not torch.backends.cuda.matmul.allow_tf32
