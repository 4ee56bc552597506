# 30.1B parameters, of which 2.9B are active, on 2T tokens. The blocks are Qwen3-30B-A3B's.
# Hardware: 8 nodes of 8 GPUs with 80 GB each (H100), on InfiniBand.
extends: 7b                   # the same data, length, batch and rate

model:
  layers: 48
  hidden: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  ffn: null                   # no block is dense
  qk_norm: true
  moe:
    experts: 128
    active: 8
    ffn: 768
    balance_loss: 1e-3        # for each of 48 blocks

parallel:
  engine: fsdp
  # A rank has enough tokens here to hide the gathers of all experts, so the planner finds this faster than
  # exchanging tokens. On a slower network, set 8, or let `pretrain plan --model 30b-a3b` choose.
  expert: 1

checkpoint:
  keep_last: 2                # each is about 360 GB
  keep_every: 100000
