"""Slurm's commands as shell scripts, for answers that a real cluster cannot be made to give."""


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def command(self, name, script):
        """In the script, `$n` counts the calls so far that had the same arguments."""
        calls = self.folder / "calls"
        count = f'echo "{name} $*" >> {calls}; n=$(/bin/grep -cxF -- "{name} $*" {calls})'
        (self.folder / name).write_text(f"#!/bin/sh\n{count}\n{script}\n")
        (self.folder / name).chmod(0o755)

    def calls(self, start):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.startswith(start)]
