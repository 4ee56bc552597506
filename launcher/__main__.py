"""`python -m launcher` is `pretrain`."""

from launcher.cli import main

main()
