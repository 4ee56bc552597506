# The 70b recipe on FSDP2, with each matrix split over the 8 GPUs of a node.
# Hardware: 64 nodes of 8 GPUs with 80 GB each (H100), on InfiniBand.
extends: 70b

parallel:
  engine: fsdp
  tensor: 8                   # a GPU gathers an eighth of each block, and keeps an eighth of its activations

slurm:
  nodes: 64
