"""Synthetic training state, the ways in which engines cut it, and saves of it by simulated ranks."""

import json
import math
import zlib

import torch

from launcher.checkpoint import save as commit
from launcher.checkpoint import store
from launcher.checkpoint.load import load_latest
from launcher.checkpoint.manifest import RunState, ShardFile, number_tensors, summarise
from launcher.checkpoint.save import Checkpointer, HostBuffer, own_share
from launcher.checkpoint.shard import cut_parts, write_shard
from launcher.core.files import checksum, compact_json
from launcher.core.position import Position
from launcher.core.slices import Slice, slices_of_range
from launcher.recipe.sections import Checkpoint

TENSORS = {"embed": (257, 6), "a.norm": (6,), "a.proj": (7, 6), "b.norm": (6,), "b.proj": (7, 6), "gain": ()}
KINDS = ("weight", "exp_avg", "exp_avg_sq")
TOKENIZER_FILES = {"tokenizer.json": b'{"model": {}}', "tokenizer_config.json": b"{}"}


def values(seed, tensors=TENSORS, kinds=KINDS):
    def draw(name, kind, shape):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}/{kind}".encode()))
        return torch.randn(shape, generator=generator)

    return {(name, kind): draw(name, kind, shape) for name, shape in tensors.items() for kind in kinds}


def blank(tensors=TENSORS, kinds=KINDS):
    return {(name, kind): torch.full(shape, math.nan) for name, shape in tensors.items() for kind in kinds}


def same(state, other):
    return state.keys() == other.keys() and all(state[key].equal(other[key]) for key in state)


def whole(state, rank=0, ranks=1):
    return [Slice(name, kind, (0,) * data.ndim, data) for (name, kind), data in state.items()]


def _along(axis, state, rank, ranks):
    for (name, kind), data in state.items():
        if data.ndim:
            size = math.ceil(data.shape[axis] / ranks)
            start = min(rank * size, data.shape[axis])
            offset = [0] * data.ndim
            offset[axis] = start
            part = data.narrow(axis, start, min(size, data.shape[axis] - start))
            yield Slice(name, kind, tuple(offset), part)
        elif rank == 0:
            yield Slice(name, kind, (), data)


def rows(state, rank, ranks):
    """FSDP."""
    return list(_along(0, state, rank, ranks))


def columns(state, rank, ranks):
    """Tensor parallelism. These views are not contiguous."""
    return list(_along(-1, state, rank, ranks))


def _range(name, kind, data, start, stop):
    start, stop = max(start, 0), max(stop, 0)
    return slices_of_range(name, kind, tuple(data.shape), start, data.view(-1)[start:stop])


def ranges(state, rank, ranks):
    """ZeRO-3: each tensor is flattened and cut evenly."""
    pieces = []
    for (name, kind), data in state.items():
        size = math.ceil(data.numel() / ranks)
        pieces += _range(name, kind, data, rank * size, (rank + 1) * size)
    return pieces


def runs(state, rank, ranks):
    """ZeRO-1 and 2: all tensors are flattened into one buffer, which is cut evenly."""
    sizes = {name: data.numel() for (name, _), data in state.items()}
    size, pieces = math.ceil(sum(sizes.values()) / ranks), []
    for (name, kind), data in state.items():
        before = sum(list(sizes.values())[: list(sizes).index(name)])
        pieces += _range(name, kind, data, rank * size - before, (rank + 1) * size - before)
    return pieces


def last_rank_only(state, rank, ranks):
    return whole(state) if rank == ranks - 1 else []


LAYOUTS = (rows, columns, ranges, runs, last_rank_only)


def run_state(step, **fields):
    position = Position(step=step, tokens=step * 64, samples={"web": step * 8})
    return RunState(**{"recipe": {"seed": 0}, "position": position, "optimizer_steps": step} | fields)


def make_checkpointer(run, policy=None, tensors=TENSORS, **options):
    options = {"group": None, "extra_files": TOKENIZER_FILES} | options
    return Checkpointer(run, policy or Checkpoint(keep_last=100), tensors, **options)


def save(run, step, policy=None, seed=None, **fields):
    """One process saves `values(step)`."""
    checkpointer = make_checkpointer(run, policy)
    checkpointer.save(run_state(step, **fields), lambda: whole(values(step if seed is None else seed)))
    checkpointer.wait()
    return store.step_folder(run, step)


def save_as_ranks(run, state, slices_by_rank, tensors=TENSORS, replicas=1, extra_files=TOKENIZER_FILES):
    """The steps of a save, taken for each rank in turn by this one process."""
    folder, files = store.step_folder(run, state.position.step), {}
    shares = [(slices, (index, replicas)) for index in range(replicas) for slices in slices_by_rank]
    generation = commit.prepare_folder(run, state.position.step, len(shares), extra_files)
    for rank, (slices, replica) in enumerate(shares):
        snapshot = HostBuffer().copy(list(own_share(slices, tensors, lambda _, replica=replica: replica)))
        name = commit.shard_name(rank, generation)
        size, digest = write_shard(folder / name, cut_parts(snapshot.parts), snapshot.arrays)
        holds = summarise(snapshot.parts, number_tensors(tensors))
        files[name] = ShardFile(size=size, header_checksum=digest, holds=holds)
    commit.write_draft(folder, commit.build_manifest(state, tensors, files, extra_files))
    commit.publish(folder)
    store.sweep(folder)
    return folder


def resume(run):
    """The step that one process resumes from, and the state that it gets."""
    state = blank()
    manifest = load_latest(run, lambda reader: [reader.fill(piece) for piece in whole(state)], None)
    return (None, None) if manifest is None else (manifest.position.step, state)


def steps(run):
    return [store.step_of(folder) for folder in store.committed(run)]


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def flip_byte(path, position=-1):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def forge_manifest(folder, edit):
    """Edit a manifest and give it a checksum that fits, as another program could."""
    path = folder / "manifest.json"
    fields = json.loads(path.read_bytes())
    del fields["checksum"]
    edit(fields)
    path.write_text(json.dumps({"checksum": checksum(compact_json(fields)), **fields}))
