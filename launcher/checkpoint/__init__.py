"""The checkpoint format, its store, and Hugging Face import and export. It knows no engine."""
