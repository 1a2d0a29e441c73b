"""A deployed job: its record in the job's folder, and following it to its end."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quorumsgd.config.cluster import Peer, all_peers
from quorumsgd.config.consistency import settle
from quorumsgd.config.load import config_data, load_config
from quorumsgd.config.schema import Config
from quorumsgd.deploy.keys import KeyOptions
from quorumsgd.deploy.supervisor import RESULTS
from quorumsgd.errors import Diverged, InputError, Interrupted, RunError, printable, reading
from quorumsgd.plan.requirements import check_combination, setting_parts
from quorumsgd.record.layout import CONFIG, results_folder, server_folder
from quorumsgd.record.migrations import as_it_began, upgraded_deploy_record
from quorumsgd.system.clock import Clock
from quorumsgd.system.files import write_text

FORMAT = 1
ENDED = (*RESULTS.values(), "failed", "stopped", "vanished")
LINGER_SECONDS = 30  # for the other servers, once one has finished


class Report(NamedTuple):
    peer: Peer
    state: dict[str, Any]
    lines: list[str]


def record_path(out: Path) -> Path:
    return out / "deploy" / "job.json"


def read_record(out: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(record_path(out).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{out} holds no deployed job. Name the folder that was given as --out.") from None
    if record.get("format") != FORMAT:
        raise InputError(f"{record_path(out)} has format {record.get('format')}, not {FORMAT}. Upgrade quorumsgd.")
    with reading(record_path(out), "Restore it, or deploy to another --out."):
        return upgraded_deploy_record(record)


def check_folder(out: Path, resume: bool) -> None:
    if not resume and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not a new or empty folder. Choose another --out, or add --resume.")


def as_deployed_before(config: Config, out: Path) -> Config:
    """For a resume. The workers see no stored run, and need the defaults that it began with too."""
    stored = results_folder(out) / CONFIG
    if stored.exists() or not record_path(out).exists():
        return as_it_began(config, stored)
    began = load_config(read_record(out)["config"])  # the run's folder is still on its server's host
    return config.model_copy(update={"format": began.format})


def deployed(config: Config, cluster: dict[str, Any] | None) -> dict[str, Any]:
    """Return the config that the processes get. Its paths are left for their hosts to resolve."""
    transport = "grpc" if config.transport == "grpc" else "rpc"
    data = config_data(config) | {"cluster": cluster, "transport": transport, "keys": "keys"}
    if "patience" not in config.model_fields_set:
        del data["patience"]  # so that it gets a cluster's default
    check_combination(setting_parts(settle(load_config(data))))
    return data


def new_record(kind: str, config: Config, python: str, cluster: dict[str, Any] | None) -> dict[str, Any]:
    """Return what every kind of job records."""
    return {
        "kind": kind,
        "servers": config.server_processes,
        "workers": config.workers,
        "f_servers": config.f_servers,
        "python": python,
        "cwd": str(config._folders[0] if config._folders else Path.cwd()),
        "config": deployed(config, cluster),
    }


class Job(ABC):
    def __init__(self, out: Path, record: dict[str, Any]) -> None:
        self.out, self.record = out.absolute(), record
        self.peers = all_peers(record["servers"], record["workers"])
        self.servers = self.peers[: record["servers"]]
        # Those that have the result. Other shards, like the workers, must outlast them so that they can save.
        self.leaders = self.servers[:1] if record["config"].get("shards", 1) > 1 else self.servers

    @abstractmethod
    def reports(self, follow: bool) -> Iterator[Report | None]:
        """Yield each process's state and new log lines, once or for ever. None only says that time has passed."""

    @abstractmethod
    def stop(self) -> None:
        """End whatever still runs, the servers first so that they can save, and bring their folders here."""

    @abstractmethod
    def place(self, peer: Peer) -> str: ...

    @property
    def key_options(self) -> KeyOptions:
        return KeyOptions(self.record["config"]["transport"], self.record["servers"], self.record["workers"])

    def save(self) -> None:
        try:
            record_path(self.out).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use {self.out}: {error.strerror}. Choose another --out.") from None
        write_text(record_path(self.out), json.dumps({"format": FORMAT, **self.record}, indent=1) + "\n")

    def states(self) -> dict[Peer, dict[str, Any]]:
        return dict(sorted((report.peer, report.state) for report in self.reports(follow=False) if report))

    def print_logs(self, only: str | None = None) -> None:
        for report in filter(None, self.reports(follow=False)):
            _print(report, only)

    def follow(self, only: str | None = None) -> Path:
        """Print the logs until the servers have ended, clean up, and return the folder with the results."""
        servers = dict.fromkeys(self.leaders, "waiting")
        end = float("inf")
        try:
            for report in self.reports(follow=True):
                if report is not None:
                    _print(report, only)
                    if report.peer in servers:
                        servers[report.peer] = report.state["state"]
                if sum(state in RESULTS.values() for state in servers.values()) > self.record["f_servers"]:
                    end = min(end, Clock().now() + LINGER_SECONDS)
                if all(state in ENDED for state in servers.values()) or Clock().now() > end:
                    break
        except KeyboardInterrupt:
            raise Interrupted(f"the job goes on. Watch it with `quorumsgd deploy logs --follow {self.out}`.") from None
        self.stop()
        honest = list(servers.items())[: len(servers) - self.record["f_servers"]]
        for peer, state in honest:
            folder = server_folder(self.out, peer.rank)
            if state == "finished":
                return folder
            if state == "diverged":
                raise Diverged(f"the model has diverged. Its log is above, and its results are in {folder}.")
        outcomes = ", ".join(f"{peer} on {self.place(peer)} {state}" for peer, state in honest)
        raise RunError(f"the job did not finish: {outcomes}. See its log above, then deploy it again with --resume.")


def _print(report: Report, only: str | None) -> None:
    if only in (None, report.peer.slug):
        for line in report.lines:
            print(f"[{report.peer}] {printable(line, 2000)}", flush=True)
