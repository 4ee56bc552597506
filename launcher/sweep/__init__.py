"""Searching over recipe keys: each trial is an ordinary run in a folder of its own."""
