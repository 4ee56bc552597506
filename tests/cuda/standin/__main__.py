"""`python -m tests.cuda.standin [COMMAND...]` sets the stand-in up, and runs the command on it."""

import os
import sys
from pathlib import Path

from tests.cuda.standin.install import environment

variables = environment()
if command := sys.argv[1:]:
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    os.execvpe(command[0], command, variables)
