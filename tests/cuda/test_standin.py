"""The stand-in's own counts, on programs whose answers are known."""

import json
import sys

import pytest

PROGRAM = """
import json, os, torch, torch.distributed as dist, torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from tests.cuda.standin import books, operators

def ones(*size, dtype=torch.bfloat16):
    return torch.ones(size, dtype=dtype, device="cuda")

def products():
    ones(32, 64) @ ones(64, 128)
    ones(3, 32, 64) @ ones(3, 64, 128)
    F.linear(ones(32, 64, dtype=torch.half), ones(128, 64, dtype=torch.half), ones(128, dtype=torch.half))
    ones(5, 32, 64, dtype=torch.float) @ ones(5, 64, 128, dtype=torch.float)
    a, b = (ones(rows, 64, dtype=torch.float8_e4m3fn) for rows in (32, 128))
    scale = ones(dtype=torch.float)
    torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

def misaligned():
    ones(32, 64) @ ones(64, 127)
    ones(32 * 64 + 1)[1:].view(32, 64) @ ones(64, 128)
    ones(32, 64) @ ones(64, 120)

def attention():
    q = ones(2, 4, 256, 64).requires_grad_()
    F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()

def traffic():
    x = torch.empty(1000, dtype=torch.bfloat16, device="cuda")
    x.float().clone().add_(1).view(10, 100).T

def collectives():
    mesh = init_device_mesh("cuda", (3, 8))
    dist.all_gather_into_tensor(ones(8 * 10), ones(10), group=mesh.get_group(1))
    dist.all_to_all_single(ones(8 * 5), ones(8 * 5), group=mesh.get_group(1))
    dist.all_to_all_single(ones(6), ones(6), [1, 2, 3], [1, 2, 3], group=mesh.get_group(0))
    dist.reduce_scatter_tensor(ones(10), ones(3 * 10), group=mesh.get_group(0))
    dist.all_gather_into_tensor(ones(2 * 7), ones(7), group=dist.new_group([0, 5]))
    dist.all_reduce(ones(10, dtype=torch.float))

def waits():
    ones(1).item(), ones(1).tolist()
    torch.cuda.current_stream().record_event().synchronize()
    torch.cuda.synchronize()

def late_events():
    side, held = torch.cuda.Stream(), ones(8192, 8192)
    with torch.cuda.stream(side):
        held @ held
    held.record_stream(side)
    address = held.data_ptr()
    del held
    early = ones(8192, 8192)
    torch.cuda.synchronize()
    return [early.data_ptr() == address, ones(8192, 8192).data_ptr() == address]

def full_card():
    torch.cuda.empty_cache()
    ones(20 << 30)
    held = ones(25 << 30)  # It fits once the cached block is freed.
    try:
        ones(20 << 30)
    except torch.OutOfMemoryError:
        return "refused"

def compiling():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1
    compiled = torch.compile(broken, backend="eager", dynamic=False)
    compiled(ones(2)), compiled(ones(3))

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=24, device_id=0)
found = {}
for case in (late_events, products, misaligned, attention, traffic, collectives, waits, full_card, compiling):
    with operators.tracing() as traced, books.counting() as counts:
        result = case()
    found[case.__name__] = counts | traced | {"result": result}
print(json.dumps(found), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def found(on_standin):
    return json.loads(on_standin(sys.executable, "-c", PROGRAM).stdout)


def test_plain_batched_biased_and_fp8_products_are_counted_by_type(found):
    one = 2 * 32 * 64 * 128
    assert found["products"]["matmul_flops"] == {"bf16": 4 * one, "fp16": one, "fp32": 5 * one, "fp8": one}
    assert found["products"]["launches"]["matmul"] == 5
    assert found["products"]["misaligned_flops"] == {}


def test_an_odd_width_or_offset_is_misaligned(found):
    assert found["misaligned"]["misaligned_flops"] == {"bf16": 2 * 32 * 64 * (127 + 128)}


def test_attention_is_seven_causal_products(found):
    assert found["attention"]["attention_flops"] == 7 * 2 * 4 * 256 * 256 * 64


def test_kernels_move_their_operands_and_views_nothing(found):
    assert found["traffic"]["traffic"] == {
        "cast": {"calls": 1, "bytes": 2000 + 4000},
        "copy": {"calls": 1, "bytes": 4000 + 4000},
        "other": {"calls": 1, "bytes": 4000 + 4000},
    }


def test_a_split_communicator_has_its_own_size(found):
    assert found["collectives"]["collectives"] == {
        "all_gather": {"8": {"calls": 1, "bytes": 160}, "2": {"calls": 1, "bytes": 28}},
        "all_to_all": {"8": {"calls": 1, "bytes": 80}, "3": {"calls": 1, "bytes": 12}},
        "reduce_scatter": {"3": {"calls": 1, "bytes": 60}},
        "all_reduce": {"24": {"calls": 1, "bytes": 40}},
    }


def test_a_wait_is_named_by_its_line(found):
    line = PROGRAM.splitlines().index("def waits():") + 2
    assert found["waits"]["waits"] == {
        "stream": {f"<string>:{line} waits": 2},
        "event": {f"<string>:{line + 1} waits": 1},
        "device": {f"<string>:{line + 2} waits": 1},
    }


def test_a_block_that_another_stream_uses_is_reused_only_once_that_is_done(found):
    assert found["late_events"]["result"] == [False, True]


def test_a_full_card_makes_the_allocator_retry_and_then_refuse(found):
    assert found["waits"]["so_far"]["retries"] == 0
    assert found["full_card"]["so_far"]["retries"] == 2
    assert found["full_card"]["result"] == "refused"


def test_graph_breaks_and_recompiles_are_seen(found):
    before, after = found["full_card"]["so_far"], found["compiling"]["so_far"]
    assert not before["graph_breaks"] and not before["recompiles"]
    assert after["graph_breaks"] and "size mismatch" in str(after["recompiles"])
    assert found["compiling"]["new_graphs"] == 4


def test_an_old_driver_hides_the_cards_from_torch_but_not_from_nvml(on_standin):
    program = """
import pynvml, torch
pynvml.nvmlInit()
print(pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion())
print(pynvml.nvmlDeviceGetCount(), torch.cuda.is_available())
"""
    done = on_standin(sys.executable, "-c", program, env={"STANDIN_DRIVER": "570.86.15", "STANDIN_GPUS": "4"})
    assert done.stdout.split() == ["570.86.15", "12080", "4", "False"]
    assert "too old (found version 12080)" in done.stderr
