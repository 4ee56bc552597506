# 1.1B parameters on 100B tokens. The blocks are Llama 3.2 1B's.
# Hardware: one node of 8 GPUs with 80 GB each (A100 or H100).
extends: base

model:
  layers: 16
  hidden: 2048
  heads: 32
  kv_heads: 8
  ffn: 8192
  vocab: 49152
  tie_embeddings: true

data:
  seq_len: 4096
  sources:
    web:
      path: HuggingFaceFW/fineweb-edu
      config: sample-100BT

train:
  tokens: 100B
  global_batch: 512           # 2M tokens

optimizer:
  lr: 5e-4

schedule:
  warmup_steps: 1000

parallel:
  engine: fsdp
  zero_stage: 2               # full weights are 2 GB: keeping them saves gathering them again for backward

checkpoint:
  keep_every: 10000

slurm:
  nodes: 1
  gpus_per_node: 8
  time: 48:00:00
