"""The FSDP2 engine for a pipeline, whose stages run in torch's 1F1B schedule, plain or interleaved.

torch is shown plain modules. If it saw FSDP2's, it would keep whole weights and gradients at any ZeRO stage.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from launcher.core.torch_private import LeanStage
from launcher.engines.base import DTYPES
from launcher.engines.fsdp import FsdpEngine
from launcher.model.decoder import Decoder
from launcher.model.parts import ModelParts
from launcher.optim.build import OptimizerFor
from launcher.parallel.mesh import DistributedContext, Meshes
from launcher.parallel.pipeline import Stage, activation_shape, through_stages, with_stage
from launcher.recipe.layout import Layout

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"

# After any error it would log the whole schedule, on every rank.
logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.CRITICAL)


class _Call(nn.Module):
    def __init__(self, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = forward


class _TorchStage(LeanStage, PipelineStage):  # type: ignore[misc]
    pass


class PipelineEngine(FsdpEngine):
    """Tied embeddings are two copies, which get the same gradient. The first stage's is counted and saved."""

    def __init__(
        self,
        model: ModelParts,
        meshes: Meshes,
        layout: Layout,
        precision: str,
        optimizer_for: OptimizerFor,
        device: torch.device,
    ) -> None:
        assert isinstance(model.module, Decoder) and meshes.pipeline
        self._shape, self._stages = model.module.shape, cast(list[Stage], model.stages)
        self._group, self._dtype = meshes.pipeline.get_group(), DTYPES[precision]
        self._has_copy = self._shape.tie_embeddings and self._stages[-1].is_last
        super().__init__(model, meshes, layout, precision, optimizer_for, device)
        # For evaluation and callbacks, which all ranks call together.
        whole = partial(through_stages, self._stages, meshes, self._shape.hidden, self._dtype)
        model.module.forward = whole  # type: ignore[method-assign]
        for stage in self._stages:
            # FSDP2 would prefetch by the order of forward passes, and so the next micro-batch's weights too.
            units = [each for each in (stage.embedding, *stage.blocks, stage) if isinstance(each, FSDPModule)]
            for earlier, unit in itertools.pairwise([units[0], *units]):
                unit.set_modules_to_backward_prefetch([earlier])
        # All of a group's ranks must join its first call, and messages between stages involve only two.
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)
        self._report_progress = DistributedContext.alone(device).report_progress
        self._batch: list[tuple[Any, ...]] = []
        self._schedule: Schedule1F1B | ScheduleInterleaved1F1B | None = None
        self._torch_stages: list[_TorchStage] = []
        self._scheduled_for: object = None

    def forward_backward(self, *inputs: Any, last: bool) -> Tensor:
        """Collect the micro-batches, and run them all with the last. Only the last stage has a loss."""
        self._batch.append(inputs)
        loss = torch.zeros((), dtype=torch.float64, device=self._device)
        if not last:
            return loss
        numbers, losses = torch.arange(len(self._batch), device="cpu"), list[Tensor]()
        arguments = [numbers] if self._stages[0].is_first else []
        try:
            self._schedule_for(inputs[0]).step(
                *arguments, number=numbers, target=numbers, losses=losses, return_outputs=False
            )
        finally:
            self._batch.clear()
        for stage in self._torch_stages:
            stage.finish_sending()
        self._take_gradients()
        return loss + torch.stack(losses).detach().double().sum() if losses else loss

    def _schedule_for(self, tokens: Tensor) -> Schedule1F1B | ScheduleInterleaved1F1B:
        """A schedule has a fixed number of micro-batches, so each batch size of a ramp needs its own."""
        count, dims = len(self._batch), self.meshes.dims
        if self._schedule and self._scheduled_for == (count, tokens.shape):
            return self._schedule
        # Without these examples, torch would find the shapes by a hidden forward and backward pass.
        shape = activation_shape(tokens, self._shape.hidden, self.meshes)
        x = torch.empty(shape, dtype=self._dtype, device="meta", requires_grad=True)
        number, loss = torch.empty(1, dtype=torch.int64, device="meta"), x.new_empty((), dtype=torch.float32)
        self._torch_stages = []
        for stage in self._stages:
            own = _TorchStage(
                _Call(partial(self._forward, stage)),
                stage.index,
                dims.pp * dims.chunks,
                self._device,
                input_args=number if stage.is_first else x,
                output_args=loss.requires_grad_() if stage.is_last else x,
                group=self._group,
            )
            own.around_backward, own.sends_itself = partial(self._backward, stage), dims.chunks > 1
            self._torch_stages.append(own)
        # The head has computed the loss, divided by the whole batch's tokens.
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if dims.chunks > 1:
            self._schedule = ScheduleInterleaved1F1B(list(self._torch_stages), count, **options)
        else:
            self._schedule = Schedule1F1B(self._torch_stages[0], count, **options)
        self._scheduled_for = count, tokens.shape
        return self._schedule

    def _forward(self, stage: Stage, x: Tensor, number: Tensor) -> Tensor:
        out: Tensor = stage(None if stage.is_first else x, *self._batch[int(number)])
        self._report_progress()
        return out

    def _backward(self, stage: Stage, number: int, backward: Callable[[], None]) -> None:
        self._prepare_backward(stage, last=number == len(self._batch) - 1)
        self._accumulate_offloaded()
        backward()
        if self._offloads:
            self._take_gradients()
        self._report_progress()

    def _named_masters(self) -> dict[str, nn.Parameter]:
        masters = super()._named_masters()
        return {
            _EMBEDDING if self._has_copy and name == _HEAD else name: each for name, each in masters.items()
        }

    def _owns(self, name: str) -> bool:
        return super()._owns(name) and not (self._has_copy and name == _EMBEDDING)

    def _complete_gradients(self) -> None:
        super()._complete_gradients()
        tied = self._shards.get(_EMBEDDING) if self._shape.tie_embeddings else None
        if tied is not None and tied.grad is not None:
            ours = tied.grad.to(self._device)
            theirs = torch.empty_like(ours)
            with_stage(0 if self._has_copy else -1, self.meshes, send=ours, receive=theirs)
            tied.grad.add_(theirs.to(tied.device))
