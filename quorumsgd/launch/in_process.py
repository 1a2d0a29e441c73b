"""A whole job in this process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import torch

from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.hardware.gpus import torch_settings
from quorumsgd.launch.build_server import ServerSetup, new_published_states
from quorumsgd.launch.build_worker import open_shard
from quorumsgd.launch.simulated_workers import SimulatedWorkers
from quorumsgd.plan.prepare import Plan
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.resume import Start
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.inprocess import InProcessTransport


def run_in_process(plan: Plan, starts: dict[int, Start], stop: StopRequest, display: Callback) -> None:
    config, device = plan.config, choose_device(plan.config.device)  # all servers share the first
    with ExitStack() as stack:
        shards = [stack.enter_context(open_shard(plan, rank, config.workers)) for rank in range(config.workers)]
        stack.enter_context(torch_settings(config.deterministic, config.allows_tf32))
        stack.enter_context(torch_threads(config.threads))
        workers = SimulatedWorkers(plan, shards, device)
        setups = {}
        for rank, start in starts.items():
            transport = InProcessTransport(rank, workers.services, workers.expect)
            setups[rank] = ServerSetup(plan, rank, start, device, stop, Callback() if rank else display, transport)
        if config.servers == 1:
            setups[0].run()
        else:
            _run_servers(plan, starts, setups, stop)


def _run_servers(plan: Plan, starts: dict[int, Start], setups: dict[int, ServerSetup], stop: StopRequest) -> None:
    """Servers wait for each other, so each has a thread."""
    published = {rank: new_published_states(plan, start, Clock()) for rank, start in starts.items()}

    def run(rank: int) -> None:
        others = InProcessTransport(rank, {other: published[other] for other in starts if other != rank})
        replace(setups[rank], servers=others, published=published[rank]).run()

    with ThreadPoolExecutor(len(starts), initializer=torch.set_num_threads, initargs=(plan.config.threads,)) as pool:
        servers = [pool.submit(run, rank) for rank in starts]
        try:
            for server in servers:
                server.result()
        finally:
            stop.requested = stop.requested or not all(server.done() for server in servers)
