"""What speaks against a run's final model, in words for the closing line."""

import math
from collections.abc import Mapping
from typing import Any

Summary = Mapping[str, Any]

LOSSES = ("test_loss", "frechet", "validation_loss", "validation_frechet")  # the first that a run has is compared
MOST_NAMED = 5


def shortcomings(summary: Summary) -> list[str]:
    return list(filter(None, [_worse_than_it_began(summary), _no_better_than_constant(summary), _unused(summary)]))


def _worse_than_it_began(summary: Summary) -> str:
    """A loss also rises when a classifier only grows too sure of itself, so a better accuracy excuses it."""
    initial = summary.get("initial") or {}
    name = next((name for name in LOSSES if initial.get(name) is not None), None)
    if name is None or _loss(summary, name) <= initial[name]:
        return ""
    accuracy = "validation_accuracy" if name.startswith("validation") else "accuracy"
    to_beat = max(initial.get(accuracy) or 0, (summary.get("constant") or {}).get(accuracy) or 0)
    if (summary.get(accuracy) or 0) > to_beat:
        return ""
    return f"the model is worse than it began: {name} went from {initial[name]:.4g} to {_loss(summary, name):.4g}"


def _no_better_than_constant(summary: Summary) -> str:
    constant = summary.get("constant") or {}
    if constant.get("accuracy") is not None and summary.get("accuracy") is not None:
        if summary["accuracy"] <= constant["accuracy"] or math.isclose(summary["accuracy"], constant["accuracy"]):
            return f"the model is no better than a constant prediction, whose accuracy is {constant['accuracy']:.1%}"
    elif constant.get("test_loss") is not None and _loss(summary, "test_loss") >= constant["test_loss"]:
        return f"the model is no better than a constant prediction, whose test_loss is {constant['test_loss']:.4g}"
    return ""


def _unused(summary: Summary) -> str:
    classes = summary.get("never_predicted")
    if not classes:
        return ""
    if len(classes) > MOST_NAMED:
        return f"the model never predicts {len(classes)} of the classes"
    return f"the model never predicts the class {' or '.join(map(repr, classes))}"


def _loss(summary: Summary, name: str) -> float:
    """JSON has null for a loss that has overflowed."""
    return math.inf if summary.get(name) is None else float(summary[name])
