"""The built-in decoder, external models and the loss. Nothing here depends on an engine."""
