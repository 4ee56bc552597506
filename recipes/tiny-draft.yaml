# A draft model for SmolLM2-135M, distilled from it on the interpreter's standard library.
# Hardware: any laptop with 8 GB. It downloads the teacher, of 270 MB.
extends: tiny

model:
  hidden: 96
  heads: 3
  kv_heads: 1
  ffn: 256
  vocab: null                 # the teacher's
  tie_embeddings: true

distill:
  teacher: HuggingFaceTB/SmolLM2-135M
  alpha: 0.9

data:
  tokenizer: null             # the teacher's

train:
  steps: 300
  global_batch: 4

optimizer:
  lr: 5e-3

eval:
  every: 150
  tokens: 8192
