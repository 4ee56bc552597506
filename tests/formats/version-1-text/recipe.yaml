output: run
model: {layers: 1, hidden: 8, heads: 2, ffn: 8}
data:
  tokenizer: words
  seq_len: 16
  cache: cache
  sources:
    dump: dump
    tales: tales.txt
    shards: {path: shards, dtype: uint16}
    chat:
      path: chat.jsonl
      template: |
        Q: {q} 
        <|turn|>{a}
  validation: held.txt
train: {steps: 8, global_batch: 8, micro_batch: 8, precision: fp32, compile: false, device: cpu}
optimizer: {lr: 1.0e-2}
parallel: {engine: fsdp}
eval: {every: 2, samples: 0}
checkpoint: {keep_last: 1, keep_best: false}
log: {tensorboard: false, report: false, system_every_s: null}
