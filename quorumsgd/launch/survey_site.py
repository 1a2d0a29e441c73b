"""A cluster's worker with private data: it gives the server its summary if asked, and is told the agreement."""

import json
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from quorumsgd.config.cluster import Peer
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, printable
from quorumsgd.launch.cluster import credentials_of, meet, open_port
from quorumsgd.launch.endpoint import peers_of
from quorumsgd.launch.survey_messages import REFUSED, Question, Told
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.survey import Pending, Survey, postponed
from quorumsgd.system.processes import in_child
from quorumsgd.transport.base import MASTER
from quorumsgd.transport.credentials import SURVEY, Credentials, Offer
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.handshake import Handshake

log = logging.getLogger("quorumsgd")

PAUSE_SECONDS = 0.5
Description = dict[str, Any]
Ask = Callable[[], dict[Peer, Description]]


def prepare_worker(config: Config, rank: int) -> Plan:
    return prepare_told(config, Peer("worker", rank))


def prepare_told(config: Config, me: Peer) -> Plan:
    """Plan for a worker, or for a shard other than the first, which has nothing to tell and only listens."""
    try:
        return prepare(config, conduct=postponed)
    except Pending as pending:
        survey = pending.survey
    credentials, shard = credentials_of(survey.config, me), survey.shard_of(me.rank) if me.role == "worker" else None
    survey.sites.check(shard)
    whose = "has data of its own" if me.role == "worker" else "serves sites with data of their own"
    log.info(f"{me} {whose}, so it asks the server for the classes and the scaling.")
    told = Told.read(_take_part(survey, credentials), me)
    if config.epochs is not None:
        config = config.model_copy(update={"epochs": None, "steps": told.steps})
    if shard is None:
        data = survey.sites.on_server(told.agreement)
    else:
        data = survey.at_site(told.agreement, shard, told.test_digest)
    return prepare(config, conduct=lambda _: replace(data, class_prior=told.prior))


def _take_part(survey: Survey, credentials: Credentials) -> Description:
    asked, summary, me = None, dict[str, Any](), credentials.me
    while True:
        # This process has yet to fork its loaders, so it must not start gRPC.
        waiting = partial(_next_description, survey.config, credentials, asked, summary)
        description: Description = in_child(waiting, "asks for the data's description")
        if REFUSED in description:
            raise InputError(f"the server cannot start. {_lines(description[REFUSED])}")
        if SURVEY not in description:
            return description
        question = Question.read(description, me)
        question.check_same_data(survey, me)
        asked = description
        if me.role == "worker":
            summary = survey.summary(survey.shard_of(me.rank), question.has_central_test).model_dump()
            log.info(f"{me} sends the summary of its data, and waits for the other sites.")


def _lines(text: object) -> str:
    return "\n".join(printable(line, 1000) for line in str(text).split("\n")[:3])


def _next_description(
    config: Config, credentials: Credentials, asked: Description | None, summary: dict[str, Any]
) -> Description:
    """Answer the question that was `asked` until the servers say something else."""
    assert config.cluster is not None
    tracker, told = ServerTracker(credentials.me), dict[Peer, Description]()
    is_grpc = config.transport == "grpc"
    connect = _over_grpc if is_grpc else _over_rpc
    ask = connect(config, credentials, tracker, lambda description: summary if description == asked else {})
    meets_only_the_master = config.cluster.master is not None and not is_grpc
    needed = 1 if meets_only_the_master else config.f_servers + 1
    while True:
        heard = ask()
        if asked in heard.values():
            tracker.note_contact()
        told |= {server: description for server, description in heard.items() if description != asked}
        for text, count in Counter(json.dumps(each) for each in told.values()).most_common(1):
            if count >= needed:
                return dict(json.loads(text))
        tracker.check_still_wanted(config.f_servers, config.patience)


def _over_grpc(config: Config, credentials: Credentials, tracker: ServerTracker, offer: Offer) -> Ask:
    from quorumsgd.launch.over_grpc import diallers

    def ask() -> dict[Peer, Description]:
        time.sleep(PAUSE_SECONDS)
        told = {each.server: each.ask_for_description(tracker, offer) for each in diallers(endpoint)}
        return {server: description for server, description in told.items() if description is not None}

    endpoint = meet(config, credentials, None)
    return ask


def _over_rpc(config: Config, credentials: Credentials, tracker: ServerTracker, offer: Offer) -> Ask:
    master = config.cluster and config.cluster.master
    listener = None if master else open_port(config, credentials.me)
    servers = [MASTER] if master else [peer for peer in peers_of(credentials.me, config) if peer.role == "server"]

    def connect() -> socket.socket:
        if listener is not None:
            listener.settimeout(PAUSE_SECONDS)
            return listener.accept()[0]
        assert master
        time.sleep(PAUSE_SECONDS)
        return socket.create_connection(master, 2)

    def ask() -> dict[Peer, Description]:
        with suppress(OSError), connect() as connection:
            handshake = Handshake(connection, credentials)
            try:
                description = handshake.ask_for_description(servers, offer)
                return {handshake.peer: description}
            except Refused as refusal:
                tracker.note_refusal(f"a server: {refusal}")
        return {}

    return ask
