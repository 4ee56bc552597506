# 69.3B parameters on 2T tokens. The blocks, batch and rate are Llama 2 70B's.
# Hardware: 32 nodes of 8 GPUs with 80 GB each (H100), on InfiniBand.
extends: 7b                   # the same data, length and batch

model:
  layers: 80
  hidden: 8192
  heads: 64
  kv_heads: 8
  ffn: 28672
  init_std: 0.01              # about 1 / sqrt(hidden)

train:
  activation_checkpointing: full   # leaves room for micro-batches large enough to hide the gathers

optimizer:
  lr: 1.5e-4

parallel:
  engine: fsdp
  zero_stage: 3

checkpoint:
  keep_last: 2                # each is about 830 GB
  keep_every: 100000

recovery:
  hang_timeout_s: 1200

slurm:
  nodes: 32
