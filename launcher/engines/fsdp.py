"""The ZeRO stages on torch's FSDP2, and a frozen model that it shards."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from launcher.core import heartbeat
from launcher.core.slices import WEIGHT, Slice
from launcher.core.torch_private import reduce_late_gradients, skip_waits_for_offloaded_gradients
from launcher.engines.base import DTYPES, keeping_buffers, local_rows, materialise
from launcher.model.parts import ModelParts
from launcher.optim.build import OptimizerFor, condition_step, set_lr, set_steps, squared_norm, state_of
from launcher.recipe.sections import Parallel

_PASSES_REMEMBERED = 1000


class FsdpEngine:
    """FSDP2 always shards the fp32 masters. The stage says how long the gathered copies live."""

    streams = False

    def __init__(
        self,
        network: ModelParts,
        parallel: Parallel,
        precision: str,
        optimizer_for: OptimizerFor,
        device: torch.device,
        kept_blocks: int = 0,
    ) -> None:
        model = network.module
        self._tensor, tensor = network.split.tensor, network.split.tensor_ranks
        # The ranks with the same boxes of the weights. They differ in their data or in their context.
        ranks, offload = dist.get_world_size() // tensor, parallel.offload != "none"
        shards = 1 if parallel.zero_stage == 0 else parallel.shard_size or ranks
        sizes, names = (ranks // shards, shards, tensor), ("replicate", "shard", "tensor")
        mesh = init_device_mesh(device.type, sizes, mesh_dim_names=names)[names[shards == ranks : 2]]
        # Inputs are not cast: RoPE's tables are among them, and must stay fp32.
        dtypes = MixedPrecisionPolicy(
            DTYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        frees = parallel.zero_stage == 3 and parallel.keep_gathered is not True
        units = (*network.lone_modules, *network.blocks, model)
        # The backward pass begins with these, so freeing their weights before it would gain nothing.
        turning = (*network.blocks[-1:], model)
        for module in units:
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=dtypes,
                reshard_after_forward=frees and module not in turning,
                offload_policy=CPUOffloadPolicy(device.type == "cuda") if offload else OffloadPolicy(),
            )
            reduce_late_gradients(module)
            if offload:
                skip_waits_for_offloaded_gradients(module)
        self._masters_device = torch.device("cpu") if offload else device
        with keeping_buffers(model, device):
            model.to_empty(device=self._masters_device)

        self.model, self.network = model, network
        self.replica = (dist.get_rank() // tensor // shards, ranks // shards)
        # Kept, because the model's own attributes are the gathered copies for part of each step.
        self._masters = dict(model.named_parameters())
        # The optimizer gets plain views of this rank's rows: DTensor is slower, and lacks fused SGD.
        self._rows = {name: _local(master) for name, master in self._masters.items()}
        self.optimizer = optimizer_for(self._rows.values())
        self._device = device
        self._keeps_gradients = parallel.zero_stage in (0, 1)
        later = network.blocks[kept_blocks:] if frees else ()
        self._kept = [cast(FSDPModule, unit) for unit in units if unit not in later]
        """They stay gathered from one micro-batch to the next."""
        self._offloads = offload
        self._arrived: list[tuple[Tensor, Tensor]] = []
        """Offloaded gradients: each sum so far, and a micro-batch's that is still to be added to it."""
        self._arrival = torch.cuda.Event() if offload and device.type == "cuda" else None
        """When the latest micro-batch's are in host memory."""

    def accumulate(self, *inputs: Any, last: bool) -> Tensor:
        root = cast(FSDPModule, self.model)
        if self._keeps_gradients:
            root.set_requires_gradient_sync(last)
        else:
            root.set_requires_all_reduce(last)
        for unit in self._kept:
            unit.set_reshard_after_backward(last, recurse=False)
        loss: Tensor = self.model(*inputs)
        self._add_arrived()  # While the device runs the forward pass.
        loss.backward()
        # FSDP2 would wait for each offloaded gradient that it has to add to an earlier one.
        if self._offloads or last:
            self._take_gradients()
        if self._arrival:
            self._arrival.record()
        return loss.detach()

    @torch.no_grad()
    def update(self, lr: float, clip: float | None, loss_scale: float, spike: float = math.inf) -> Tensor:
        self._add_arrived()
        self._add_up_within_tensor_group()
        gradients = (rows.grad for name, rows in self._rows.items() if self._answers_for(name))
        total = squared_norm(each for each in gradients if each is not None).to(self._device)
        # Over all ranks: NCCL may add in another order in each group, and replicas must decide alike.
        dist.all_reduce(total)
        norm = (total / self.replica[1]).sqrt() / loss_scale
        set_lr(self.optimizer, lr)
        condition_step(self.optimizer, norm.to(self._masters_device), clip, loss_scale, spike)
        self.optimizer.step()
        for rows in self._rows.values():  # A user's optimizer may not have them all.
            rows.grad = None
        return norm

    @contextmanager
    def evaluating(self) -> Iterator[Callable[..., Tensor]]:
        with torch.no_grad():
            yield self.model.eval()
        self.model.train()
        # With no backward pass to free them, gathered weights would outlive a later `fill`.
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def slices(self) -> Iterator[Slice]:
        return (piece for piece in self._slices() if self._answers_for(piece.name))

    def _slices(self) -> Iterator[Slice]:
        for name, master in self._masters.items():
            offset, rows = local_rows(master)[0], self._rows[name]
            if origin := self.network.offsets.get(name):
                offset = tuple(map(sum, zip(offset, origin, strict=True)))
            if rows.numel():
                for kind, data in {WEIGHT: rows, **state_of(self.optimizer, rows)}.items():
                    yield Slice(name, kind, offset, data)

    def fill(self, fill: Callable[[Slice], None], optimizer_steps: int) -> None:
        for piece in self._slices():
            fill(piece)
        set_steps(self.optimizer, optimizer_steps)

    def close(self) -> None:
        """FSDP2 keeps nothing outside the process."""

    def _take_gradients(self) -> None:
        for master, rows in zip(self._masters.values(), self._rows.values(), strict=True):
            assert _local(master).data_ptr() == rows.data_ptr(), "FSDP2 has moved a shard"
            if master.grad is not None and rows.numel():
                if rows.grad is None:
                    rows.grad = _local(master.grad)
                else:
                    self._arrived.append((rows.grad, _local(master.grad)))
            master.grad = None

    def _add_arrived(self) -> None:
        if self._arrival:
            self._arrival.synchronize()
        while self._arrived:
            total, gradient = self._arrived.pop()
            total.add_(gradient)

    def _answers_for(self, name: str) -> bool:
        """A weight that a whole tensor group has is counted, and saved, by its first rank."""
        return name in self.network.offsets or not self._tensor or self._tensor.get_local_rank() == 0

    def _add_up_within_tensor_group(self) -> None:
        """Each rank has run the norms on other positions or heads, so holds a part of their gradient."""
        if self._tensor is None:
            return
        whole = (rows.grad for name, rows in self._rows.items() if name not in self.network.offsets)
        if parts := [gradient for gradient in whole if gradient is not None]:
            sums = torch.cat(parts).to(self._device)
            dist.all_reduce(sums, group=self._tensor.get_group())
            for gradient, total in zip(
                parts, sums.to(self._masters_device).split([*map(len, parts)]), strict=True
            ):
                gradient.copy_(total)


def _local(tensor: Tensor) -> Tensor:
    return local_rows(tensor)[1]


class Frozen:
    def __init__(
        self,
        network: ModelParts,
        fill: Callable[[Slice], None],
        dtype: torch.dtype,
        device: torch.device,
        shards: int = 1,
    ) -> None:
        """With `shards`, groups of that many ranks share the blocks, and all must call it equally often.

        FSDP2 shards it beside either engine: it has no optimizer, which is all that tells the engines apart.
        """
        self.module = module = network.module.eval().requires_grad_(False)
        self._passes = 0
        with keeping_buffers(module, device):
            if shards > 1:
                materialise(module, dtype, torch.device("meta"))
                sizes = (dist.get_world_size() // shards, shards)
                mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicate", "shard"))["shard"]
                for unit in (*network.lone_modules, *network.blocks):
                    fully_shard(unit, mesh=mesh, reshard_after_forward=True)
                # The head stays gathered, because the fused loss uses it after this model has returned.
                fully_shard(module, mesh=mesh, reshard_after_forward=False)
                module.to_empty(device=device)
            else:
                materialise(module, dtype, device)
        for name, parameter in module.named_parameters():
            _fill(name, parameter, fill)
        with self.evaluating() as model:
            network.inspect(lambda tokens, head_fn: model(tokens.to(device), head_fn), True)

    def __call__(self, *inputs: Any) -> Any:
        self._passes += 1
        # FSDP2 lists each block that it runs until a backward pass, and none comes. Old ones lack the reset.
        if self._passes % _PASSES_REMEMBERED == 0 and (
            reset := getattr(self.module, "reset_iter_state", None)
        ):
            reset()
        with torch.no_grad():
            return self.module(*inputs)

    @contextmanager
    def evaluating(self) -> Iterator[Callable[..., Tensor]]:
        yield self


def _fill(name: str, parameter: nn.Parameter, fill: Callable[[Slice], None]) -> None:
    offset, rows = local_rows(parameter)
    if rows.numel():
        # Slices are fp32.
        values = torch.empty(rows.shape, dtype=torch.float32)
        fill(Slice(name, WEIGHT, offset, values))
        rows.copy_(values)
        heartbeat.advance()
