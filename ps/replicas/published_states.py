"""What a server holds out to the other servers: its progress, and its state after each of its last two steps."""

from typing import NamedTuple

from quorumsgd.messages import Message, Tensors, error_reply, prefixed
from quorumsgd.ps.replicas.history import History
from quorumsgd.system.clock import Clock

# MODEL and STATE fetch a step's tensors. LEVEL only waits until the server has come as far.
STATUS, MODEL, STATE, LEVEL = "status", "model", "state", "level"


MOST_EARLIER = 4  # more checkpoints than a folder keeps


class Progress(NamedTuple):
    step: int
    earlier: tuple[int, ...] = ()  # the steps to which it could still go back
    is_settled: bool = True  # whether it has no mind to
    is_under_way: bool = True  # whether the job has made a step since it was resumed

    def as_reply(self, op: str) -> Message:
        earlier = {f"earlier.{place}": step for place, step in enumerate(self.earlier[:MOST_EARLIER])}
        return Message(op, self.step, values={"settled": self.is_settled, "under_way": self.is_under_way, **earlier})

    @classmethod
    def told_by(cls, reply: Message) -> "Progress":
        told = (reply.values.get(f"earlier.{place}") for place in range(MOST_EARLIER))
        earlier = tuple(step for step in told if isinstance(step, int))
        return cls(reply.step, earlier, bool(reply.values.get("settled")), bool(reply.values.get("under_way")))


def model_of(state: Tensors) -> Tensors:
    return {name: state[name] for name in ("parameters", "buffers") if name in state}


class PublishedStates:
    def __init__(self, seconds: float, history: History, clock: Clock) -> None:
        """A request for a step that is yet to come waits so many seconds for it."""
        self._seconds, self.history, self.clock = seconds, history, clock
        self._changed = clock.condition()
        self.progress: Progress | None = None
        self._states: dict[int, Tensors] = {}
        self._present: set[int] = set()
        self._catching_up: set[int] = set()
        self._closed = False

    def publish(self, progress: Progress, state: Tensors) -> None:
        with self._changed:
            earlier = [(step, kept) for step, kept in self._states.items() if step < progress.step]
            self.progress, self._states = progress, dict([*earlier[-1:], (progress.step, state)])
            self._changed.notify_all()

    def take_those_catching_up(self) -> set[int]:
        """Return the servers that have asked for a state since the last call."""
        with self._changed:
            asked, self._catching_up = self._catching_up, set()
        return asked

    def pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait(seconds)

    def close(self) -> None:
        """Say that nothing more will come, so that nobody waits for it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def linger(self, seconds: float) -> None:
        """Stay for the servers that are still on their way to the last step."""
        with self._changed:
            self._changed.wait_for(lambda: not self._present, seconds)

    def presence(self, server: int, present: bool) -> None:
        with self._changed:
            (self._present.add if present else self._present.discard)(server)
            self._changed.notify_all()

    def handle(self, server: int, request: Message) -> Message:
        with self._changed:
            if request.op == STATE:
                self._catching_up.add(server)
            self._changed.wait_for(lambda: self._closed or self._has_reached(request.step), self._seconds)
            progress, state = self.progress, self._states.get(request.step)
        if progress is None:
            return error_reply(request, "it has not started")
        if request.op in (STATUS, LEVEL):
            return progress.as_reply(request.op)
        if state is None:
            return error_reply(request, f"it is at step {progress.step}")
        if request.op == MODEL:
            return Message(MODEL, request.step, model_of(state))
        after = request.values.get("after")
        if not isinstance(after, int) or not 0 <= after < request.step:
            return error_reply(request, "the request names no earlier step")
        history = self.history.between(after, request.step)
        return Message(STATE, request.step, prefixed("state", state) | prefixed("history", history))

    def _has_reached(self, step: int) -> bool:
        return self.progress is not None and self.progress.step >= step
