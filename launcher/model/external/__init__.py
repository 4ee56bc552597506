"""Models other than our decoder: from transformers, or from a user's factory."""
