"""Existing models that a run takes weights from, or distils."""
