"""Lets a server tell a worker that is computing from one that is frozen, on any transport.

The worker computes on a thread of its own. If that takes long it answers `busy`, and the server polls for the reply.
"""

import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from quorumsgd.errors import cause
from quorumsgd.messages import BUSY, EXPORT, POLL, SOONEST_BUSY, Answer, Message, error_reply
from quorumsgd.transport.base import Service

LONGEST_SILENCE = 1.0  # seconds, which a server can still wait after a signal


class KeepInTouch:
    def __init__(self, service: Service, deadline: float) -> None:
        self._service, self._lock = service, threading.Lock()
        self._seconds = max(2 * SOONEST_BUSY, min(deadline / 3, LONGEST_SILENCE))
        # Each server has a thread, since one's request may wait for the others'.
        self._queues: dict[int, SimpleQueue[tuple[Message, Future[Answer]]]] = {}
        self._latest: dict[int, Future[Answer]] = {}

    def presence(self, server: int, present: bool) -> None:
        self._service.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        if request.op == EXPORT:  # a checkpoint after a signal cannot wait for the step under way
            return self._service.handle(server, request)
        answer = self._latest.get(server) if request.values.get(POLL) else self._start(server, request)
        if answer is None:
            return error_reply(request, "it has no request to answer")
        with suppress(TimeoutError):
            answer.exception(self._seconds)  # only waits
        return answer.result() if answer.done() else Message(BUSY, request.step)

    def _start(self, server: int, request: Message) -> Future[Answer]:
        with self._lock:
            if server not in self._queues:
                self._queues[server] = SimpleQueue()
                threading.Thread(target=self._work, args=(server,), daemon=True).start()
            queue = self._queues[server]
            with suppress(Empty):  # one that has not begun is of a connection that has ended
                earlier, its_answer = queue.get_nowait()
                its_answer.set_result(error_reply(earlier, "a newer request has taken its place"))
            answer = self._latest[server] = Future()
            queue.put((request, answer))
        return answer

    def _work(self, server: int) -> None:
        while True:
            self._answer(server, *self._queues[server].get())

    def _answer(self, server: int, request: Message, answer: Future[Answer]) -> None:
        try:
            answer.set_result(self._service.handle(server, request))
        except BaseException as error:  # such as a plug-in's sys.exit(), which would end only this thread
            answer.set_result(error_reply(request, f"it failed with {cause(error)}"))
