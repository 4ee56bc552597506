# The 70b recipe on FSDP2, with each matrix split over 4 GPUs of a node.
# Hardware: 64 nodes of 8 GPUs with 80 GB each (H100), on InfiniBand.
extends: 70b

train:
  activation_checkpointing: auto

parallel:
  engine: fsdp
  tensor: 4                   # a GPU gathers a quarter of each block, and keeps a quarter of its activations

slurm:
  nodes: 64
