"""A whole job in this process."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from quorumsgd.devices import choose_device, torch_threads
from quorumsgd.metrics import Progress
from quorumsgd.runtime.folder import Start
from quorumsgd.runtime.plan import Plan
from quorumsgd.runtime.roles import Wiring, build_worker, new_shelf, run_server
from quorumsgd.runtime.simulator import batched_sites
from quorumsgd.transport.base import Service, StopRequest
from quorumsgd.transport.inprocess import InProcessTransport


def run_in_process(plan: Plan, starts: dict[int, Start], stop: StopRequest, progress: Progress) -> None:
    config = plan.config
    learner_on = cache(plan.learner.copy)  # a worker loads the model for each request, so one for each device serves
    built = [
        build_worker(plan, rank, learner_on(choose_device(config.device, 0 if config.batched else rank)))
        for rank in range(config.workers)
    ]
    if config.batched:
        for worker, site in zip(built, batched_sites([worker.site for worker in built]), strict=True):
            worker.site = site
    workers: dict[int, Service] = dict(enumerate(built))
    with torch_threads(config.threads):
        if config.servers == 1:
            run_server(plan, 0, starts[0], Wiring(InProcessTransport(0, workers, config.deadline), stop), progress)
        else:
            _run_servers(plan, starts, workers, stop, progress)


def _run_servers(
    plan: Plan, starts: dict[int, Start], workers: dict[int, Service], stop: StopRequest, progress: Progress
) -> None:
    """Servers wait for each other, so each has a thread."""
    deadline, shelves = plan.config.deadline, {rank: new_shelf(plan) for rank in starts}
    wirings = {
        rank: Wiring(
            InProcessTransport(rank, workers, deadline),
            stop,
            InProcessTransport(rank, {other: shelves[other] for other in starts if other != rank}, deadline),
            shelves[rank],
        )
        for rank in starts
    }
    with ThreadPoolExecutor(len(starts), initializer=torch.set_num_threads, initargs=(plan.config.threads,)) as pool:
        servers = [
            pool.submit(run_server, plan, rank, start, wirings[rank], Progress() if rank else progress)
            for rank, start in starts.items()
        ]
        try:
            for server in servers:
                server.result()
        finally:
            stop.requested = stop.requested or not all(server.done() for server in servers)
