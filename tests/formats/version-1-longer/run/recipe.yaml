output: run
seed: 0
trust_code: []
model:
  layers: 1
  hidden: 8
  heads: 2
  kv_heads: 2
  head_dim: 4
  ffn: 8
  vocab: 257
  tie_embeddings: false
  rope_theta: 10000.0
  rope_scaling: null
  norm_eps: 1.0e-05
  qk_norm: false
  qkv_bias: false
  sliding_window: null
  dropout: 0.0
  init_std: 0.02
  init_from: null
  hf: null
  factory: null
  options: {}
data:
  tokenizer: bytes
  seq_len: 16
  sources:
    a:
      path: a.txt
      weight: null
      text_field: text
      template: null
      prompt_loss: true
      format: auto
      dtype: null
      skip_broken: false
      max_document_chars: null
      config: null
      split: train
      revision: null
      max_tokens: null
  stages: []
  validation: 0.01
  mask_documents: false
  eos_id: null
  cache: null
  prepare_limit_bytes: 2000000000
train:
  tokens: null
  steps: 8
  epochs: null
  global_batch: 2
  batch_ramp: null
  micro_batch: auto
  precision: fp32
  activation_checkpointing: 'none'
  compile: false
  device: auto
  deterministic: false
  loss: fused
  kernels: torch
  attention: auto
  branch_from: null
optimizer:
  name: adamw
  lr: 0.0003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.1
  clip: 1.0
schedule:
  name: cosine
  warmup_steps: 0
  min_lr: null
  decay_share: 0.1
parallel:
  engine: fsdp
  zero_stage: 0
  shard_size: null
  offload: 'none'
  nvme_path: null
  tensor: 1
  context: 1
checkpoint:
  every: 1000
  every_minutes: 30.0
  keep_last: 1
  keep_every: null
  keep_best: false
eval:
  every: 2
  tokens: 20000000
  patience: null
  samples: 2
  prompts: []
  sample_tokens: 32
log:
  every: 10
  tensorboard: false
  wandb: null
  system_every_s: 60.0
  report: false
  track_memory: false
  profile_steps: []
  profile_ranks:
  - 0
recovery:
  max_restarts: 3
  hang_timeout_s: 600.0
  silence_timeout_s: null
  spare_nodes: 0
  min_nodes: null
  max_skipped_steps: 50
  spike_factor: 10.0
  blow_up_factor: 1.5
  blow_up_steps: 100
  window_steps: 100
  max_rollbacks: 3
distill: null
slurm:
  nodes: 1
  gpus_per_node: null
  cpus_per_task: null
  time: null
  save_margin_s: 300.0
  partition: null
  prepare_partition: null
  account: null
  qos: null
  constraint: null
  options: []
