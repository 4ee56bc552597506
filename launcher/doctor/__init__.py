"""`pretrain doctor`: find what would stop or slow a run on these nodes, and say what to do about it."""
