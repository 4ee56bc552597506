# A byte-level model that learns Python from the interpreter's own standard library.
# Hardware: any laptop. It needs no GPU and downloads nothing.

model:
  layers: 2
  hidden: 128
  heads: 4
  kv_heads: 2
  ffn: 384
  vocab: 257                  # 256 bytes and the end of a document

data:
  tokenizer: bytes
  seq_len: 128
  sources:
    python: builtin:python
  validation: 0.01

train:
  steps: 200
  global_batch: 24            # 1, 2, 3 or 4 ranks can split it
  precision: fp32             # most CPUs are slow in 16 bits
  compile: false              # compiling would take longer than it saves

optimizer:
  lr: 3e-3

schedule:
  warmup_steps: 20

checkpoint:
  every: 100

eval:
  every: 100
  tokens: 30K

slurm:
  nodes: 1
  gpus_per_node: 1
  time: 00:15:00
