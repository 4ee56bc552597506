"""Readers for each format of a source's files."""
