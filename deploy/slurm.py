"""A job under Slurm, seen from the login node. Its folder must be on a file system that the nodes share."""

import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from quorumsgd.config.cluster import Peer
from quorumsgd.config.schema import Config
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.deploy import supervisor
from quorumsgd.deploy.job import ENDED, Job, Report, check_folder, new_record, read_record, record_path
from quorumsgd.deploy.keys import write_keys
from quorumsgd.deploy.supervisor import STATE
from quorumsgd.errors import InputError, RunError
from quorumsgd.launch.slurm_queue import QueuedJob, slurm
from quorumsgd.system.clock import Clock
from quorumsgd.system.files import write_text

WARNING_SECONDS = 90  # before the time limit, at which the job saves and requeues itself
STOP, PAUSE = "stop", "pause"  # files that tell the tasks to end for good, and to end for a requeue
ADDRESS = "address.txt"  # in a server's folder, under grpc
QUEUE_POLL_SECONDS = 3


class SlurmJob(Job):
    @classmethod
    def plan(cls, config: Config, out: Path, resume: bool, *, python: str, gpus: int, options: Sequence[str]) -> Self:
        check_folder(out, resume)
        if resume and record_path(out).exists() and cls(out, read_record(out)).queue_state():
            raise InputError(f"the job in {out} is still in Slurm's queue. Stop it first.")
        resources = [f"--cpus-per-task={config.threads}"]
        if gpus > 0:
            resources.append(f"--gpus-per-task={gpus}")
        return cls(out, new_record("slurm", config, python, None) | {"options": [*resources, *options]})

    @property
    def folder(self) -> Path:
        return record_path(self.out).parent

    def describe(self) -> str:
        return f"{shlex.join(self._sbatch())}\n\n{self._script()}"

    def place(self, peer: Peer) -> str:
        return f"Slurm job {self._submitted}" if "id" in self.record else "no Slurm job yet"

    def start(self) -> None:
        is_new = not self.folder.exists()
        self.save()
        self.clear_states()
        (self.folder / STOP).unlink(missing_ok=True)
        shutil.rmtree(self.folder / "keys", ignore_errors=True)
        write_keys(self.folder / "keys", self.key_options)
        write_text(self.folder / "job.yaml", dump_yaml(self.record["config"]))
        write_text(self.folder / "job.sh", self._script())
        try:
            submitted = slurm(*self._sbatch())
            if submitted.returncode:
                raise InputError(
                    f"Slurm refused the job: {submitted.stderr.strip()}\nMend the --sbatch options or --gpus."
                )
        except InputError:
            if is_new:
                shutil.rmtree(self.folder)
            raise
        self.record["id"], self.record["cluster"] = QueuedJob.parse(submitted.stdout)
        self.save()

    def clear_states(self) -> None:
        for stale in (self.folder / PAUSE, *self.folder.glob(f"*/{STATE}"), *self.folder.glob(f"*/{ADDRESS}")):
            stale.unlink(missing_ok=True)

    def queue_state(self) -> str | None:
        """Return the job's state in Slurm, or None once it has left the queue."""
        return self._submitted.state() if "id" in self.record else None

    def reports(self, follow: bool) -> Iterator[Report | None]:
        offsets = dict.fromkeys([self.folder, *(self.folder / peer.slug for peer in self.peers)], 0)
        while True:
            queued = self.queue_state()
            for peer in self.peers:
                state, lines = supervisor.read_state(self.folder / peer.slug), []
                for source in [self.folder] * (peer == self.peers[0]) + [self.folder / peer.slug]:  # Slurm's own first
                    more, offsets[source] = supervisor.new_log_lines(source, offsets[source])
                    lines += more
                if queued is None and state["state"] not in ENDED:
                    state["state"] = "vanished"
                elif queued is not None and state["state"] in ("waiting", "stopped"):  # it may yet be requeued
                    state["state"] = f"waiting (the job is {queued})"
                yield Report(peer, state, lines)
            if not follow:
                return
            time.sleep(QUEUE_POLL_SECONDS)

    def stop(self) -> None:
        write_text(self.folder / STOP, "")
        for patience in (supervisor.GRACE_SECONDS + 10, 120):
            end = Clock().now() + patience
            while (state := self.queue_state()) not in (None, "pending") and Clock().now() < end:
                time.sleep(0.5)
            if self.queue_state() is None:
                return
            self._submitted.cancel()
        raise RunError(f"Slurm job {self._submitted} is still {state}. Ask the cluster's administrator.")

    @property
    def _submitted(self) -> QueuedJob:
        return QueuedJob(self.record["id"], self.record["cluster"])

    def _script(self) -> str:
        return f"#!/bin/sh\nexec {shlex.join(self.task_command('batch'))}\n"

    def task_command(self, part: str) -> list[str]:
        return [self.record["python"], "-P", "-m", "quorumsgd.deploy.slurm_node", part, str(self.out)]

    def _sbatch(self) -> list[str]:
        output = str(self.folder / supervisor.LOG).replace("%", "%%")
        return [
            *("sbatch", "--parsable", "--job-name=quorumsgd", f"--ntasks={len(self.peers)}", "--requeue", "--no-kill"),
            *(f"--signal=B:USR1@{WARNING_SECONDS}", "--open-mode=append", f"--output={output}"),
            *(f"--chdir={self.record['cwd']}", *self.record["options"], str(self.folder / "job.sh")),
        ]
