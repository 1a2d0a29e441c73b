"""What a summary says of the final model besides its scores."""

from typing import Any

from quorumsgd.compute.learner import Learner
from quorumsgd.launch.constant import constant_scores
from quorumsgd.launch.scores import never_predicted, positive_class
from quorumsgd.plan.prepare import Plan


def judge_model(plan: Plan, learner: Learner) -> dict[str, Any]:
    facts = {"constant": constant_scores(plan), "never_predicted": never_predicted(plan, learner)}
    positive = positive_class(plan)
    return facts if positive is None else facts | {"positive_class": positive}
