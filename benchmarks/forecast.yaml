# The run that forecast.py forecasts and then trains: tiny at 195k parameters, on 40 tokens for each.
extends: tiny
model: {hidden: 80, ffn: 240, mup_base_hidden: 64}
data: {seq_len: 16}  # With 128, the loss drops by a step at 60k parameters, and no law fits.
train: {tokens: 7.8M, global_batch: 128, device: cpu}
optimizer: {lr: 5e-3}
schedule: {name: wsd, decay_share: 0.2, warmup_steps: 80}
parallel: {engine: fsdp, zero_stage: 0}
checkpoint: {every: 1000}
eval: {every: null, tokens: 100K}
