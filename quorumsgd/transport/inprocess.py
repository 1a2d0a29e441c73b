"""The transport without processes. Nothing sleeps or exits, but every outcome is the one that RPC would give."""

from collections.abc import Callable, Iterator, Mapping

from quorumsgd.messages import Crash, Delayed, Failure, Message, Outcome
from quorumsgd.transport.base import LATE, Change, Service, as_outcome


class InProcessTransport:
    def __init__(self, server: int, services: Mapping[int, Service], deadline: float) -> None:
        self._server, self._services, self._deadline = server, dict(services), deadline
        self._changes = [Change(rank, "joined", "in this process") for rank in services]
        for service in services.values():
            service.presence(server, True)

    def ask(self, requests: Mapping[int, Message], enough: Callable[[], bool]) -> Iterator[tuple[int, Outcome]]:
        for rank, request in requests.items():
            yield rank, self._call(rank, request)

    def connected(self) -> set[int]:
        return set(self._services)

    def absence(self, rank: int) -> str:
        return "it crashed"

    def changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def wait(self, seconds: float) -> bool:
        return False

    def close(self, finished: bool) -> None:
        for service in self._services.values():
            service.presence(self._server, False)

    def _call(self, rank: int, request: Message) -> Outcome:
        if rank not in self._services:
            return Failure("lost", "not connected")
        answer = self._services[rank].handle(self._server, request)
        if isinstance(answer, Crash):
            del self._services[rank]
            self._changes.append(Change(rank, "lost", "it crashed"))
            return Failure("lost", "it crashed")
        if isinstance(answer, Delayed):
            return as_outcome(answer.reply) if answer.seconds < self._deadline else LATE
        return as_outcome(answer)
