"""The workers of a job that runs in one process."""

from collections.abc import Mapping
from functools import cache, partial

import torch

from quorumsgd.compute.fleet import Fleet
from quorumsgd.data.shard import Shard
from quorumsgd.hardware.devices import choose_device
from quorumsgd.launch.build_worker import as_service, build_worker, momentum_of
from quorumsgd.messages import Message
from quorumsgd.methods.base import Site
from quorumsgd.plan.prepare import Plan
from quorumsgd.plan.trial import has_own_model_or_loss, learner_on
from quorumsgd.system.clock import Clock
from quorumsgd.task import State
from quorumsgd.worker.fleet_momentum import FleetMomentum
from quorumsgd.worker.worker import Worker


class SimulatedWorkers:
    def __init__(self, plan: Plan, shards: list[Shard], servers_device: torch.device) -> None:
        config, self._workers = plan.config, list[Worker]()
        self._ops, self._has_one_server = plan.spec.forms.keys(), config.servers == 1
        self._step, self._asked = 0, set[int]()
        shared = cache(partial(learner_on, plan))  # a worker loads the model for each request, so one a device serves
        fleet = Fleet(shared(servers_device), shards, not has_own_model_or_loss(config)) if config.batched else None
        momentum = FleetMomentum(momentum_of(plan), fleet, self._states) if fleet else None
        for rank, shard in enumerate(shards):
            site = Site(
                plan.job, rank, fleet.learner if fleet else shared(choose_device(config.device, rank)), shard, fleet
            )
            self._workers.append(build_worker(plan, site, Clock(), servers_device, momentum))
        self._fleet = fleet
        self.services = {worker.rank: as_service(plan, worker) for worker in self._workers}

    def expect(self, requests: Mapping[int, Message]) -> None:
        """Take note of requests that are about to be answered."""
        asked = {rank: request.op for rank, request in requests.items() if request.op in self._ops}
        if not asked or not self._has_one_server:
            return
        step = requests[min(asked)].step
        if step > self._step:  # thousands of workers that are rarely asked must not each keep a row
            for rank in self._asked - asked.keys():
                self._workers[rank].forget_answers()
            self._asked = set()
        self._step, self._asked = step, self._asked | asked.keys()
        if self._fleet is not None:
            self._fleet.expect(step, asked)

    def _states(self) -> list[State]:
        return [worker.state for worker in self._workers]
