"""A shard's way to the first one. It has a thread of its own, so that the model goes there beside the round."""

import math
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.messages import Failure, Message
from quorumsgd.ps.shards.orders import SUM, ShardLost
from quorumsgd.transport.caller import POLL_SECONDS, Caller


class Courier:
    def __init__(self, caller: Caller) -> None:
        self._caller, self._thread = caller, ThreadPoolExecutor(1)
        self._deliveries: list[Future[None]] = []
        self.order = 0  # the number of the one that is being carried out

    def send(self, delivery: Iterable[Message | None]) -> None:
        self._deliveries.append(self._thread.submit(self._deliver, delivery))

    def finish(self) -> None:
        while self._deliveries:
            self._deliveries.pop(0).result()

    def begin_anew(self) -> None:
        """Forget what has failed before."""
        wait(self._deliveries)
        self._deliveries = []

    def add_up(self, part: Floats) -> Floats:
        request = Message(SUM, self.order, {SUM: torch.from_numpy(part)})
        return self._thread.submit(self._ask, request).result().tensors[SUM].numpy()

    def _deliver(self, delivery: Iterable[Message | None]) -> None:
        for request in delivery:
            assert request is not None
            self._ask(request)

    def _ask(self, request: Message) -> Message:
        caller = self._caller
        end = caller.now() + caller.deadline
        while not caller.idle_connections() and caller.now() < end:
            caller.wait(POLL_SECONDS)
        ((_, outcome),) = caller.ask({0: request}, allowed=lambda: math.inf)
        caller.take_changes()
        caller.take_timings()
        if isinstance(outcome, Failure):
            raise ShardLost(f"a shard cannot reach shard 0: {outcome.detail}")
        return outcome
