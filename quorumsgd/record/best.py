"""`keep_best` and `early_stop`."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from quorumsgd.compute.learner import Learner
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


class Best(Callback):
    """Each checkpoint has its own copy, since the file may be of a later step than a resume goes back to."""

    def __init__(self, goal: Goal, evaluator: Learner, folder: Path) -> None:
        self.goal, self._evaluator, self._path = goal, evaluator, folder / BEST
        self.facts: dict[str, Any] | None = None
        self.has_stopped = False  # whether the run ends here. Several servers decide that together
        self._snapshot: Tensors = {}
        self._to_beat: float | None = None
        self._evaluations_since = 0
        self._lost: Record | None = None  # of the other servers' best model, which this one could not get
        self._earlier: dict[int, Tensors] | None = None  # by step, after a resume with another score

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.goal.patience and self._evaluations_since >= self.goal.patience)

    def earliest_stop(self, done: int) -> int | None:
        """Return the first step after `done` at which the patience may run out."""
        patience, every = self.goal.patience, self.goal.every
        if not patience or not every:
            return None
        evaluations_left = patience + 1 if self._to_beat is None else max(1, patience - self._evaluations_since)
        return (done // every + evaluations_left) * every

    def evaluated(self, record: Record) -> None:
        self._consider(self._score_in(record), record["step"])
        self._count(record)

    def model_if_of(self, step: int) -> Tensors | None:
        facts = self.facts
        return self._snapshot if facts is not None and facts["step"] == step else None

    def catch_up(self, missed: Sequence[Record], fetch: Callable[[int], Tensors | None], scores_of: ScoresOf) -> None:
        """Count the evaluations that other servers have made, and take over their best model if it is among them."""
        best, to_beat = None, self._best_value
        for record in missed:
            self._count(record)
            if self._beats(self._score_in(record), to_beat):
                best, to_beat = record, self._score_in(record)
        if best is None:
            return
        model = fetch(best["step"])
        if model is None:  # most often they have a better one by now
            self._lost = best
        else:
            self._compete(best["step"], model, scores_of)

    def finished(self, summary: Record) -> None:
        if self._lost is not None and self._beats(self._score_in(self._lost), self._best_value):
            step = self._lost["step"]
            log.warning(f"this server missed step {step}, whose model was better. Take {BEST} from another server.")

    def add_to(self, draft: Draft) -> dict[str, Any]:
        if self.facts is not None:
            draft.add("best", self._snapshot)
        facts: dict[str, Any] = {"best": self.facts, "patience": [self._to_beat, self._evaluations_since]}
        if self.has_stopped:
            facts["stopped_under"] = self.goal.patience  # a resume with another decides anew
        return facts

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        """A best model that was chosen by another score is set aside, and never deleted."""
        self.facts, self._to_beat, self._evaluations_since, self._earlier = None, None, 0, None
        self.has_stopped = False
        facts = checkpoint.state.get("best") if checkpoint else None
        if checkpoint is not None and facts is not None and facts["score"] == self.goal.score:
            self.facts, self._snapshot = facts, checkpoint.tensors("best")
            self._to_beat, self._evaluations_since = checkpoint.state["patience"]
            self.has_stopped = checkpoint.state.get("stopped_under", 0) == self.goal.patience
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
            self._compete(its_step, model, scores_of)
        self._earlier = None

    def _set_aside(self, path: Path) -> None:
        if self._path.exists() and not path.exists():  # or else an earlier try of this resume has done it
            with writing(path):
                self._path.rename(path)
            log.info(f"keep_best has changed, so the best model until now is kept as {path}.")

    @property
    def _best_value(self) -> float | None:
        return self.facts["value"] if self.facts else None

    def _score_in(self, scores: Record) -> float:
        return float(scores.get(self.goal.score, math.nan))

    def _count(self, record: Record) -> None:
        if not self.goal.every or record["step"] % self.goal.every:
            return
        if self._beats(self._score_in(record), self._to_beat):
            self._to_beat, self._evaluations_since = self._score_in(record), 0
        elif self._to_beat is not None:
            self._evaluations_since += 1

    def _compete(self, step: int, model: Tensors, scores_of: ScoresOf) -> None:
        self._consider(self._score_in(scores_of(step, partial(dict, model))), step)

    def _consider(self, value: float, step: int) -> None:
        """The evaluator still holds that step's model."""
        if self._beats(value, self._best_value):
            self._snapshot = {name: tensor.cpu() for name, tensor in self._evaluator.snapshot().items()}
            self.facts = {"score": self.goal.score, "value": value, "step": step}
            write_model(self._evaluator.model.state_dict(), self._path)

    def _beats(self, value: float, best: float | None) -> bool:
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        return value < best if self.goal.lower_is_better else value > best
