"""Start and supervise the ranks. Only `torchrun.py` imports torch at the top."""
