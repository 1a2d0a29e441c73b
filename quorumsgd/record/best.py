"""`keep_best` and `early_stop`."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from quorumsgd.messages import Tensors
from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.checkpoint import Checkpoint, Draft
from quorumsgd.record.model_file import write_model
from quorumsgd.system.files import writing

log = logging.getLogger("quorumsgd")

BEST = "best.safetensors"
ScoresOf = Callable[[int, Callable[[], dict[str, Tensor]]], dict[str, float]]  # of a step, and its model


class Goal(NamedTuple):
    score: str
    lower_is_better: bool
    patience: int | None  # in evaluations
    every: int  # steps between those that count for it, so that a stop and a resume add none


class Evaluator(Protocol):
    @property
    def model(self) -> nn.Module: ...

    def snapshot(self) -> Tensors: ...

    def load(self, tensors: Tensors) -> None: ...


class Best(Callback):
    """Each checkpoint has its own copy, since the file may be of a later step than a resume goes back to."""

    def __init__(self, goal: Goal, evaluator: Evaluator, folder: Path) -> None:
        self.goal, self._evaluator, self._path = goal, evaluator, folder / BEST
        self.facts: dict[str, Any] | None = None
        self._snapshot: Tensors = {}
        self._to_beat: float | None = None
        self._evaluations_since = 0
        self._earlier: dict[int, Tensors] | None = None  # by step, after a resume with another score

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.goal.patience and self._evaluations_since >= self.goal.patience)

    def evaluated(self, record: Record) -> None:
        value, step = record.get(self.goal.score, math.nan), record["step"]
        self._consider(value, step)
        if self.goal.every and step % self.goal.every == 0:
            if self._beats(value, self._to_beat):
                self._to_beat, self._evaluations_since = value, 0
            elif self._to_beat is not None:
                self._evaluations_since += 1

    def add_to(self, draft: Draft) -> dict[str, Any]:
        if self.facts is not None:
            draft.add("best", self._snapshot)
        return {"best": self.facts, "patience": [self._to_beat, self._evaluations_since]}

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        """A best model that was chosen by another score is set aside, and never deleted."""
        self.facts, self._to_beat, self._evaluations_since, self._earlier = None, None, 0, None
        facts = checkpoint.state.get("best") if checkpoint else None
        if checkpoint is not None and facts is not None and facts["score"] == self.goal.score:
            self.facts, self._snapshot = facts, checkpoint.tensors("best")
            self._to_beat, self._evaluations_since = checkpoint.state["patience"]
            self._evaluator.load(self._snapshot)
            write_model(self._evaluator.model.state_dict(), self._path)
        elif checkpoint is not None and (facts is not None or "best" not in checkpoint.state):
            self._set_aside(self._path.with_stem(f"best-until-{checkpoint.step}"))
            self._earlier = {facts["step"]: checkpoint.tensors("best")} if facts else {}
        else:
            self._path.unlink(missing_ok=True)  # of steps that are made again

    def go_on_from(self, step: int, snapshot: Callable[[], Tensors], scores_of: ScoresOf) -> None:
        """Under a new score, the models that the run still has compete first."""
        if self._earlier is None:
            return
        for its_step, model in (self._earlier | {step: snapshot()}).items():
            self._consider(scores_of(its_step, partial(dict, model)).get(self.goal.score, math.nan), its_step)
        self._earlier = None

    def _set_aside(self, path: Path) -> None:
        if self._path.exists() and not path.exists():  # or else an earlier try of this resume has done it
            with writing(path):
                self._path.rename(path)
            log.info(f"keep_best has changed, so the best model until now is kept as {path}.")

    def _consider(self, value: float, step: int) -> None:
        """The evaluator still holds that step's model."""
        if self._beats(value, self.facts["value"] if self.facts else None):
            self.facts = {"score": self.goal.score, "value": value, "step": step}
            self._snapshot = {name: tensor.cpu() for name, tensor in self._evaluator.snapshot().items()}
            write_model(self._evaluator.model.state_dict(), self._path)

    def _beats(self, value: float, best: float | None) -> bool:
        return math.isfinite(value) and (best is None or (value < best if self.goal.lower_is_better else value > best))
