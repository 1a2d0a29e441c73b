"""How far a run has come."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from quorumsgd.record.callbacks import Record
from quorumsgd.record.checkpoint import Checkpoint


@dataclass
class Totals:
    rule_f: int
    round_f: int | None
    done: int = 0
    loss: float | None = None
    lowest_f: float = math.inf
    steps_below_f: int = 0
    steps_over_f: int = 0  # in which more attackers were drawn than the rule's f
    undone_steps: int = 0
    undone_workers: list[int] = field(default_factory=list)  # the banned whose work has been undone
    unscored: Record | None = None  # the last step's record, until the sites have scored its model
    last_seconds: float = 0  # when the last step was done
    _clock_zero: float = field(default_factory=time.monotonic)

    @classmethod
    def at(cls, checkpoint: Checkpoint | None, rule_f: int, round_f: int | None) -> "Totals":
        if checkpoint is None:
            return cls(rule_f, round_f)
        state = checkpoint.state
        totals = cls(rule_f, round_f, checkpoint.step, state["loss"], state["lowest_f"], state["steps_below_f"])
        totals.steps_over_f = state.get("steps_over_f", 0)  # only a run that draws its workers has it
        totals.undone_steps, totals.undone_workers = state.get("undone_steps", 0), state.get("undone_workers", [])
        totals.unscored, totals.last_seconds = state.get("unscored"), state["seconds"]
        totals.set_clock(state["seconds"])
        return totals

    @property
    def seconds(self) -> float:
        """The time spent on training, over all resumes."""
        return round(time.monotonic() - self._clock_zero, 6)

    def set_clock(self, seconds: float) -> None:
        self._clock_zero = time.monotonic() - seconds

    def add(self, record: Record) -> None:
        self.done, self.loss, self.last_seconds = record["step"], record["loss"], record["seconds"]
        self.lowest_f = min(self.lowest_f, record["f"])
        self.steps_below_f += record["f"] < self.rule_f
        self.steps_over_f += record.get("attackers", 0) > record["f"]

    def facts(self) -> dict[str, Any]:
        """Return what a checkpoint and the summary say of it."""
        lowered = {"lowest_f": min(self.rule_f, self.lowest_f), "steps_below_f": self.steps_below_f}
        drawn = {} if self.round_f is None else {"round_f": self.round_f, "steps_over_f": self.steps_over_f}
        return {"loss": self.loss, "seconds": self.seconds, **lowered, **drawn, "undone_steps": self.undone_steps}

    def export(self) -> dict[str, Any]:
        return self.facts() | {"undone_workers": list(self.undone_workers), "unscored": self.unscored}
