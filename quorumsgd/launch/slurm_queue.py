"""A job in Slurm's queue. Its number means something only on its own cluster."""

import shutil
import subprocess
from typing import NamedTuple, Self

from quorumsgd.errors import InputError


def slurm(*command: str) -> "subprocess.CompletedProcess[str]":
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]} is not installed here. Run this on a login node of the Slurm cluster.")
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


class QueuedJob(NamedTuple):
    number: str
    cluster: str | None = None  # None is the login node's own

    @classmethod
    def parse(cls, printed: str) -> Self:
        """Read the last word that `sbatch --parsable` has printed: `77`, or `77;gpu` under `--clusters`."""
        number, _, cluster = "".join(printed.split()[-1:]).partition(";")
        return cls(number, cluster or None)

    @property
    def text(self) -> str:
        return f"{self.number};{self.cluster}" if self.cluster else self.number

    def __str__(self) -> str:
        return f"{self.number} on cluster {self.cluster}" if self.cluster else self.number

    def state(self) -> str | None:
        """Return its state, or that of an array's first task. It is None once the job has left the queue."""
        listed = self._ask("squeue", "--noheader", "--format=%T", f"--jobs={self.number}")
        if listed.returncode and "Invalid job id" not in listed.stderr:
            return "unknown"  # the controller may be restarting
        lines = (line.strip() for line in listed.stdout.splitlines())
        return next((line.lower() for line in lines if line and not line.startswith("CLUSTER:")), None)

    def cancel(self) -> None:
        self._ask("scancel", self.number)

    def _ask(self, program: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
        where = [f"--clusters={self.cluster}"] if self.cluster else []
        return slurm(program, *where, *arguments)
