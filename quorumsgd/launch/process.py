"""One server or worker as a process of its own. Local runs and clusters both start these."""

import importlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quorumsgd.config.schema import A_WEEK
from quorumsgd.errors import Interrupted, Restartable
from quorumsgd.hardware.devices import choose_device
from quorumsgd.hardware.gpus import torch_settings
from quorumsgd.launch.build_server import ServerSetup, new_published_states
from quorumsgd.launch.build_shard import build_keeper
from quorumsgd.launch.build_worker import as_service, build_worker, open_shard
from quorumsgd.launch.endpoint import Endpoint
from quorumsgd.launch.environment import hide_unused_gpus
from quorumsgd.link.ef21 import Ef21Service
from quorumsgd.methods.base import Site
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.trial import learner_on, warm_up
from quorumsgd.ps.launcher import Launcher
from quorumsgd.ps.shards.courier import Courier
from quorumsgd.ps.shards.crew import Follower
from quorumsgd.ps.shards.desk import Desk
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.layout import server_folder
from quorumsgd.record.resume import Start
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.caller import POLL_SECONDS, Caller
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.worker.final_model import FinalModel, Keep
from quorumsgd.worker.keep_in_touch import KeepInTouch
from quorumsgd.worker.worker import Worker

log = logging.getLogger("quorumsgd")

LAST_WORDS_SECONDS = 0.5  # for the reply that tells the server why a worker ends
SECONDS_TO_SAVE = 20


def serve_as_worker(
    plan: Plan,
    endpoint: Endpoint,
    workers_here: int = 1,
    tell_launcher: Callable[[], None] | None = None,
    keep: Keep | None = None,
) -> None:
    """Answer until the servers end the run, or until none has been there for `patience` seconds.

    A worker of a local run tells its launcher when it is ready, and waits for the servers until the launcher ends it.
    """
    config, me = plan.config, endpoint.credentials.me
    with ExitStack() as stack:
        shards = [stack.enter_context(open_shard(each, me.rank, workers_here)) for each in plan.for_each_model]
        stack.enter_context(_computing(plan))
        learner = learner_on(plan, choose_device(config.device, me.rank))
        warm_up(plan, learner)
        workers = [
            build_worker(each, Site(each.job, me.rank, learner, shard), Clock())
            for each, shard in zip(plan.for_each_model, shards, strict=True)
        ]
        lack = answer_servers(plan, endpoint, workers, tell_launcher, keep)
        if lack is not None:
            log.warning(f"{me} has no copy of the model: {lack}\nThe server's operator can export one.")


def answer_servers(
    plan: Plan,
    endpoint: Endpoint,
    workers: list[Worker],
    tell_launcher: Callable[[], None] | None = None,
    keep: Keep | None = None,
) -> str | None:
    """`workers` has one for each of the plan's models. `keep` gets the final model; if it does not, return why."""
    config, failures = plan.config, list[Restartable]()
    final = FinalModel(as_service(plan, *workers), plan.learner, keep, config.f_servers + 1, config.deadline)
    tracker = ServerTracker(endpoint.credentials.me, KeepInTouch(final, config.deadline))

    def give_up(failure: Restartable) -> None:
        failures.append(failure)
        tracker.changed.set()

    for worker in workers:
        worker.on_fatal = give_up
    _connections(config.transport).connect_worker(plan, endpoint, tracker)
    if tell_launcher is not None:
        tell_launcher()
    patience = config.patience if tell_launcher is None else A_WEEK
    _wait_for_the_end(tracker, failures, config.f_servers, patience)
    _linger(tracker, config.deadline)
    return final.lack()


def serve_as_server(
    plan: Plan, endpoint: Endpoint, start: Start, stop: StopRequest, display: Callback, launcher: Launcher | None = None
) -> None:
    config, me = plan.config, endpoint.credentials.me
    published = new_published_states(plan, start, Clock()) if config.servers > 1 else None
    desk, device = Desk(config.shards, plan.spec), choose_device(config.device, me.rank)
    tracker = None if published is None else ServerTracker(me, published)
    if config.shards > 1:
        decoding = desk if plan.codec is None else Ef21Service(desk, plan.spec, plan.codec, torch.device("cpu"))
        tracker = ServerTracker(me, KeepInTouch(decoding, config.deadline))
    transports = _connections(config.transport).connect_server(plan, endpoint, start.folder, tracker)
    workers, servers = transports["worker"], transports.get("server")
    setup = ServerSetup(plan, me.rank, start, device, stop, display, workers, servers, published, desk)
    with _computing(plan):
        replace(setup, launcher=launcher or Launcher(), hands_over=launcher is None).run()


def serve_as_shard(plan: Plan, endpoint: Endpoint, out: Path, stop: StopRequest, patience: float) -> None:
    """Carry out the first shard's orders until it ends the run, or has been away for `patience` seconds."""
    config, me = plan.config, endpoint.credentials.me
    follower = Follower(config.threads)
    tracker = ServerTracker(me, KeepInTouch(follower, config.deadline))
    transports = _connections(config.transport).connect_server(plan, endpoint, server_folder(out, me.rank), tracker)
    workers, first = (Caller(transports[role], config.deadline, StopRequest()) for role in ("worker", "server"))
    try:
        with _computing(plan):
            courier, whole = Courier(first), learner_on(plan, choose_device(config.device, me.rank))
            wholes = [whole] * len(plan.for_each_model)
            follower.begin(build_keeper(plan, me.rank, wholes, workers, out, courier, courier.add_up), courier)
            del whole, wholes
            _wait_for_the_first_shard(tracker, stop, patience)
    finally:
        for transport in transports.values():
            transport.close(bool(tracker.finished))


def _wait_for_the_first_shard(tracker: ServerTracker, stop: StopRequest, patience: float) -> None:
    while not tracker.finished and not stop.requested:
        tracker.check_still_wanted(0, patience)
        tracker.changed.wait(POLL_SECONDS)
        tracker.changed.clear()
    if not tracker.finished:
        _linger(tracker, SECONDS_TO_SAVE)  # the signal has most likely reached the first shard too
    if not tracker.finished:
        raise Interrupted("interrupted. Add --resume to go on.")


def _connections(transport: str) -> Any:
    return importlib.import_module(f"quorumsgd.launch.over_{transport}")


def _wait_for_the_end(tracker: ServerTracker, failures: list[Restartable], f_servers: int, patience: float) -> None:
    while True:
        tracker.changed.clear()
        if failures:
            time.sleep(LAST_WORDS_SECONDS)
            raise failures[0]
        if len(tracker.finished) > f_servers:
            return
        tracker.check_still_wanted(f_servers, patience)
        alone = tracker.seconds_alone()
        tracker.changed.wait(None if alone is None else patience - alone + 0.01)


@contextmanager
def _computing(plan: Plan) -> Iterator[None]:
    config = plan.config
    hide_unused_gpus(config.device)
    torch.set_num_threads(config.threads)
    with torch_settings(config.deterministic, config.allows_tf32):
        yield


def _linger(tracker: ServerTracker, seconds: float) -> None:
    """Stay for the servers that are still on their last step."""
    for _ in Clock().countdown(seconds):
        if tracker.seconds_alone() is not None:
            return
        time.sleep(0.02)
