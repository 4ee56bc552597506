"""Finds memory that two streams, or a stream and the host, use with nothing to order them.

It needs no values, so it works on the stand-in. Each stream has a vector clock, which torch's reports of
events and waits advance. Unlike torch's own sanitizer it goes by address, so it also sees views that
overlap, and blocks that the allocator hands out again. It does not see compiled kernels.
"""

import re
import sys
import traceback
from collections import Counter, defaultdict

import torch
from torch.cuda import _gpu_trace as trace
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST, DEVICE = "host", "device"
_TOUCHES_NOTHING = re.compile(r"aten::(\w*empty\w*|is_pinned|set_|resize_|_unsafe_view)\b")


class Races(TorchDispatchMode):
    """One for the life of a process. Within `with`, `found` gets a line for each pair of places that race."""

    def __init__(self):
        super().__init__()
        self.found = set()
        self._clocks, self._events = defaultdict(Counter), defaultdict(Counter)
        # For the device or a pinned storage, by stream: the tick and place of each (start, end, writes).
        self._uses = defaultdict(lambda: defaultdict(dict))
        # By block: its end, with each stream that the allocator waits for before it is used again.
        self._guards = defaultdict(set)
        self._records, self._last_waiter = [], None
        torch._C._activate_gpu_trace()
        trace.register_callback_for_event_record(self._record)
        trace.register_callback_for_event_wait(self._wait)
        trace.register_callback_for_event_synchronization(lambda each: self._learn(HOST, self._events[each]))
        trace.register_callback_for_stream_synchronization(lambda each: self._learn(HOST, self._clocks[each]))
        trace.register_callback_for_device_synchronization(lambda: self._learn(HOST, *self._clocks.values()))
        trace.register_callback_for_memory_deallocation(self._free)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        kwargs, name, self._records = kwargs or {}, operation.name(), []
        on_host, on_stream = self._tick(HOST), self._tick(torch.cuda.current_stream().cuda_stream)
        result = operation(*args, **kwargs)
        if name == "aten::record_stream":
            given = args[1]
            stream = torch.cuda.Stream(
                stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type
            )
            self._guard(args[0], stream.cuda_stream)
        elif name in ("c10d::send", "c10d::recv_"):
            # NCCL's stream has just waited for ours. In a batch, its own first event comes after the call.
            tensors, is_send, stream = _tensors(args), name == "c10d::send", self._last_waiter
            queued = next((each for each in self._records if each[0] == stream), None) or self._tick(stream)
            self._use(*queued, name, read=tensors if is_send else [], written=[] if is_send else tensors)
            for tensor in tensors:  # torch records the stream itself, as test_engines.py checks.
                self._guard(tensor, stream)
        elif operation.namespace == "c10d":
            # NCCL's kernel comes just before the first event on the stream that has the last one.
            records = [each for each in self._records if each[0] == self._records[-1][0]]
            self._use(*[*records, on_stream][0], name, read=[], written=_tensors(args))
        elif not operation.is_view and not _TOUCHES_NOTHING.match(name):
            arguments = operation._schema.arguments
            given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
            written = _tensors([result, *(given.get(each.name) for each in arguments if each.is_write)])
            read = [] if re.search("_like|::new_", name) else _tensors(given)
            is_queued = any(each.is_cuda for each in (*read, *written))
            self._use(*on_stream if is_queued else on_host, name, read, written)
        return result

    def _tick(self, stream):
        self._learn(stream, self._clocks[HOST])
        self._clocks[stream][stream] += 1
        return stream, self._clocks[stream].copy()

    def _learn(self, stream, *clocks):
        for clock in clocks:
            self._clocks[stream] |= clock

    def _record(self, event, stream):
        self._records.append(self._tick(stream))
        self._events[event] = self._records[-1][1]

    def _wait(self, event, stream):
        self._last_waiter = stream
        self._learn(stream, self._events[event])

    def _guard(self, tensor, stream):
        block = tensor.untyped_storage()
        self._guards[block.data_ptr()].add((block.data_ptr() + block.nbytes(), stream))

    def _free(self, start):
        for end, stream in self._guards.pop(start, ()):
            uses = self._uses[DEVICE][stream]
            for use in [use for use in uses if start <= use[0] < end]:
                del uses[use]

    def _use(self, stream, clock, name, read, written):
        place = f"{name} at {_place()}"
        for tensor, writes in [*((each, False) for each in read), *((each, True) for each in written)]:
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
            by_stream = self._uses[DEVICE if tensor.is_cuda else StorageWeakRef(tensor.untyped_storage())]
            for other, uses in list(by_stream.items()):
                for (its_start, its_end, wrote), (tick, its_place) in list(uses.items()):
                    if tick > clock[other] and (writes or wrote) and start < its_end and its_start < end:
                        self.found.add(f"{its_place}, then {place}")
                    if tick <= self._clocks[HOST][other] and other != stream and tick <= clock[other]:
                        del uses[its_start, its_end, wrote]  # All that is queued later comes after it.
            by_stream[stream][start, end, writes] = clock[stream], place


def _tensors(tree):
    """A copy from or to memory that is not pinned is done with it when the call returns."""
    tensors = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.numel())
    return [each for each in tensors if each.is_cuda or each.is_pinned()]


def _place():
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not re.search(
            r"/races\.py|/typing_extensions|/torch/(?!distributed/fsdp)", file := frame.f_code.co_filename
        ):
            return f"{file.rpartition('/')[2]}:{line}"
    return "autograd"
