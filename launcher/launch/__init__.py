"""Start and supervise the ranks. Only `torchrun.py` and `rendezvous.py` import torch at the top."""
