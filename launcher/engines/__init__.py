"""One small interface, with FSDP2 and DeepSpeed behind it."""
