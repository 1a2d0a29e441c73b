"""A Kubernetes container's main process, and its probe.

A StatefulSet restarts whatever exits, so a process that has finished leaves a mark, and the container then rests.
"""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from quorumsgd.deploy import supervisor


def run(folder: Path, command: list[str]) -> int:
    terminated = supervisor.signalled(signal.SIGTERM)
    if supervisor.read_state(folder)["state"] != "finished":
        status = supervisor.supervise(folder, command, terminated, own_log=False)
        if status:
            return 1
    print("the job has finished; this container rests until it is deleted", flush=True)
    while not terminated():
        time.sleep(0.5)
    return 0


def is_healthy(folder: Path, port: int) -> bool:
    """Finished, or running and not frozen, and listening if it has a port."""
    state = supervisor.read_state(folder)
    with suppress(psutil.Error, KeyError):
        process = psutil.Process(state["pid"])
        listening = [each.laddr.port for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        return process.status() != psutil.STATUS_STOPPED and (not port or port in listening)
    return bool(state["state"] == "finished")


if __name__ == "__main__":
    action, folder, *rest = sys.argv[1:]
    sys.exit(run(Path(folder), rest) if action == "run" else not is_healthy(Path(folder), int(rest[0])))
