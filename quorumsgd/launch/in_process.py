"""A whole job in this process."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import torch

from quorumsgd.compute.fleet import Fleet
from quorumsgd.compute.learner import Learner
from quorumsgd.data.shard import Shard
from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.hardware.gpus import torch_settings
from quorumsgd.launch.build_server import ServerSetup, new_published_states
from quorumsgd.launch.build_worker import as_service, build_worker, momentum_of, open_shard
from quorumsgd.messages import Message, is_plain_op
from quorumsgd.methods.base import Site
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.trial import has_own_model_or_loss, learner_on
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.resume import Start
from quorumsgd.system.clock import Clock
from quorumsgd.task import State
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.inprocess import InProcessTransport
from quorumsgd.worker.fleet_momentum import FleetMomentum
from quorumsgd.worker.worker import Worker


def run_in_process(plan: Plan, starts: dict[int, Start], stop: StopRequest, display: Callback) -> None:
    config, device = plan.config, choose_device(plan.config.device)  # all servers share the first
    with ExitStack() as stack:
        plans, ranks = plan.for_each_model, range(config.workers)
        shards = [[stack.enter_context(open_shard(each, rank, config.workers)) for each in plans] for rank in ranks]
        stack.enter_context(torch_settings(config.deterministic, config.allows_tf32))
        stack.enter_context(torch_threads(config.threads))
        shared = cache(partial(learner_on, plan))  # a worker loads the model for each request, so one a device serves
        teams = [_Team(each, own, device, shared) for each, own in zip(plans, zip(*shards, strict=True), strict=True)]
        services = {rank: as_service(plan, *(team.workers[rank] for team in teams)) for rank in ranks}

        def expect(requests: Mapping[int, Message]) -> None:
            for team in teams:
                team.expect(requests)

        setups = {}
        for rank, start in starts.items():
            transport = InProcessTransport(rank, services, expect)
            setups[rank] = ServerSetup(
                plan, rank, start, device, stop, Callback() if rank else display, transport, fleet=teams[0].fleet
            )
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


def _fleet(plan: Plan, learner: Learner, shards: Sequence[Shard]) -> Fleet:
    may_replay = not has_own_model_or_loss(plan.config)
    if not plan.config.pools_shards:
        return Fleet(learner, shards, may_replay)
    clean = [shard.clean or shard for shard in shards]
    return Fleet(learner, clean, may_replay, partial(plan.method.shards_in, plan.job))


class _Team:
    """All workers of one model."""

    def __init__(
        self,
        plan: Plan,
        shards: Sequence[Shard],
        servers_device: torch.device,
        shared: Callable[[torch.device], Learner],
    ) -> None:
        config, self.workers = plan.config, list[Worker]()
        self._ops = {op for op in plan.spec.forms if is_plain_op(op) == plan.is_plain}
        self._has_one_server = config.servers == 1
        self._step, self._asked = 0, set[int]()
        fleet = self.fleet = _fleet(plan, shared(servers_device), shards) if config.batched else None
        momentum = FleetMomentum(momentum_of(plan), fleet, self._states) if fleet else None
        for rank, shard in enumerate(shards):
            learner = fleet.learner if fleet else shared(choose_device(config.device, rank))
            site = Site(plan.job, rank, learner, shard, fleet)
            self.workers.append(build_worker(plan, site, Clock(), servers_device, momentum))

    def expect(self, requests: Mapping[int, Message]) -> None:
        """Take note of requests that are about to be answered."""
        asked = {rank: request.op for rank, request in requests.items() if request.op in self._ops}
        if not asked or not self._has_one_server:
            return
        step = requests[min(asked)].step
        if step > self._step:  # thousands of workers that are rarely asked must not each keep a row
            for rank in self._asked - asked.keys():
                self.workers[rank].forget_answers()
            self._asked = set()
        self._step, self._asked = step, self._asked | asked.keys()
        if self.fleet is not None:
            self.fleet.expect(step, asked)

    def _states(self) -> list[State]:
        return [worker.state for worker in self.workers]
