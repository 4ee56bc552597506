"""`pretrain doctor`: what would stop or slow a run on these nodes, and what to do about it."""
