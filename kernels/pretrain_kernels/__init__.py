"""Fused operations for pretraining."""
