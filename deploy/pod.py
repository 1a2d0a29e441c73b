"""A container's main process under Kubernetes or Compose, and Kubernetes' probe.

A StatefulSet restarts whatever exits, so a process whose run has a result leaves a mark, and the container then rests.
"""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from quorumsgd.deploy import supervisor
from quorumsgd.errors import RunError

MOST_RETRIES = 10


def run(folder: Path, command: list[str]) -> int:
    terminated = supervisor.signalled(signal.SIGTERM)
    if not _has_result(folder):
        supervisor.supervise(folder, command, terminated, own_log=False)
        if not _has_result(folder):
            return 1
    print(f"the job has {supervisor.read_state(folder)['state']}; this container rests until it is deleted", flush=True)
    while not terminated():
        time.sleep(0.5)
    return 0


def run_in_compose(folder: Path, command: list[str]) -> int:
    """Compose's own restarts cannot tell a diverged run from a failure, so they are made here."""
    terminated = supervisor.signalled(signal.SIGTERM)
    for _ in range(1 + MOST_RETRIES):
        status = supervisor.supervise(folder, command, terminated, own_log=False)
        if status != RunError.exit_status or terminated():
            break
    return status if status >= 0 else 128 - status  # as a shell reports a signal


def is_healthy(folder: Path, port: int) -> bool:
    """Done, or running and not frozen, and listening if it has a port."""
    state = supervisor.read_state(folder)
    with suppress(psutil.Error, KeyError):
        process = psutil.Process(state["pid"])
        listening = [each.laddr.port for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        return process.status() != psutil.STATUS_STOPPED and (not port or port in listening)
    return _has_result(folder)


def _has_result(folder: Path) -> bool:
    return supervisor.read_state(folder)["state"] in supervisor.RESULTS.values()


if __name__ == "__main__":
    action, folder, *rest = sys.argv[1:]
    if action == "probe":
        sys.exit(not is_healthy(Path(folder), int(rest[0])))
    sys.exit({"run": run, "compose": run_in_compose}[action](Path(folder), rest))
