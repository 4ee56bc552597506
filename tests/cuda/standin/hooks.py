"""What the C library cannot do alone. Each patch is applied when its module is imported, if it ever is."""

import ctypes
import importlib.util
import itertools
import json
import os
import sys
from functools import wraps
from pathlib import Path


def _tell_sizes_of_splits(c10d):
    """ncclCommSplit is given only a colour and a key. These are the two ways by which torch comes to it."""
    size = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_next_split_ranks")

    def telling(function, size_of):
        @wraps(function)
        def told(*arguments, **options):
            size.value = size_of(*arguments)
            try:
                return function(*arguments, **options)
            finally:
                size.value = 0  # A split that comes any other way fails, and so is never miscounted.

        return told

    c10d._new_process_group_helper = telling(c10d._new_process_group_helper, lambda ranks, *_: ranks)
    group = c10d.ProcessGroup
    group.split_group = telling(group.split_group, lambda _, members, *__: len(members))


def _make_up_nonzero(torch):
    """Its kernel would find none. The number varies, as that of a batch's documents does."""
    real, numbers = torch.Tensor.nonzero, itertools.cycle([5, 9, 2, 30])

    def nonzero(tensor, **options):
        found = real(tensor, **options)  # For its wait.
        return found.new_empty(next(numbers), tensor.ndim) if tensor.is_cuda and not options else found

    torch.Tensor.nonzero = nonzero


def _make_up_loads(expert):
    """The counts read as zeros. Ranks get an even load, give or take the share in STANDIN_UNEVEN."""
    real, swings = expert.rows_by_rank, itertools.cycle([1, -1, 0.3, -0.5, 0.7])

    def rows_by_rank(counts, ranks, rows):
        sizes = real(counts, ranks, rows)  # For its wait.
        swing = next(swings) * float(os.environ.get("STANDIN_UNEVEN", "0"))
        sizes[0], sizes[1] = rows // ranks, round(rows // ranks * (1 + swing))
        return sizes

    expert.rows_by_rank = rows_by_rank


def _skip_comparing_ranks(coordinator):
    """ZeRO-3's ranks compare their orders of parameters once, through the device, which reads as zeros."""
    coordinator.assert_ints_same_as_other_ranks = lambda numbers: None


def _skip_checking_sums(all_reduce):
    """A run would refuse to start on cards that add nothing up."""
    all_reduce.checked_all_reduce = lambda device: all_reduce.time_all_reduce(device, None)[0]


def _make_up_votes(stage):
    """A pipeline's stages vote once on whether all know their shapes, which ours do. It reads as no."""
    real = stage.PipelineStage._warmup_backward_result

    def vote(self, received_result=None):
        on_device = None if received_result is None else received_result.to(self.device)
        return real(self, received_result=on_device).new_ones(1, device="cpu")

    stage.PipelineStage._warmup_backward_result = vote


def _record_steps(trainer):
    """Each rank appends each step's counts to a file in the folder that STANDIN_RECORDS names."""
    if not (folder := os.environ.get("STANDIN_RECORDS")):
        return
    from tests.cuda.standin.books import counting

    real = trainer.Trainer.train_step

    def step(self, *arguments, **options):
        with counting() as counts:
            result = real(self, *arguments, **options)
        with Path(folder, f"rank-{self.world.rank}.jsonl").open("a") as file:
            print(json.dumps({"step": self.state.position.step, **counts}), file=file)
        return result

    trainer.Trainer.train_step = step


_PATCHES = {
    "torch": _make_up_nonzero,
    "torch.distributed.distributed_c10d": _tell_sizes_of_splits,
    "torch.distributed.pipelining.stage": _make_up_votes,
    "deepspeed.runtime.zero.partitioned_param_coordinator": _skip_comparing_ranks,
    "launcher.parallel.expert": _make_up_loads,
    "launcher.train.device": _skip_checking_sums,
    "launcher.train.trainer": _record_steps,
}


class _PatchOnImport:
    def __init__(self):
        self._finding = set()

    def find_spec(self, name, path, target=None):
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    sys.meta_path.insert(0, _PatchOnImport())
