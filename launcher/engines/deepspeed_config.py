"""Compute DeepSpeed's config and what stays gathered at stage 3, without torch."""

from dataclasses import dataclass
from typing import Any

from launcher.model.spec import ModelSpec
from launcher.recipe.layout import Layout
from launcher.recipe.shape import ModelShape


@dataclass(frozen=True)
class Buckets:
    """DeepSpeed's buffer sizes, in elements. It allocates them in full, so they scale with the model."""

    reduce: int
    persistent: int
    """ZeRO-3 never frees a parameter of at most this size."""
    sub_group: int
    """ZeRO-3 updates, and swaps to NVMe, about this many master weights at a time."""

    @classmethod
    def for_model(cls, model: ModelSpec | ModelShape) -> "Buckets":
        block = model.block_parameter_count
        # Larger messages than this gain no bandwidth. DeepSpeed wants an even size.
        reduce = min(block + block % 2, 100_000_000)
        return cls(reduce=reduce, persistent=model.hidden, sub_group=reduce)


def deepspeed_config(
    layout: Layout, model: ModelSpec | ModelShape, precision: str, nvme_path: str | None, *, gpu: bool
) -> dict[str, Any]:
    buckets = Buckets.for_model(model)
    zero: dict[str, Any] = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": buckets.reduce,
        "allgather_bucket_size": buckets.reduce,
        # Stage 1 would then reduce after every micro-batch, which is what it is chosen to avoid.
        # At stage 3 the engine overlaps its own messages.
        "overlap_comm": gpu and layout.zero_stage == 2,
    }
    if layout.zero_stage in (1, 2):
        # Reduce each bucket to the ranks that own it. The default, an all-reduce, moves twice as much.
        zero["use_multi_rank_bucket_allreduce"] = False
    if layout.zero_stage == 3:
        zero |= {
            # The engine sends a block's weights and gradients in one message each; see deepspeed_private.py.
            "stage3_prefetch_bucket_size": 0,
            "contiguous_gradients": False,
            # The default keeps up to 1e9 gathered parameters for reuse, whatever the model's size.
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": buckets.persistent,
            "sub_group_size": buckets.sub_group,
        }
    if layout.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": gpu}
    if layout.offload in ("all", "nvme"):
        zero["offload_param"] = {"device": "cpu", "pin_memory": gpu}
    if layout.offload == "nvme":
        zero["offload_optimizer"] |= {"device": "nvme", "nvme_path": nvme_path}

    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "zero_optimization": zero,
        # Clipping and loss scaling are done by the code that FSDP2 uses too; see optim/build.py.
        "gradient_clipping": 0.0,
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},
        "bf16": {"enabled": precision in ("bf16", "fp8"), "check_grad_overflow": True},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        # This timer waits for the device twice in every micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }
    if layout.zero_stage != 0:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def kept_blocks(shape: ModelShape, rank_tokens: float, tensor: int, recompute: str | float) -> int:
    """Return how many of the first blocks stay gathered between micro-batches at stage 3.

    Their weights fit in the memory of the activations that the backward pass has freed. The next forward pass
    frees them as the activations grow again, so the peak, which lies between the two passes, does not rise.
    """
    share = {"full": 1.0}.get(recompute, 0.0) if isinstance(recompute, str) else recompute
    others = shape.layers - round(share * shape.layers)
    # Unless fully recomputed, a block saves at least its input, q, v, attention's output and the gate.
    gate = shape.moe.active * shape.moe.ffn if shape.moe else shape.ffn
    more = (2 * shape.heads + shape.kv_heads) * shape.head_dim + gate
    saved = rank_tokens * (shape.layers * shape.hidden + others * more)
    return min(shape.layers, int(saved * tensor // shape.block_parameter_count))
