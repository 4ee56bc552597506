"""Scoring and sampling from a model."""
