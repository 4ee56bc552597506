"""What the C library cannot see in a launch: attention's FLOPs, and the bytes that kernels read and write.

They come from torch's execution trace. A dispatch mode would be simpler, but autograd copies more under one.
"""

import json
import math
import re
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.profiler import ExecutionTraceObserver

_ATTENTION = re.compile(r"aten::_(flash|efficient)_attention_(forward|backward)")
_MATMUL = re.compile(r"aten::(mm|addmm_?|bmm|baddbmm_?|_scaled_mm(_v2)?|_grouped_mm)$")
_FUNCTIONAL = re.compile(r"_c10d_functional::(all_gather|reduce_scatter|all_to_all)")
_COPY = re.compile(r"aten::(copy_|_foreach_copy_|cat|_chunk_cat|split_with_sizes_copy)$")
_WRITES_ONLY = re.compile(r"aten::(copy_|_foreach_copy_|fill_|zero_|_foreach_zero_)$")
_INDEXES = re.compile(r"aten::(gather|index|index_select|scatter_|scatter_add_|index_add_|_index_put_impl_)$")
_MOVES_NOTHING = re.compile(
    r"aten::(empty.*|resize_|set_|record_stream|_local_scalar_dense|is_.*|_unsafe_view)$"
)


def estimate_compiled_bytes():
    """Call before compiling. Inductor then notes beside each kernel how many bytes it moves."""
    torch._inductor.config.benchmark_kernel = True


@contextmanager
def tracing():
    """Yields a dict, which is filled when the block ends."""
    found, kernels = {}, defaultdict(Counter)
    launch = CachingAutotuner.run

    def run(kernel, *arguments, **options):
        about = kernel.inductor_meta
        moved = round(about.get("kernel_num_gb", 0) * 1e9)
        kernels["compiled", about.get("kernel_name", "?")].update(calls=1, bytes=moved)
        return launch(kernel, *arguments, **options)

    with tempfile.TemporaryDirectory() as folder, patch.object(CachingAutotuner, "run", run):
        observer = ExecutionTraceObserver().register_callback(f"{folder}/trace.json")
        observer.start()
        try:
            yield found
        finally:
            observer.stop()
            observer.unregister_callback()
        nodes = {node["id"]: node for node in json.loads(Path(folder, "trace.json").read_text())["nodes"]}

    found["attention_flops"] = sum(_attention_flops(n) for n in nodes.values() if _ATTENTION.match(n["name"]))
    found["grouped_flops"] = sum(
        _grouped_flops(n) for n in nodes.values() if n["name"] == "aten::_grouped_mm"
    )
    found["flops_beside"] = _flops_beside(nodes)
    for node in nodes.values():
        if _is_kernel(node) and not any(map(_is_kernel, _ancestors(node, nodes))) and (moved := _bytes(node)):
            kernels[_kind(node), node["name"]].update(calls=1, bytes=moved)
    found["traffic"], found["kernels"] = defaultdict(Counter), defaultdict(dict)
    for (kind, name), counts in sorted(kernels.items(), key=lambda item: -item[1]["bytes"]):
        found["traffic"][kind].update(counts)
        found["kernels"][kind][name] = counts


def _grouped_flops(node):
    """The rows of all groups add up to the first operand's, or for a weight's gradient to its columns."""
    first, second = node["inputs"]["shapes"][:2]
    return 2 * math.prod(first) * second[-1]


def _flops_beside(nodes):
    """For each functional collective in turn: its kind, and the products launched before its wait."""
    collectives, under_way = [], {}
    for _, node in sorted(nodes.items()):
        name, inputs = node["name"], node["inputs"]
        if name == "_c10d_functional::wait_tensor":
            under_way.pop(inputs["values"][0][1], None)  # By the id of its storage.
        elif found := _FUNCTIONAL.match(name):
            collectives.append([found[1], 0])
            under_way[node["outputs"]["values"][0][1]] = collectives[-1]
        elif name == "aten::mm":
            for collective in under_way.values():
                collective[1] += 2 * math.prod(inputs["shapes"][0]) * inputs["shapes"][1][1]
    return collectives


def _ancestors(node, nodes):
    while (parent := nodes.get(node["ctrl_deps"])) and parent is not node:
        yield (node := parent)


def _signature(node):
    return next((each["value"] for each in node["attrs"] if each["name"] == "op_schema"), "")


def _schema(node):
    return _parse(_signature(node))


@cache
def _parse(signature):
    return torch._C.parse_schema(signature) if signature.startswith("aten::") else None


def _is_kernel(node):
    return node["name"].startswith("aten::") and _has_kernel(_signature(node))


@cache
def _has_kernel(signature):
    """As opposed to a view, or to an operator that only calls others."""
    schema = _parse(signature)
    if schema is None or _MOVES_NOTHING.match(schema.name):
        return False
    if any(each.alias_info and not each.alias_info.is_write for each in schema.returns):
        return False
    name = ".".join(filter(None, (schema.name, schema.overload_name)))
    return name == "aten::copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")


def _tensors(value):
    """Each tensor on the device, as its elements and their size. A trace gives six fields for one."""
    if not isinstance(value, list):
        return []
    if len(value) == 6 and isinstance(value[5], str):
        return [(value[3], value[4])] if value[5].startswith("cuda") else []
    return [tensor for each in value for tensor in _tensors(each)]


def _bytes(node):
    """Each operand counts whole, once if it is read and once if it is written."""
    schema, total = _schema(node), 0
    for argument, value in zip(schema.arguments, node["inputs"]["values"], strict=False):
        if argument.name == "self" and _INDEXES.match(schema.name):
            continue  # Only the indexed elements move, and another operand has as many.
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        is_updated = is_written and not argument.is_out and not _WRITES_ONLY.match(schema.name)
        total += (1 + is_updated) * sum(map(math.prod, _tensors(value)))
    for result, value in zip(schema.returns, node["outputs"]["values"], strict=False):
        total += 0 if result.alias_info else sum(map(math.prod, _tensors(value)))
    return total


def _kind(node):
    if _COPY.match(node["name"]):
        return "cast" if len({size for _, size in _tensors(node["inputs"]["values"])}) > 1 else "copy"
    return (
        "matmul" if _MATMUL.match(node["name"]) else "attention" if "attention" in node["name"] else "other"
    )


def _attention_flops(node):
    """Two products forward and five backward, halved if causal. Packed documents count as whole rows."""
    names = [argument.name for argument in _schema(node).arguments]
    values, shapes = (dict(zip(names, node["inputs"][part], strict=True)) for part in ("values", "shapes"))
    keys = shapes["key"][1] if len(shapes["key"]) == 4 else values["max_k"]
    is_causal = (
        values.get("is_causal") or values.get("custom_mask_type") or values.get("window_size_right") == 0
    )
    products = 2 if "forward" in node["name"] else 5
    return products * math.prod(shapes["query"]) * keys * (1 if is_causal else 2)
