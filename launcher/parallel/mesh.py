"""This rank's device, process groups and device meshes."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from launcher.core import heartbeat
from launcher.recipe.layout import ParallelDims
from pretrain_kernels.split_vocabulary import SplitVocabulary


@dataclass(frozen=True)
class Meshes:
    """The meshes of tensor, context and expert parallelism. A mesh is None where its degree is 1."""

    dims: ParallelDims = field(default_factory=ParallelDims)
    tensor: DeviceMesh | None = None
    context: DeviceMesh | None = None
    vocab: int = 0
    expert: DeviceMesh | None = None

    @classmethod
    def of(cls, dims: ParallelDims, device: torch.device, vocab: int) -> "Meshes":
        expert = None
        if dims.ep > 1:
            groups = (dims.world_size // dims.ep, dims.ep)
            expert = init_device_mesh(device.type, groups, mesh_dim_names=("others", "expert"))["expert"]
        if dims.tp == dims.cp == 1:
            return cls(dims, expert=expert)
        sizes = (dims.batch_ranks, dims.cp, dims.tp)
        mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("data", "context", "tensor"))
        tensor, context = mesh["tensor"] if dims.tp > 1 else None, mesh["context"] if dims.cp > 1 else None
        return cls(dims, tensor, context, vocab, expert)

    @property
    def ranks(self) -> int:
        """The number of ranks that work on the same sequences."""
        return self.dims.tp * self.dims.cp

    @property
    def ids(self) -> range:
        """This rank's rows of the embedding and of the head."""
        return share(self.vocab, self.tensor)

    @property
    def vocabulary(self) -> SplitVocabulary | None:
        return SplitVocabulary(self.ids, self.tensor.get_group()) if self.tensor else None

    def own_positions(self, whole: Tensor) -> Tensor:
        """Return this rank's part of each sequence under context parallelism."""
        own = share(whole.shape[1], self.context)
        return whole.narrow(1, own.start, len(own))

    def logits_at(self, hidden: Tensor, weight: Tensor, places: Tensor) -> Tensor:
        """Return the full logits at one position in each row, on every rank."""
        length = hidden.shape[1]
        places = places - (self.context.get_local_rank() * length if self.context else 0)
        own = hidden[torch.arange(len(places)), places.clamp(0, length - 1)] @ weight.T
        logits = own.new_zeros(len(own), self.vocab, dtype=torch.float32)
        logits[:, self.ids.start : self.ids.stop] = own * ((places >= 0) & (places < length))[:, None]
        for mesh in filter(None, (self.tensor, self.context)):
            dist.all_reduce(logits, group=mesh.get_group())
        return logits


def sharding_mesh(dims: ParallelDims, device: torch.device, *, replicas_reduce: bool = True) -> DeviceMesh:
    """Build FSDP2's mesh. A frozen model has no gradients to reduce, so it needs no replicate dimension."""
    sizes = (dims.dp_replicate, dims.dp_shard, dims.tp)
    mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicate", "shard", "tensor"))
    return mesh["replicate", "shard"] if dims.dp_replicate > 1 and replicas_reduce else mesh["shard"]


def expert_sharding_mesh(dims: ParallelDims, device: torch.device) -> DeviceMesh:
    """Build FSDP2's mesh of the ranks that have the same experts."""
    return sharding_mesh(ParallelDims(dims.expert_replicas, dims.expert_shards, tp=dims.ep), device)


def share(size: int, mesh: DeviceMesh | None) -> range:
    """Return this rank's part of `range(size)`. The parts' sizes differ by at most one."""
    rank, ranks = (mesh.get_local_rank(), mesh.size()) if mesh else (0, 1)
    return range(size * rank // ranks, size * (rank + 1) // ranks)


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    size: int
    device: torch.device
    host_group: dist.ProcessGroup | None
    """A gloo group for the training thread's small host-side collectives."""
    checkpoint_group: dist.ProcessGroup | None
    """A gloo group that only the checkpoint writer's thread uses."""

    @classmethod
    def alone(cls, device: torch.device) -> "DistributedContext":
        """Return the context of a single process without a process group."""
        return cls(0, 1, device, None, None)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start copying a tensor from the host to this rank's device."""
        if self.device.type == "cpu":
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def report_progress(self) -> None:
        """Tell the watchdog when the device has done the work queued so far. This does not wait for it."""
        if self.device.type == "cpu":
            heartbeat.advance()
            return
        event = torch.cuda.Event()
        event.record()
        heartbeat.advance_when(partial(_is_done, event, self.device))


def _is_done(event: torch.cuda.Event, device: torch.device) -> bool:
    try:
        # The current device is per thread. Left at 0, every rank could open a context on the first GPU.
        torch.cuda.set_device(device)
        return bool(event.query())
    except RuntimeError:
        return False  # The device has failed, which the training thread reports.
