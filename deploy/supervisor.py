"""Keeps one process of a job running, and records its state and log in a folder.

`python -m quorumsgd.deploy.supervisor FOLDER COMMAND...` needs no terminal and no parent.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from quorumsgd.config.cluster import Peer
from quorumsgd.errors import Diverged, Interrupted, Restartable
from quorumsgd.system.files import write_text
from quorumsgd.system.processes import end, how_it_ended, spawn

STATE, LOG = "state.json", "log.txt"
MOST_QUICK_DEATHS = 10
GRACE_SECONDS = 25
RESULTS = {0: "finished", Diverged.exit_status: "diverged"}  # by exit status: the states of a run that has a summary


def node_arguments(role: str, rank: int | str, config: Path | str, out: Path | str | None) -> list[str]:
    """`out` is the run's folder for a server, and for a worker that of its copy of the model, if it keeps one."""
    arguments = [role, str(config), f"--rank={rank}", f"--out={out}" if out else "--no-copy"]
    return [*arguments, "--resume"] if role == "server" else arguments


def node_command(peer: Peer, config: Path, out: Path | None) -> list[str]:
    return [sys.executable, "-P", "-m", "quorumsgd", *node_arguments(peer.role, peer.rank, config, out)]


def supervise(
    folder: Path,
    command: Sequence[str],
    must_stop: Callable[[], bool],
    ignore_sigterm: bool = False,
    own_log: bool = True,
) -> int:
    """Run the command, and again if a signal kills it or it asks for that. Any other exit is final: it has said why.

    With `ignore_sigterm`, a worker can still answer a server that saves after one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    restarts = quick_deaths = 0
    with (folder / LOG).open("a", buffering=1) if own_log else nullcontext(sys.stdout) as log:
        while True:
            started = time.monotonic()
            child = spawn(command, log, ignoring=[signal.SIGTERM] if ignore_sigterm else [])
            _record(folder, state="running", pid=child.pid, restarts=restarts)
            while child.poll() is None and not must_stop():
                time.sleep(0.2)
            end([child], 0 if ignore_sigterm else GRACE_SECONDS)
            status = child.wait()
            quick_deaths = quick_deaths + 1 if time.monotonic() - started < 60 else 0
            if 0 <= status != Restartable.exit_status or must_stop() or quick_deaths > MOST_QUICK_DEATHS:
                break
            restarts += 1
            log.write(f"it {how_it_ended(status)}, and is restarted\n")
            time.sleep(0.2 * quick_deaths)
    unfinished = "stopped" if must_stop() or status == Interrupted.exit_status else "failed"
    _record(folder, state=RESULTS.get(status, unfinished), restarts=restarts)
    return status


def read_state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / STATE).read_bytes()))
    except (OSError, ValueError):
        return {"state": "waiting"}


def running_supervisor(folder: Path) -> psutil.Process | None:
    """Find it on this host. The folder must be among its arguments, since a process id can be reused."""
    with suppress(psutil.Error, KeyError):
        process = psutil.Process(read_state(folder)["supervisor"])
        if str(folder) in process.cmdline():
            return process
    return None


def new_log_lines(folder: Path, offset: int) -> tuple[list[str], int]:
    try:
        with (folder / LOG).open("rb") as log:
            log.seek(offset)
            content = log.read()
    except OSError:
        return [], offset
    whole = content[: content.rfind(b"\n") + 1]
    return whole.decode(errors="replace").splitlines(), offset + len(whole)


def signalled(*numbers: int) -> Callable[[], bool]:
    received = []
    for number in numbers:
        signal.signal(number, lambda number, _: received.append(number))
    return lambda: bool(received)


def _record(folder: Path, **state: Any) -> None:
    write_text(folder / STATE, json.dumps(state | {"supervisor": os.getpid()}))


if __name__ == "__main__":
    supervise(Path(sys.argv[1]), sys.argv[2:], signalled(signal.SIGTERM))
    for key in Path(sys.argv[1]).glob("keys/*"):
        key.unlink()
