"""Meshes of ranks, and what is applied to a model from outside."""
