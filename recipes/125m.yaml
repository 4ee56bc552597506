# 123M parameters on 2.5B tokens, about 20 for each parameter.
# Hardware: one GPU with 24 GB or more and bf16 (Ampere or later).
extends: base

model:
  layers: 12
  hidden: 768
  heads: 12
  ffn: 2048
  vocab: 49152
  tie_embeddings: true        # a separate head would add almost a third

data:
  seq_len: 2048
  sources:
    web:
      path: HuggingFaceFW/fineweb-edu
      config: sample-10BT

train:
  tokens: 2.5B
  global_batch: 256           # 0.5M tokens

optimizer:
  lr: 1e-3

schedule:
  warmup_steps: 300

parallel:
  engine: fsdp
  zero_stage: 0               # the whole training state is 2 GB, so sharding would only add traffic

eval:
  every: 250
  tokens: 5M

slurm:
  nodes: 1
  gpus_per_node: 1
  time: 24:00:00
