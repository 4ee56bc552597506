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

    def list_job(self, state, command, started="N/A"):
        """Have squeue show job 7, queued in the working folder."""
        self.command(
            "squeue",
            f"printf '7\\0377\\037{state}\\037None\\037{started}\\037%s\\037%s\\n' \"$PWD\" '{command}'",
        )

    def calls(self, start):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.startswith(start)]
