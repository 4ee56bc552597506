"""One rank of a run. Start it with deepspeed, torchrun, srun or python; `--help` lists its flags."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts a script's folder first on the path, where `data` or `model` would hide other packages.
    package = Path(__file__).resolve().parent
    sys.path = [str(package.parent), *(entry for entry in sys.path if Path(entry).resolve() != package)]
    sys.path.append(str(package.parent / "kernels"))  # for a checkout that is not installed

    from launcher.cli.worker import main

    main()
