"""A cluster's server with private data: it collects the sites' summaries before it plans the job.

It listens from a child process, which leaves this one free to fork, and the port free for the run.
"""

import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.survey.agreement import AGREEMENT, Disagreement
from quorumsgd.data.survey.doubts import without_doubtful_claims
from quorumsgd.data.survey.sites import Summaries, workers_named
from quorumsgd.data.survey.summary import Summary
from quorumsgd.errors import InputError, RunError
from quorumsgd.launch.cluster import credentials_of, keys_folder, meet, open_port
from quorumsgd.launch.endpoint import Endpoint
from quorumsgd.launch.open_files import allow_open_files
from quorumsgd.launch.survey_messages import REFUSED, Question
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.survey import Pending, Survey, flaw_in, on_server
from quorumsgd.record.agreement import read_agreement
from quorumsgd.record.folder import check_contents
from quorumsgd.record.layout import server_folder
from quorumsgd.system.clock import Clock
from quorumsgd.system.processes import in_child
from quorumsgd.transport.base import TurnedAway, WarnOnce
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.tensorpipe.handshake import Handshake

log = logging.getLogger("quorumsgd")

LAST_CALL_SECONDS = 60  # for the other sites, once a quorum has answered
REMINDER_SECONDS = 20
PAUSE_SECONDS = 0.05
REDIAL_SECONDS = 0.3


def prepare_server(config: Config, rank: int, out: Path, resume: bool) -> Plan:
    folder = server_folder(out, rank)
    try:
        return prepare(config, conduct=partial(on_server, stored=read_agreement(folder) if resume else None))
    except Pending as pending:
        survey = pending.survey
    check_contents(folder, resume)
    credentials = replace(
        credentials_of(survey.config, Peer("server", rank)),
        identity={AGREEMENT: "yet to come"},  # so that a worker of an earlier run is turned away
        description=Question.of(survey).model_dump(),
    )
    allow_open_files(survey.config.transport, peers=config.workers)
    log.info(f"server {rank} waits for the summaries of {config.workers} sites.")
    collected = in_child(partial(_collect, survey.config, credentials), "collects the sites' summaries")
    summaries = {survey.shard_of(int(site)): Summary.model_validate_json(text) for site, text in collected.items()}
    try:
        return plan_of_summaries(config, survey, summaries)
    except Disagreement as error:
        refusing = replace(credentials, description={**Question.of(survey).model_dump(), REFUSED: str(error)})
        in_child(partial(_tell, survey.config, refusing, set(map(int, collected))), "tells the sites")
        raise


def plan_of_summaries(config: Config, survey: Survey, summaries: Summaries) -> Plan:
    """One made-up class or category would be enough to make a model of a fixed size, or a two-class loss, unfit."""

    def plan_with(claims: Summaries) -> Plan:
        data = survey.sites.on_server(survey.agree(claims))
        return prepare(config, conduct=lambda _: data)

    try:
        return plan_with(summaries)
    except InputError as error:
        for doubted, claims in without_doubtful_claims(summaries, config.f):
            with suppress(InputError):
                plan = plan_with(claims)
                log.warning(
                    f"the classes and categories that only {workers_named(doubted)} has named are left out, "
                    f"since with them: {error}"
                )
                return plan
        raise


def _collect(config: Resolved, credentials: Credentials) -> dict[int, str]:
    """Return the sound summaries as JSON, by rank."""
    summaries, answered, warn_once = dict[int, str](), set[int](), WarnOnce()

    def take(site: Peer, content: dict[str, Any]) -> None:
        if not content:  # it has only just heard the question
            return
        try:
            summaries[site.rank] = Summary.model_validate_json(json.dumps(content)).model_dump_json()
        except ValidationError as error:
            warn_once(f"the summary of {site} {flaw_in(error)}. It is left out.")
        except RecursionError:
            warn_once(f"the summary of {site} nests too deep. It is left out.")
        answered.add(site.rank)

    pause, clock = _listen(config, replace(credentials, take_summary=take)), Clock()
    end, reminder, has_quorum = clock.now() + config.patience, clock.now() + REMINDER_SECONDS, False
    while clock.now() < end and not (has_quorum and len(answered) == config.workers):
        pause()
        if not has_quorum and len(summaries) >= config.quorum:
            has_quorum, end = True, min(end, clock.now() + max(LAST_CALL_SECONDS, config.deadline))
        if clock.now() > reminder:
            reminder += 10 * REMINDER_SECONDS
            log.info(f"the server waits for the summary of {_absent(config, summaries)}.")
    sound = summaries.copy()
    if len(sound) < config.quorum:
        raise RunError(
            f"{len(sound)} sites have sent a sound summary within {config.patience:g} seconds, and the quorum is "
            f"{config.quorum}.\nStart {_absent(config, sound)}, or raise patience."
        )
    if len(sound) < config.workers:
        log.warning(
            f"the classes and the scaling are agreed without {_absent(config, sound)}. "
            "Such a site can still join, unless it has a class of its own."
        )
    return sound


def _tell(config: Resolved, credentials: Credentials, waiting: set[int]) -> None:
    def note(peer: Peer, _: dict[str, Any]) -> None:
        if peer.role == "worker":
            waiting.discard(peer.rank)

    pause = _listen(config, replace(credentials, take_summary=note))
    for _ in Clock().countdown(config.deadline):
        if not waiting:
            return
        pause()


def _absent(config: Resolved, present: Collection[int]) -> str:
    return workers_named([rank for rank in range(config.workers) if rank not in present])


def _listen(config: Resolved, credentials: Credentials) -> Callable[[], None]:
    """Meet the sites in the background, and return a short pause."""
    endpoint = meet(config, credentials, open_port(config, credentials.me))  # which opens a master's port under rpc
    if config.transport == "grpc":
        return _listen_over_grpc(replace(endpoint, keys_folder=keys_folder(config)))
    if config.cluster is not None and config.cluster.master is None:
        for site in endpoint.peers:
            threading.Thread(target=_keep_dialling, args=(endpoint, site), daemon=True).start()
    return partial(time.sleep, PAUSE_SECONDS)


def _listen_over_grpc(endpoint: Endpoint) -> Callable[[], None]:
    from quorumsgd.launch.over_grpc import hub_for_survey

    transport = hub_for_survey(endpoint).transports["worker"]

    def pause() -> None:
        for event in transport.events(transport.clock.now() + PAUSE_SECONDS):
            if isinstance(event, TurnedAway):
                log.warning(f"worker {event.peer} was {event.detail}.")

    return pause


def _keep_dialling(endpoint: Endpoint, site: Peer) -> None:
    """A site that has answered is dialled on, so that it knows that the server is there."""
    address, warn_once = endpoint.locate(site), WarnOnce()
    assert isinstance(address, Address)
    while True:
        try:
            with (
                suppress(OSError),
                socket.create_connection((socket.gethostbyname(address.host), address.port), 2) as line,
            ):
                Handshake(line, endpoint.credentials).introduce([site])
        except Refused as refusal:
            warn_once(f"{site} was refused at {address}: {refusal}.")
        time.sleep(REDIAL_SECONDS)
