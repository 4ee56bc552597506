"""The `Engine` interface, and its FSDP2 and DeepSpeed implementations."""
