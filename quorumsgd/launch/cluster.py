"""One process of a cluster: at the address that the config lists for it, or announced at the master."""

import logging
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

from quorumsgd.config.cluster import Address, Cluster, Peer
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import Labelled
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.hardware.devices import choose_device
from quorumsgd.hardware.gpus import start_device
from quorumsgd.launch.addresses import listed_address, means_this_host, own_ip, public_ip
from quorumsgd.launch.endpoint import Endpoint, has_port, peers_of
from quorumsgd.launch.open_files import allow_open_files
from quorumsgd.launch.over_rpc import new_fork_server
from quorumsgd.launch.process import serve_as_server, serve_as_shard, serve_as_worker
from quorumsgd.launch.signals import stop_on_signals
from quorumsgd.launch.survey_messages import Told
from quorumsgd.plan.auditing import random_hardware
from quorumsgd.plan.identity import identity, identity_among_servers
from quorumsgd.plan.own_loop import refuse_own_loop
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.same_job import check_same_job
from quorumsgd.record.agreement import write_agreement
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.folder import check_contents, claim
from quorumsgd.record.layout import server_folder
from quorumsgd.record.lock import locked
from quorumsgd.transport import sockets
from quorumsgd.transport.base import MASTER
from quorumsgd.transport.certificates import read_certificate
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.grpc.directory import ServerDirectory, beside_master
from quorumsgd.transport.keys import read_keyring
from quorumsgd.transport.tensorpipe.directory import Announcement, Directory
from quorumsgd.worker.final_model import Keep

log = logging.getLogger("quorumsgd")


def start_worker(plan: Plan, rank: int, keep: Keep | None = None) -> None:
    """`keep` gets the final model."""
    refuse_own_loop(plan.config, plan.method)
    credentials = credentials_for_job(plan, Peer("worker", rank))
    _warn_of_private_slips(plan, plan.shard(rank), rank)
    serve_as_worker(plan, workers_endpoint(plan.config, credentials), keep=keep)


def workers_endpoint(config: Config, credentials: Credentials) -> Endpoint:
    rank = credentials.me.rank
    allow_open_files(config.transport, peers=config.server_processes, loaders=config.loaders or 0)
    port = open_port(config, credentials.me)
    if port is not None:
        log.info(f"worker {rank} listens at {Address(*port.getsockname())}.")
    endpoint = meet(config, credentials, port)
    if port is None:
        known = filter(None, map(endpoint.locate, endpoint.servers))
        log.info(f"worker {rank} dials {', '.join(map(str, known))}.")
    return endpoint


def _warn_of_private_slips(plan: Plan, shard: Shard, rank: int) -> None:
    """No server can see them."""
    if plan.data.train is not None or not isinstance(shard.samples, Labelled):
        return
    if shard.samples.digest() == plan.data.description()["digest"]:
        log.warning(f"the data of worker {rank} is the test set, so the run's scores will flatter the model.")
    count = len(shard.samples)
    if count < plan.config.batch:
        log.warning(f"worker {rank} has {count} samples, so a batch of {plan.config.batch} repeats them. Lower batch.")


def start_server(plan: Plan, rank: int, out: Path, resume: bool, display: Callback) -> Path:
    """Run one server to the end, and return the folder with its results."""
    config, endpoint = plan.config, _servers_endpoint(plan, rank)
    with claim(out, config, [rank], resume, partial(check_same_job, plan)) as starts, stop_on_signals() as stop:
        write_agreement(starts[rank].folder, plan.data.agreement)
        log.info(f"server {rank} waits for {config.workers} workers. Defence: {plan.defence}.")
        serve_as_server(plan, endpoint, starts[rank], stop, display)
    return server_folder(out, rank)


def start_shard(plan: Plan, rank: int, out: Path, resume: bool) -> None:
    """Run a shard other than the first, whose folder has only its parts of the checkpoints."""
    endpoint, folder = _servers_endpoint(plan, rank), server_folder(out, rank)
    if not resume:
        check_contents(folder, resume)
    with locked(folder, wait=2 if resume else 0), stop_on_signals() as stop:
        log.info(f"shard {rank} waits for shard 0.")
        serve_as_shard(plan, endpoint, out, stop, plan.config.patience)
    log.info(f"shard {rank} has finished. The results are with shard 0.")


def _servers_endpoint(plan: Plan, rank: int) -> Endpoint:
    config, credentials = plan.config, credentials_for_job(plan, Peer("server", rank))
    allow_open_files(config.transport, peers=config.workers + 2 * config.server_processes)
    has_gateways = config.transport == "rpc" and config.isolate is not False
    fork_server = new_fork_server(credentials, config.deadline) if has_gateways else None
    start_device(config.device, choose_device(config.device, rank))
    port = open_port(config, credentials.me)
    return replace(meet(config, credentials, port), fork_server=fork_server, keys_folder=keys_folder(config))


def keys_folder(config: Config) -> Path | None:
    return config.keys.parent if config.keys and config.keys.is_file() else config.keys


def open_port(config: Config, me: Peer) -> socket.socket | None:
    """Bind a process's fixed port, if it has one. Under rpc with a master, any port will do."""
    if not has_port(me.role, config):
        return None
    cluster = _cluster(config, me)
    if config.transport == "grpc":
        own = beside_master(cluster.master, me.rank) if cluster.master else listed_address(cluster, me)
        return sockets.reserve(public_ip(own, config.interface), own.port)
    ip = own_ip(cluster, me, config.interface)
    listener = sockets.listen_at(ip, 0 if cluster.master else listed_address(cluster, me).port)
    sockets.interface_of(ip)
    return listener


def meet(config: Config, credentials: Credentials, port: socket.socket | None) -> Endpoint:
    """Find the others in the config's lists, or through the master."""
    me, cluster = credentials.me, _cluster(config, credentials.me)
    peers, master = peers_of(me, config), cluster.master
    endpoint = Endpoint(credentials, peers, config.deadline, partial(listed_address, cluster), port)
    if master is None:
        return endpoint
    if config.transport == "grpc":
        servers = ServerDirectory(master, config.server_processes)
        return replace(endpoint, locate=servers.locate, directory=servers if config.server_processes > 1 else None)
    own = Address(*port.getsockname()) if port else Address("", 0)
    if me == MASTER:
        ip = "0.0.0.0" if means_this_host(master) and not config.interface else own_ip(cluster, me, config.interface)
        everyone = Directory(sockets.listen_at(ip, master.port), credentials, peers, own.port, config.deadline)
        return replace(endpoint, locate=everyone.locate)
    announcement = Announcement(master, credentials, own, config.deadline)
    announcement.make(config.patience)
    return replace(endpoint, locate=announcement.locate)


def _cluster(config: Config, me: Peer) -> Cluster:
    if config.cluster is None:
        example = "master: a:29500" if config.transport == "grpc" else "workers: [a:29501, b:29501]"
        other_fix = "" if config.method.is_named("own_loop") else ", or use `quorumsgd run` for a job on one host"
        raise InputError(f"a {me.role} needs the key cluster, as in `cluster: {{{example}}}`.\nAdd it{other_fix}.")
    key = config.key_that_counts(f"{me.role}s")
    count = getattr(config, key)
    if not 0 <= me.rank < count:
        raise InputError(f"--rank is {me.rank}, but {key} is {count}. Give a rank from 0 to {count - 1}.")
    if config.transport == "inprocess":
        raise InputError(f"a {me.role} of its own talks RPC, but transport is inprocess. Set transport to rpc or grpc.")
    master = config.cluster.master
    if config.transport == "grpc" and master and master.port + config.server_processes > 65536:
        raise InputError(
            f"cluster.master is {master}, but {config.server_processes} servers take that port and the next ones, "
            f"and ports end at 65535. Choose one up to {65536 - config.server_processes}."
        )
    return config.cluster


def credentials_for_job(plan: Plan, me: Peer) -> Credentials:
    credentials = credentials_of(plan.config, me)
    credentials = replace(credentials, identity=identity(plan) | random_hardware(plan.job, me.rank))
    if me.role == "worker":
        return credentials
    return replace(credentials, description=Told.description_of(plan), among_servers=identity_among_servers(plan))


def credentials_of(config: Config, me: Peer) -> Credentials:
    """Without the job's identity, which needs the data."""
    cluster = _cluster(config, me)
    if config.transport == "grpc":
        if config.keys is None:
            raise InputError(
                f"with transport grpc {me} needs a certificate, and the config has no keys.\n{_how_to_get_keys(config)}"
            )
        return Credentials(me, {}, certificate=read_certificate(config.keys, me.slug))
    if config.keys is not None:
        return Credentials(me, {}, read_keyring(config.keys, me, peers_of(me, config)))
    if config.insecure:
        log.warning(
            "this job has no keys, so it is not encrypted, and anyone who can reach its ports can pose as one of its "
            "processes and run torch's operators there."
        )
        return Credentials(me, {})
    exposed = next(filter(_is_exposed, _addresses_in_use(config, cluster, me)), None)
    if exposed is not None:
        raise InputError(
            f"{exposed} is beyond loopback, and the config has no keys.\n{_how_to_get_keys(config)}\n"
            "Or set insecure to true, with `--set insecure=true`, if you trust everyone on the network."
        )
    return Credentials(me, {})


def _how_to_get_keys(config: Config) -> str:
    """The command names no config file, since `trainer.py` has none."""
    counts = f"--set {config.key_that_counts('servers')}={config.server_processes} --set workers={config.workers}"
    transport = " --set transport=grpc" if config.transport == "grpc" else ""
    return (
        f"Run `quorumsgd keys {counts}{transport} --out keys` once, copy each host the files of its processes, "
        "and add `--set keys=keys` to each process's command."
    )


def _addresses_in_use(config: Config, cluster: Cluster, me: Peer) -> list[Address]:
    if cluster.master is not None:
        known = [cluster.master]
    elif me.role == "worker":
        known = [listed_address(cluster, me)]
    else:
        known = [*cluster.workers, *(cluster.servers if config.server_processes > 1 else ())]
    if cluster.master is not None or has_port(me.role, config):
        known.append(Address(own_ip(cluster, me, config.interface), known[0].port))
    return known


def _is_exposed(address: Address) -> bool:
    return means_this_host(address) or not sockets.is_loopback(sockets.resolve(address))
