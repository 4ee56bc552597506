# tiny, with eight experts in each block, of which a token goes to two.
# Hardware: any laptop. It needs no GPU and downloads nothing.
extends: tiny

model:
  qk_norm: true               # with it, the export is a Qwen3-MoE
  moe:
    experts: 8
    active: 2
    ffn: 192

parallel:
  engine: fsdp                # the engine that can split the experts: --set parallel.expert=2
