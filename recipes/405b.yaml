# 406B parameters on 2T tokens. The shape is Llama 3.1 405B's, from models/sku_list.py in meta-llama/llama-models.
# Hardware: 256 nodes of 8 GPUs with 80 GB each (H100), on InfiniBand.
extends: 70b                  # the same data and length

model:
  layers: 126
  hidden: 16384
  heads: 128
  kv_heads: 8
  ffn: 53248
  vocab: 128256               # the default tokenizer uses only 49,152 of these: set data.tokenizer
  rope_theta: 500000
  init_std: 0.008             # about 1 / sqrt(hidden)

data:
  seq_len: 8192

train:
  global_batch: 2048          # 17M tokens, and 128 micro-batches in each pipeline
  activation_checkpointing: auto

optimizer:
  lr: 8e-5

parallel:
  zero_stage: 1               # weights and gradients cross the network once a step
  tensor: 8
  pipeline: 16

checkpoint:
  keep_every: 50000           # each is about 4.9 TB

slurm:
  nodes: 256
