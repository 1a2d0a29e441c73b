"""What a server holds out to the other servers: its progress, its latest states, its votes and its best model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from quorumsgd.messages import Message, Tensors, error_reply, prefixed
from quorumsgd.ps.replicas.history import History
from quorumsgd.record.best import Best
from quorumsgd.system.clock import Clock

# MODEL and STATE fetch a step's tensors. LEVEL only waits until the server has come as far.
STATUS, MODEL, STATE, LEVEL, VOTE = "status", "model", "state", "level", "vote"
STOP, GO, UNSURE = "stop", "go", "unsure"  # the votes

POLL_SECONDS = 0.1
MOST_EARLIER = 4  # more checkpoints than a folder keeps


class Progress(NamedTuple):
    step: int
    earlier: tuple[int, ...] = ()  # the steps to which it could still go back
    is_settled: bool = True  # whether it is sure not to go back
    is_under_way: bool = True  # whether the job has made a step since it was resumed

    def as_reply(self, op: str) -> Message:
        earlier = {f"earlier.{place}": step for place, step in enumerate(self.earlier[:MOST_EARLIER])}
        return Message(op, self.step, values={"settled": self.is_settled, "under_way": self.is_under_way, **earlier})

    @classmethod
    def from_reply(cls, reply: Message) -> "Progress":
        told = (reply.values.get(f"earlier.{place}") for place in range(MOST_EARLIER))
        earlier = tuple(step for step in told if isinstance(step, int))
        return cls(reply.step, earlier, bool(reply.values.get("settled")), bool(reply.values.get("under_way")))


@dataclass
class _Votes:
    """A server's votes on whether to stop at a step. Its outcome stands for those that it did not need to cast."""

    step: int = -1
    cast: list[str] = field(default_factory=list)
    outcome: str | None = None

    def in_round(self, step: int, number: int) -> str | None:
        if step < self.step:
            return GO
        if step > self.step:
            return None
        return self.cast[number] if number < len(self.cast) else self.outcome


def model_of(state: Tensors) -> Tensors:
    return {name: state[name] for name in ("parameters", "buffers") if name in state}


class PublishedStates:
    def __init__(self, seconds: float, history: History, clock: Clock) -> None:
        """A request for a step that is yet to come waits so many seconds for it."""
        self._seconds, self.history, self.clock = seconds, history, clock
        self._changed = clock.condition()
        self.progress: Progress | None = None
        self.best: Best | None = None
        self._states: dict[int, Tensors] = {}
        self._last_merge: int | None = None
        self._votes = _Votes()
        self._present: set[int] = set()
        self._catching_up: set[int] = set()
        self._was_asked_to_vote = False
        self._closed = False

    def publish(self, progress: Progress, state: Tensors, is_merge: bool = False) -> None:
        """Keep the step before too, and that of the last merge, which a slower server may not have made yet."""
        with self._changed:
            earlier = [step for step in self._states if step < progress.step]
            kept = {step: self._states[step] for step in earlier if step in (earlier[-1], self._last_merge)}
            self.progress, self._states = progress, kept | {progress.step: state}
            if is_merge:
                self._last_merge = progress.step
            self._changed.notify_all()

    def cast(self, step: int, vote: str) -> None:
        with self._changed:
            self._votes_at(step).cast.append(vote)
            self._changed.notify_all()

    def close_vote(self, step: int, outcome: str) -> None:
        with self._changed:
            self._votes_at(step).outcome = outcome
            self._changed.notify_all()

    def forget_votes(self) -> None:
        self._votes = _Votes()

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

    def linger(self, seconds: float, extensions: int) -> None:
        """Stay for the servers that are still on their way to the last step, and longer while they are voting on it."""
        with self._changed:
            for _ in range(1 + extensions):
                self._was_asked_to_vote = False
                have_all_left = self._changed.wait_for(lambda: not self._present, seconds)
                if have_all_left or not self._was_asked_to_vote:
                    return

    def presence(self, server: int, present: bool) -> None:
        with self._changed:
            if present:
                self._present.add(server)
            else:
                self._present.discard(server)
            self._changed.notify_all()

    def handle(self, server: int, request: Message) -> Message:
        if request.op == VOTE:
            return self._tell_vote(request)
        if request.op == MODEL and request.values.get("best"):
            return self._tell_best(request)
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

    def _tell_vote(self, request: Message) -> Message:
        step, number = request.step, request.values.get("round")
        if not isinstance(number, int) or number < 0:
            return error_reply(request, "the request names no round")
        with self._changed:
            self._was_asked_to_vote = True
            self._changed.wait_for(
                lambda: self._closed or self._votes.in_round(step, number) is not None, self._seconds
            )
            vote = self._votes.in_round(step, number)
        if vote is None:
            return error_reply(request, "it has not voted")
        return Message(VOTE, step, values={VOTE: vote})

    def _tell_best(self, request: Message) -> Message:
        model = self.best.model_if_of(request.step) if self.best else None
        if model is None:
            return error_reply(request, "its best model is of another step")
        return Message(MODEL, request.step, model)

    def _votes_at(self, step: int) -> _Votes:
        if self._votes.step != step:
            self._votes = _Votes(step)
        return self._votes

    def _has_reached(self, step: int) -> bool:
        return self.progress is not None and self.progress.step >= step
