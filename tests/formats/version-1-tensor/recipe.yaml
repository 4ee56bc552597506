model: {layers: 1, hidden: 8, heads: 2, ffn: 11, vocab: 37, qkv_bias: true, init_std: 0.3}
data:
  seq_len: 8
  sources:
    early: {path: early.npy, weight: 1}
    late: {path: late.npy, weight: 0}
  stages: [{after: 400, weights: {early: 1, late: 2}}]
  validation: 0.1
train: {steps: 12, global_batch: 6, precision: fp16, compile: false, branch_from: parent}
optimizer: {lr: 1e-2}
schedule: {name: wsd, warmup_steps: 2, decay_share: 0.3}
parallel: {engine: fsdp, tensor: 2}
checkpoint: {every: 2}
eval: {every: 2}
recovery: {window_steps: 4, max_skipped_steps: 2}
log: {tensorboard: false, report: false}
