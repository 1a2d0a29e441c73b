"""A model on a server, or a shard's columns of it, with all that moves it."""

from collections.abc import Sequence
from dataclasses import dataclass

from quorumsgd.compute.ballots import PLAIN
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.messages import Stateful
from quorumsgd.ps.momenta import ServerMomentum
from quorumsgd.ps.reduce import SegmentReducers
from quorumsgd.ps.state import MethodState, ServerState
from quorumsgd.task import Counted


@dataclass(frozen=True)
class Trainee:
    learner: Learner
    optimizer: FlatOptimizer
    method_state: MethodState
    reducers: SegmentReducers
    momentum: ServerMomentum

    def parts(self) -> dict[str, Stateful]:
        """Return what a checkpoint holds besides the model, by name."""
        parts: dict[str, Stateful] = {"optimizer": self.optimizer, "method": self.method_state}
        parts |= {"momenta": self.reducers.momenta, "momentum": self.momentum}
        return parts | {reducer.stream.replace(".", "-"): reducer for reducer in self.reducers.by_segment.values()}

    def commit(self, counted: Counted) -> None:
        for part in (self.method_state, self.reducers, self.reducers.momenta, self.momentum):
            part.commit(counted)


def state_of(trainees: Sequence[Trainee], estimates: Stateful | None) -> ServerState:
    """Return all that a checkpoint holds. A second trainee is a vote's plain model, and `estimates` are a codec's."""
    parts = trainees[0].parts()
    if len(trainees) > 1:
        parts[PLAIN] = ServerState(trainees[1].learner, trainees[1].parts())
    if estimates is not None:
        parts["estimates"] = estimates
    return ServerState(trainees[0].learner, parts)
