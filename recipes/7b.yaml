# 6.9B parameters on 2T tokens, on DeepSpeed ZeRO-3 in bf16. The blocks, batch and rate are Llama 2 7B's.
# Hardware: 8 nodes of 8 GPUs with 80 GB each (A100 or H100). One such node fits it too.
extends: base

model:
  layers: 32
  hidden: 4096
  heads: 32
  ffn: 11008
  vocab: 49152

data:
  seq_len: 4096
  sources:
    web:
      # Over 1.3T tokens, so under two passes. Tokenise it with `pretrain prepare` before you take GPUs.
      path: HuggingFaceFW/fineweb-edu
      config: default

train:
  tokens: 2T
  global_batch: 1024          # 4M tokens
  precision: bf16
  activation_checkpointing: auto

optimizer:
  lr: 3e-4

schedule:
  warmup_steps: 2000

parallel:
  engine: deepspeed
  zero_stage: 3
  keep_gathered: auto         # where there is room, gather the weights once a step

checkpoint:
  keep_every: 50000           # each is about 83 GB

eval:
  every: 1000

slurm:
  nodes: 8
  gpus_per_node: 8
  time: 48:00:00
