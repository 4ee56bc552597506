# A draft model for speculative decoding, distilled from a code model.
# Hardware: one node of 8 GPUs with 80 GB each (A100 or H100).
extends: base

model:
  layers: 4                   # a draft's latency grows with its depth, so it is shallow and wide
  hidden: 1024
  heads: 16
  kv_heads: 4
  ffn: 4096
  tie_embeddings: true
  rope_theta: 100000

distill:
  teacher: Qwen/Qwen2.5-Coder-7B-Instruct
  alpha: 0.9                  # a draft must match the teacher's tokens, not the text's
  temperature: 1.0

data:
  tokenizer: null             # the teacher's
  seq_len: 2048
  sources:
    code: {path: codeparrot/codeparrot-clean, text_field: content, max_tokens: 10B, weight: 1}
    instructions:
      path: ise-uiuc/Magicoder-Evol-Instruct-110K
      template: "### Instruction\n{instruction}\n\n### Response\n{response}"
      weight: 0
  stages:                     # first code, then instructions like those at inference
    - {after: 98%, weights: {instructions: 0.5, code: 0.5}}

train:
  tokens: 10B
  global_batch: 256

optimizer:
  lr: 1e-3

schedule:
  name: wsd
  warmup_steps: 500

parallel:
  zero_stage: 1

slurm:
  nodes: 1
  gpus_per_node: 8
  time: 24:00:00
