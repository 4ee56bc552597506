model: {layers: 1, hidden: 8, heads: 2, kv_heads: 1, ffn: 11, tie_embeddings: true, init_std: 0.3}
data:
  tokenizer: bytes
  seq_len: 16
  sources:
    ids: {path: tokens.npy, weight: 2}
    text: {path: text.txt, weight: 1}
  validation: 0.1
train: {steps: 12, global_batch: 12, precision: fp16, compile: false}
optimizer: {lr: 1e-2}
schedule: {warmup_steps: 3}
log: {tensorboard: false}
