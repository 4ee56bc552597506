"""Errors, files, locks, ranks and other basics that every package shares."""
