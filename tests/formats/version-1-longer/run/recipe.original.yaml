output: run
model: {layers: 1, hidden: 8, heads: 2, ffn: 8}
data: {tokenizer: bytes, seq_len: 16, sources: {a: a.txt}, validation: 0.01}
train: {steps: 4, global_batch: 2, precision: fp32, compile: false}
parallel: {engine: fsdp, zero_stage: 0}
checkpoint: {keep_last: 1, keep_best: false}
log: {tensorboard: false}
eval: {every: 2}
