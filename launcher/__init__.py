"""Pretrain language models from one YAML recipe, on DeepSpeed or FSDP2."""

__version__ = "0.1.0"
