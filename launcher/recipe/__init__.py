"""The recipe: its schema, loading and overrides. Imports no torch."""
