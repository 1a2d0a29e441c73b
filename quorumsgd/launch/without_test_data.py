"""A cluster's worker with private data and no test data: the servers tell it what it would take from that."""

import json
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from quorumsgd.config.cluster import Peer
from quorumsgd.config.consistency import settle
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import NoTestData, ServersTest
from quorumsgd.errors import InputError
from quorumsgd.launch.cluster import credentials_of, meet, open_port
from quorumsgd.launch.endpoint import peers_of
from quorumsgd.plan.prepare import Plan, prepare
from quorumsgd.system.processes import in_child
from quorumsgd.transport.base import MASTER
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.handshake import Handshake

log = logging.getLogger("quorumsgd")

PAUSE_SECONDS = 0.5
Told = dict[Peer, dict[str, Any]]


def prepare_worker(config: Config, rank: int) -> Plan:
    try:
        return prepare(config)
    except NoTestData as lack:
        settled = settle(config)
        credentials = credentials_of(settled, Peer("worker", rank))
        why = str(lack).removeprefix("data: ").partition(". ")[0]  # without the advice, which is for a server
        log.info(f"worker {rank} has no test data ({why}), so it asks the server for the classes and the scaling.")
    # This process has yet to fork its loaders, so it must not start gRPC.
    description = in_child(partial(_agreed_description, settled, credentials), "asks for the data's description")
    try:
        return prepare(config, told=ServersTest(rank, **description))
    except TypeError:
        raise InputError(f"the server's data is not private, and worker {rank}'s is. Give both one config.") from None


def _agreed_description(config: Config, credentials: Credentials) -> dict[str, Any]:
    assert config.cluster is not None
    tracker, told = ServerTracker(credentials.me), Told()
    is_grpc = config.transport == "grpc"
    ask = _over_grpc(config, credentials, tracker) if is_grpc else _over_rpc(config, credentials, tracker)
    meets_only_the_master = config.cluster.master is not None and not is_grpc
    needed = 1 if meets_only_the_master else config.f_servers + 1
    while True:
        told |= ask()
        for text, count in Counter(json.dumps(each, sort_keys=True) for each in told.values()).most_common(1):
            if count >= needed:
                return dict(json.loads(text))
        tracker.check_still_wanted(config.f_servers, config.patience)


def _over_grpc(config: Config, credentials: Credentials, tracker: ServerTracker) -> Callable[[], Told]:
    from quorumsgd.launch.over_grpc import diallers

    def ask() -> Told:
        time.sleep(PAUSE_SECONDS)
        told = {each.server: each.ask_for_description(tracker) for each in diallers(endpoint)}
        return {server: description for server, description in told.items() if description is not None}

    endpoint = meet(config, credentials, None)
    return ask


def _over_rpc(config: Config, credentials: Credentials, tracker: ServerTracker) -> Callable[[], Told]:
    master = config.cluster and config.cluster.master
    listener = None if master else open_port(config, credentials.me)
    servers = [MASTER] if master else peers_of(credentials.me, config.servers, config.workers)

    def connect() -> socket.socket:
        if listener is not None:
            listener.settimeout(PAUSE_SECONDS)
            return listener.accept()[0]
        assert master
        time.sleep(PAUSE_SECONDS)
        return socket.create_connection(master, 2)

    def ask() -> Told:
        with suppress(OSError), connect() as connection:
            handshake = Handshake(connection, credentials)
            try:
                description = handshake.ask_for_description(servers)
                return {handshake.peer: description}
            except Refused as refusal:
                tracker.note_refusal(f"a server: {refusal}")
        return {}

    return ask
