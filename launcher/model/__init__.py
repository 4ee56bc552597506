"""The decoder. It knows no engine."""
