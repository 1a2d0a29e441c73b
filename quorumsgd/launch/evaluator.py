"""Scores a server's model on a learner of its own, so that training can go on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.hardware.gpus import use_device
from quorumsgd.launch.constant import constant_scores
from quorumsgd.launch.scores import never_predicted, positive_class, scores_of
from quorumsgd.plan.plan import Plan
from quorumsgd.record.evaluation import Recorder, Snapshot


class Evaluator:
    def __init__(self, plan: Plan, trained: Learner, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        # A server with a process of its own has the plan to itself, which saves a copy of the model.
        has_own_plan = plan.config.transport != "inprocess" and trained.device == plan.learner.device
        self.learner = plan.learner if has_own_plan else trained.copy(trained.device)

    def scores(self, step: int, snapshot: dict[str, Tensor]) -> dict[str, float]:
        use_device(self.learner.device)  # it runs on a thread of its own
        self.learner.load(snapshot)
        snapshot.clear()  # frees it while the evaluation lasts
        return scores_of(self._plan, self.learner, step, self._folder if step else None)

    def own_loss(self, recorder: Recorder, snapshot: Callable[[], Snapshot], done: int) -> float:
        """Without test data, a batch of the training data shows whether the model has overflowed."""
        plan, scores = self._plan, recorder.scores(done, snapshot)
        if not plan.data.has_test and len(plan.data.test):
            batch = plan.data.trial_batch(plan.config.batch)
            scores = plan.method.evaluate(plan.job, self.learner, iter([batch]), done, None)
        return scores.get(plan.method.loss_score, 0.0)

    def verdict(self) -> dict[str, Any]:
        """Return what a summary says of the model that was last scored, besides its scores."""
        plan, positive = self._plan, positive_class(self._plan)
        facts = {"constant": constant_scores(plan), "never_predicted": never_predicted(plan, self.learner)}
        return facts if positive is None else facts | {"positive_class": positive}
