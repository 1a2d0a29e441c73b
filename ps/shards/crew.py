"""The first shard's hold on the others, and their end of it."""

import json
import logging
import math
import secrets
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.errors import RunError
from quorumsgd.hardware.gpus import use_device
from quorumsgd.messages import Answer, Failure, Message, Tensors, error_reply
from quorumsgd.ps.shards.courier import Courier
from quorumsgd.ps.shards.desk import Desk
from quorumsgd.ps.shards.keeper import Keeper
from quorumsgd.ps.shards.orders import ORDER, Order, Report, ShardLost
from quorumsgd.ps.shards.sums import Abandoned
from quorumsgd.transport.base import StopRequest, TurnedAway
from quorumsgd.transport.caller import POLL_SECONDS, Caller

log = logging.getLogger("quorumsgd")

LOST = "lost"  # the fact that a shard reports in place of any others, if it cannot go on with the model that it has
ORDERS = {name: method for name, method in vars(Keeper).items() if callable(method) and not name.startswith("_")}
WITHOUT_A_MODEL = (Keeper.look_for, Keeper.give_part, Keeper.load)


class Crew:
    """Each load begins a session, and an order names it. So a shard that has restarted never trains on unnoticed."""

    keeper: Keeper

    def __init__(self, shards: int, others: Caller | None, desk: Desk) -> None:
        self.shards, self.desk, self._others = shards, desk, others
        self._thread = ThreadPoolExecutor(1)  # listens to the others while this shard carries its own order out
        self._number = secrets.randbits(48)
        self.session: int | None = None if others else 0

    def order(self, order: Order, **arguments: Any) -> list[Report]:
        """Have every shard carry it out."""
        return self.order_each(order, dict.fromkeys(range(self.shards), arguments))

    def order_each(self, order: Order, arguments: Mapping[int, Mapping[str, Any]]) -> list[Report]:
        """Have these shards carry it out, each with its own arguments."""
        if self._others is None:
            return [order(self.keeper, **arguments[0])]
        if self.session is None and order not in WITHOUT_A_MODEL:
            raise ShardLost("a shard was lost")
        self._number += 1
        self.desk.adder.serve(self._number)
        requests = {owner: self._request(order, each) for owner, each in arguments.items() if owner}
        others = self._thread.submit(self._ask, requests)
        session, self.session = self.session, None  # unless all carry it out
        try:
            own = [order(self.keeper, **arguments[0])] if 0 in arguments else []
        except Abandoned:
            others.result()  # says why
            raise
        finally:
            self.desk.adder.serve(None)
            others.exception()
        reports = [*own, *others.result()]
        self.session = session
        return reports

    def begin_session(self) -> None:
        self.session = secrets.randbits(48)

    def add_up(self, part: Floats) -> Floats:
        return self.desk.adder.total(self._number, 0, part)

    def await_shards(self, patience: float, stop: StopRequest) -> None:
        assert self._others is not None
        caller, refusals = self._others, dict[int, str]()
        end = caller.now() + patience
        while absent := sorted(set(range(1, self.shards)) - caller.idle_connections().keys()):
            stop.check()
            for change in caller.take_changes():
                if isinstance(change, TurnedAway) and refusals.get(change.peer) != change.detail:
                    refusals[change.peer] = change.detail
                    log.warning(f"shard {change.peer} was {change.detail}.")
            if caller.now() > end:
                reason = caller.obstacle(absent[0])
                why = refusals.get(absent[0]) or reason and reason.detail
                raise RunError(
                    f"shard {absent[0]} has not joined within {patience:g} seconds: {why}.\n"
                    f"Start it with `quorumsgd server --rank {absent[0]}`, and then this one again with --resume."
                )
            caller.wait(POLL_SECONDS)

    def _request(self, order: Order, arguments: Mapping[str, Any]) -> Message:
        plain = {name: value for name, value in arguments.items() if name != "tensors"}
        values = {ORDER: order.__name__, "session": self.session, "arguments": json.dumps(plain)}
        return Message(ORDER, self._number, arguments.get("tensors", {}), values)

    def _ask(self, requests: Mapping[int, Message]) -> list[Report]:
        assert self._others is not None
        reports, errors = {}, list[RunError]()
        for owner, outcome in self._others.ask(requests, allowed=lambda: math.inf):
            self.desk.adder.serve(None)  # that shard adds nothing more
            if not isinstance(outcome, Failure):
                reports[owner] = Report.of(outcome)
            elif outcome.kind == "rejected":
                errors.append(RunError(f"shard {owner} stopped: {outcome.detail}\nMend that, then add --resume."))
            else:
                errors.append(ShardLost(f"shard {owner} was lost ({outcome.detail})"))
        self._others.take_timings()
        errors += [ShardLost(report.facts[LOST]) for report in reports.values() if LOST in report.facts]
        if errors:
            raise errors[0]
        return [reports[owner] for owner in sorted(reports)]


class Follower:
    """The service at which any other shard takes its orders."""

    def __init__(self, threads: int) -> None:
        self._threads, self._is_ready = threads, threading.Event()
        self._session: object = object()

    def begin(self, keeper: Keeper, courier: Courier) -> None:
        self._keeper, self._courier = keeper, courier
        self._is_ready.set()

    def presence(self, server: int, present: bool) -> None: ...

    def handle(self, server: int, request: Message) -> Answer:
        if server or request.op != ORDER:
            return error_reply(request, "a shard takes orders only from shard 0")
        self._is_ready.wait()
        torch.set_num_threads(self._threads)
        use_device(self._keeper.trainees[0].learner.device)
        self._courier.order = request.step
        try:
            report = self._carry_out(ORDERS[str(request.values[ORDER])], request)
        except ShardLost as loss:
            report = Report({LOST: loss.what_happened})
        return report.as_message(request.step)

    def _carry_out(self, order: Order, request: Message) -> Report:
        arguments: dict[str, Tensors] = json.loads(str(request.values["arguments"]))
        if order is Keeper.load:
            arguments["tensors"], self._session = request.tensors, request.values["session"]
        elif order not in WITHOUT_A_MODEL and request.values["session"] != self._session:
            raise ShardLost(f"shard {self._keeper.owner} has restarted")
        return order(self._keeper, **arguments)
