"""What runs inside the Slurm job: `batch` once, and `task` for each server and worker."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.deploy import supervisor
from quorumsgd.deploy.job import ENDED, read_record
from quorumsgd.deploy.slurm import ADDRESS, PAUSE, STOP, SlurmJob
from quorumsgd.errors import Diverged
from quorumsgd.launch.slurm_queue import slurm
from quorumsgd.system.files import write_text

MASTER = "QUORUMSGD_MASTER"


def batch(job: SlurmJob) -> int:
    """Start the tasks, and requeue the job if its time runs out. Slurm itself requeues a preempted one."""
    out_of_time, _ = supervisor.signalled(signal.SIGUSR1), supervisor.signalled(signal.SIGTERM)
    job_id = os.environ["SLURM_JOB_ID"]
    job.clear_states()
    first = slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).stdout.split()[0]
    master = _free_address(first)  # this script runs on the first node too
    # Task 0 lands on the first node. No task's end may end the others.
    options = ["--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--distribution=block", "--export=ALL"]
    options.append(f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', '1')}")
    srun = subprocess.Popen(["srun", *options, *job.task_command("task")], env=os.environ | {MASTER: master})
    while srun.poll() is None:
        if out_of_time():
            (job.folder / PAUSE).touch()
        time.sleep(0.2)
    if "finished" in _server_states(job):
        return 0
    if "diverged" in _server_states(job):
        return Diverged.exit_status
    if out_of_time() and not (job.folder / STOP).exists():
        print("the time limit is near, so the job has saved and goes back into the queue", flush=True)
        print(slurm("scontrol", "requeue", job_id).stderr, end="")
    return 1


def task(job: SlurmJob) -> int:
    peer, terminated = job.peers[int(os.environ["SLURM_PROCID"])], supervisor.signalled(signal.SIGTERM)

    def must_stop() -> bool:
        if peer not in job.leaders:
            return all(state in ENDED for state in _server_states(job))
        return terminated() or any((job.folder / name).exists() for name in (STOP, PAUSE))

    cluster = _cluster(job, peer, must_stop)
    if cluster is None:
        return 0
    out = job.out if peer.role == "server" else None  # every node can read the server's model
    command = supervisor.node_command(peer, job.folder / "job.yaml", out) + [f"--set=cluster={json.dumps(cluster)}"]
    supervisor.supervise(job.folder / peer.slug, command, must_stop, ignore_sigterm=peer not in job.leaders)
    return 0


def _cluster(job: SlurmJob, peer: Peer, must_stop: Callable[[], bool]) -> dict[str, Any] | None:
    """Several gRPC servers publish their addresses in the job's folder, since a node may lack any given port."""
    if job.record["config"]["transport"] != "grpc" or job.record["servers"] == 1:
        return {"master": os.environ[MASTER]}
    files = {each: job.folder / each.slug / ADDRESS for each in job.servers}
    if peer in files:
        files[peer].parent.mkdir(exist_ok=True)
        write_text(files[peer], _free_address(os.environ["SLURMD_NODENAME"]))
    while not all(path.exists() for path in files.values()):
        if must_stop() or (job.folder / STOP).exists():
            return None
        time.sleep(0.2)
    return {"servers": [path.read_text() for path in files.values()]}


def _free_address(this_node: str) -> str:
    address = re.search(r"NodeAddr=(\S+)", slurm("scontrol", "show", "node", this_node).stdout)
    return str(Address(address[1] if address else this_node, _free_port()))


def _free_port() -> int:
    """Find one below the ports that the system hands out, so that nothing takes it before the server does."""
    for port in random.sample(range(20000, 30000), 200):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise SystemExit("error: this node has no free port from 20000 to 29999.")


def _server_states(job: SlurmJob) -> list[str]:
    return [supervisor.read_state(job.folder / peer.slug)["state"] for peer in job.leaders]


if __name__ == "__main__":
    out = Path(sys.argv[2])
    sys.exit({"batch": batch, "task": task}[sys.argv[1]](SlurmJob(out, read_record(out))))
