"""One server or worker as a process of its own. Local runs and clusters both start these."""

import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from quorumsgd.config.cluster import Peer
from quorumsgd.config.schema import A_WEEK, Config
from quorumsgd.errors import InputError, Restartable, RunError
from quorumsgd.hardware.devices import choose_device
from quorumsgd.hardware.gpus import torch_settings
from quorumsgd.launch.build_server import ServerSetup, new_published_states
from quorumsgd.launch.build_worker import as_service, build_worker, open_shard
from quorumsgd.launch.endpoint import Endpoint
from quorumsgd.launch.environment import hide_unused_gpus
from quorumsgd.methods.base import Site
from quorumsgd.plan.prepare import Plan
from quorumsgd.plan.trial import learner_on, warm_up
from quorumsgd.ps.launcher import Launcher
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.resume import Start
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.worker.keep_in_touch import KeepInTouch

LAST_WORDS_SECONDS = 0.5  # for the reply that tells the server why a worker ends


def serve_as_worker(
    plan: Plan, endpoint: Endpoint, workers_here: int = 1, tell_launcher: Callable[[], None] | None = None
) -> None:
    """Answer until the servers end the run, or until none has been there for `patience` seconds.

    A worker of a local run tells its launcher when it is ready, and waits for the servers until the launcher ends it.
    """
    config, me = plan.config, endpoint.credentials.me
    with open_shard(plan, me.rank, workers_here) as shard, _computing(config):
        learner = learner_on(plan, choose_device(config.device, me.rank))
        warm_up(plan, learner)
        worker, failures = build_worker(plan, Site(plan.job, me.rank, learner, shard), Clock()), list[Restartable]()
        tracker = ServerTracker(me, KeepInTouch(as_service(plan, worker), config.deadline))

        def give_up(failure: Restartable) -> None:
            failures.append(failure)
            tracker.changed.set()

        worker.on_fatal = give_up
        _connections(config).connect_worker(plan, endpoint, tracker)
        if tell_launcher is not None:
            tell_launcher()
            config = config.model_copy(update={"patience": A_WEEK})
        _wait_for_the_end(config, me, tracker, failures)


def serve_as_server(
    plan: Plan, endpoint: Endpoint, start: Start, stop: StopRequest, display: Callback, launcher: Launcher | None = None
) -> None:
    config, me = plan.config, endpoint.credentials.me
    published = new_published_states(plan, start, Clock()) if config.servers > 1 else None
    transports = _connections(config).connect_server(plan, endpoint, start, published and ServerTracker(me, published))
    device = choose_device(config.device, me.rank)
    setup = ServerSetup(plan, me.rank, start, device, stop, display, transports["worker"], transports.get("server"))
    with _computing(config):
        replace(setup, published=published, launcher=launcher or Launcher()).run()


def check_still_wanted(config: Config, me: Peer, tracker: ServerTracker) -> None:
    if len(turned_away := list(tracker.turned_away.values())) > config.f_servers:
        raise InputError(f"{me} was refused: {turned_away[0]}")
    if (tracker.seconds_alone() or 0) > config.patience:
        why = f" It cannot reach {tracker.unreachable}." if tracker.unreachable else ""
        why = f" It refused {tracker.last_refusal}." if tracker.last_refusal else why
        raise RunError(
            f"{me} gives up: no server has been connected for {config.patience:g} seconds.{why}\n"
            "Start the server and then this worker again, or raise patience."
        )


def _connections(config: Config) -> Any:
    return importlib.import_module(f"quorumsgd.launch.over_{config.transport}")


def _wait_for_the_end(config: Config, me: Peer, tracker: ServerTracker, failures: list[Restartable]) -> None:
    while True:
        tracker.changed.clear()
        if failures:
            time.sleep(LAST_WORDS_SECONDS)
            raise failures[0]
        if len(tracker.finished) > config.f_servers:
            _linger(tracker, config.deadline)
            return
        check_still_wanted(config, me, tracker)
        alone = tracker.seconds_alone()
        tracker.changed.wait(None if alone is None else config.patience - alone + 0.01)


@contextmanager
def _computing(config: Config) -> Iterator[None]:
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
