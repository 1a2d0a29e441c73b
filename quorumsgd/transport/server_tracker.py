"""What a process that answers servers knows of them, on any transport."""

import logging
import os
import threading

from quorumsgd.config.cluster import Peer
from quorumsgd.errors import InputError, RunError
from quorumsgd.messages import Crash, Delayed, Message
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import Service, WarnOnce

log = logging.getLogger("quorumsgd")

SECONDS_BEFORE_SAYING_WHY = 20  # that a server may take to start


class ServerTracker:
    def __init__(self, me: Peer, service: Service | None = None) -> None:
        self._me, self._service, self._clock = me, service, Clock()
        self.changed = threading.Event()
        self.finished: set[int] = set()  # servers that have ended the run
        self.turned_away: dict[int, str] = {}  # servers that will not have this process, why, and what to do
        self._last_refusal = ""
        self._unreachable = ""  # the last address that could not be dialled, and why
        self._has_said_why = False
        self._present: set[int] = set()
        self._warn_once = WarnOnce()
        self._alone_since = self._clock.now()

    def seconds_alone(self) -> float | None:
        """How long no server has been connected, or None if one is."""
        return None if self._present else self._clock.now() - self._alone_since

    def check_still_wanted(self, f_servers: int, patience: float) -> None:
        """Raise if an honest server has turned this process away, or if none has been there for too long."""
        turned_away = list(self.turned_away.values())
        if len(turned_away) > f_servers:
            raise InputError(f"{self._me} was refused: {turned_away[0]}")
        if (self.seconds_alone() or 0) > patience:
            raise RunError(
                f"{self._me} gives up: no server has been connected for {patience:g} seconds.{self._obstacle}\n"
                "Start the server and then this one again, or raise patience."
            )

    @property
    def _obstacle(self) -> str:
        if self._last_refusal:
            return f" It refused {self._last_refusal}."
        return f" It cannot reach {self._unreachable}." if self._unreachable else ""

    def note_contact(self) -> None:
        """A server has answered, and has hung up again."""
        self._alone_since = self._clock.now()

    def note_presence(self, server: int, present: bool) -> None:
        self._alone_since = self._clock.now()
        (self._present.add if present else self._present.discard)(server)
        self.service.presence(server, present)

    def reply_to(self, server: int, request: Message, gone: threading.Event) -> Message:
        """Ask the service, and act out a crash or a delay. `gone` cuts the delay short."""
        answer = self.service.handle(server, request)
        if isinstance(answer, Crash):
            os._exit(1)
        if isinstance(answer, Delayed):
            gone.wait(min(answer.seconds, threading.TIMEOUT_MAX))
            return answer.reply
        return answer

    @property
    def service(self) -> Service:
        assert self._service is not None, "it only asks, and answers nobody"
        return self._service

    def note_unreachable(self, address_and_reason: str) -> None:
        self._unreachable = address_and_reason
        if not self._has_said_why and (self.seconds_alone() or 0) > SECONDS_BEFORE_SAYING_WHY:
            self._has_said_why = True
            log.warning(f"{self._me} cannot reach {address_and_reason}. It keeps trying.")

    def note_refusal(self, refusal: str) -> None:
        self._warn_once(f"{self._me} refused {refusal}.")
        self._last_refusal = refusal
