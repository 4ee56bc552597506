model: {layers: 1, hidden: 16, heads: 2, ffn: 32}
data: {seq_len: 16, sources: {text: text.txt}, validation: 0.2}
train: {steps: 4, global_batch: 2, precision: fp32, compile: false, device: cpu}
parallel: {engine: fsdp}
eval: {every: 2}
log: {tensorboard: false, report: false}
