"""`quorumsgd server` and `quorumsgd worker`: one process of a cluster, at the address that the config gives it."""

import logging
from pathlib import Path

from quorumsgd.config.cluster import Cluster
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.metrics import Progress
from quorumsgd.runtime.folder import claim, server_folder
from quorumsgd.runtime.identity import identity
from quorumsgd.runtime.node import peers_of, serve_as_server, serve_as_worker
from quorumsgd.runtime.plan import Plan, prepare
from quorumsgd.runtime.signals import stop_on_signals
from quorumsgd.transport import sockets
from quorumsgd.transport.base import Peer
from quorumsgd.transport.door import Credentials
from quorumsgd.transport.keys import read_keyring

log = logging.getLogger("quorumsgd")


def start_worker(config: Config, rank: int) -> None:
    plan, cluster, credentials = _join(config, Peer("worker", rank))
    with sockets.listen_at(cluster.workers[rank]) as listener:
        log.info(f"worker {rank} listens at {cluster.workers[rank]}.")
        serve_as_worker(plan, credentials, listener)


def start_server(config: Config, rank: int, out: Path, resume: bool, progress: Progress) -> Path:
    """Run one server to the end, and return the folder with its results."""
    plan, cluster, credentials = _join(config, Peer("server", rank))
    listener = sockets.listen_at(cluster.servers[rank]) if plan.config.servers > 1 else None
    with claim(out, plan, [rank], resume) as starts, stop_on_signals() as stop:
        log.info(f"server {rank} waits for {plan.config.workers} workers.")
        serve_as_server(plan, credentials, cluster, listener, starts[rank], stop, progress)
    return server_folder(out, rank)


def _join(config: Config, me: Peer) -> tuple[Plan, Cluster, Credentials]:
    cluster, count = config.cluster, getattr(config, f"{me.role}s")
    if cluster is None:
        raise InputError(
            f"a {me.role} needs the key cluster, as in `cluster: {{workers: [a:29501, b:29501]}}`.\n"
            "Add it, or use `quorumsgd run` for a job on one host."
        )
    if not 0 <= me.rank < count:
        raise InputError(f"--rank is {me.rank}, but {me.role}s is {count}. Give a rank from 0 to {count - 1}.")
    if config.transport != "rpc":
        raise InputError(f"a {me.role} of its own talks RPC, but transport is inprocess. Set transport to rpc.")
    plan = prepare(config)
    keys = None if plan.config.keys is None else read_keyring(plan.config.keys, me, peers_of(plan, me))
    if keys is None:
        _check_unkeyed(plan.config, cluster, me)
    return plan, cluster, Credentials(me, identity(plan), keys)


def _check_unkeyed(config: Config, cluster: Cluster, me: Peer) -> None:
    used = (*cluster.workers, *cluster.servers[: config.servers if config.servers > 1 else 0])
    used = (cluster.workers[me.rank],) if me.role == "worker" else used
    exposed = next((address for address in used if not sockets.is_loopback(sockets.resolve(address))), None)
    if exposed is not None and not config.insecure:
        raise InputError(
            f"{exposed} is beyond loopback, and the config has no keys.\n"
            "Run `quorumsgd keys CONFIG --out DIR` and set keys to DIR, or set insecure to true on a trusted network."
        )
    if exposed is not None:
        log.warning("insecure is true: anyone who can reach a worker can pose as a server.")
