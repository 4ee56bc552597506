# Extends Qwen3-8B from its 32k context to 128k, on 5B tokens of books and web text.
# Hardware: 4 nodes of 8 GPUs with 80 GB each (H100).
extends: base

model:
  init_from: Qwen/Qwen3-8B-Base
  rope_scaling: {type: yarn, factor: 4, original_seq_len: 32768}

data:
  tokenizer: null             # the model's
  seq_len: 131072
  mask_documents: true        # otherwise most attention would go to unrelated documents
  sources:
    books: {path: emozilla/pg19, weight: 0.5}
    web:                      # short documents, so that the model keeps its short-context skills
      path: HuggingFaceFW/fineweb-edu
      config: sample-10BT
      max_tokens: 3B
      weight: 0.5

train:
  tokens: 5B
  global_batch: 32            # 4M tokens
  activation_checkpointing: auto

optimizer:
  lr: 2e-5

schedule:
  warmup_steps: 100

parallel:
  engine: fsdp
  context: 8                  # each GPU has 16k tokens of a sequence

checkpoint:
  every: 100

eval:
  every: 100

slurm:
  nodes: 4
  gpus_per_node: 8
  time: 24:00:00
