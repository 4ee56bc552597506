# 13.2B parameters on 2T tokens. The blocks, batch and rate are Llama 2 13B's.
# Hardware: 16 nodes of 8 GPUs with 80 GB each (A100 or H100), on InfiniBand.
extends: 7b                   # the same data, length, optimizer and engine

model:
  layers: 40
  hidden: 5120
  heads: 40
  ffn: 13824

slurm:
  nodes: 16
