"""The CPU time of an encrypted round, against the last commit that only authenticated its messages.

Each side runs its own `benchmarks.transports`. They take turns, so that the machine's load affects them alike.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from benchmarks.table import Table

HERE, WITH_MACS = Path(__file__).parents[1], "3c5b4cf"
SIZES = {19_090: (20, None), 11_000_000: (1, 1.25)}  # d: rounds in a turn, and the most for the ratio
TURNS = 9
SERVE = """
import sys
from multiprocessing.connection import Connection
from benchmarks.transports import serve, torch
torch.set_num_threads(1)
serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Connection(int(sys.argv[4])))
"""


@contextmanager
def serving(checkout: Path, transport: str, workers: int) -> Iterator[Connection]:
    ours, theirs = Pipe()
    command = [sys.executable, "-c", SERVE, transport, *map(str, (workers, max(SIZES), theirs.fileno()))]
    with subprocess.Popen(command, cwd=checkout, pass_fds=[theirs.fileno()]) as server:
        theirs.close()
        try:
            yield ours
        finally:
            server.kill()


def cpu_seconds(line: Connection, d: int, rounds: int) -> float:
    line.send((d, rounds))
    cpu, _ = line.recv()
    return cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=15)
    workers = parser.parse_args().workers
    table = Table(f"d, with {workers} workers", "transport", "with MACs, ms of CPU", "encrypted / with MACs")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", WITH_MACS], cwd=HERE)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        for transport in ("rpc", "isolate"):
            with serving(Path(earlier), transport, workers) as before, serving(HERE, transport, workers) as now:
                for d, (rounds, most) in SIZES.items():
                    turns = [(cpu_seconds(before, d, rounds), cpu_seconds(now, d, rounds)) for _ in range(TURNS)]
                    with_macs, encrypted = map(statistics.median, zip(*turns, strict=True))
                    table.row(f"{d:,}", transport, f"{1e3 * with_macs:.1f}", table.against(encrypted / with_macs, most))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
