# What the GPU recipes share. It has no model and no length: extend it, or one of the others.

data:
  tokenizer: HuggingFaceTB/SmolLM2-135M   # ungated; 49,152 ids
  validation: 0.001

train:
  micro_batch: auto
  precision: bf16
  compile: true

optimizer:
  name: adamw
  betas: [0.9, 0.95]          # a second moment that forgets quickly recovers sooner from a loss spike
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0

schedule:
  name: cosine                # down to a tenth of the peak rate

checkpoint:
  every: 1000
  every_minutes: 30           # the most work that a crash can cost
  keep_last: 3

eval:
  every: 500
  tokens: 20M
