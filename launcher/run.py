"""Run one rank, under deepspeed, torchrun, srun or python. `--help` lists its flags."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts a script's folder first on the path, where `data` or `model` would hide other packages.
    package = Path(__file__).resolve().parent
    sys.path = [entry for entry in sys.path if Path(entry).resolve() != package]
    if (package.parent / "kernels/pretrain_kernels").is_dir():  # a checkout, which need not be installed
        sys.path = [str(package.parent), *sys.path, str(package.parent / "kernels")]

    from launcher.cli.worker import main

    main()
