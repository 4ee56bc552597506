"""Save, load and rotate checkpoints, and import and export Hugging Face models, for any engine."""
