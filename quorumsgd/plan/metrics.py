"""`metrics` and `keep_best`: each is tried before step 1."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quorumsgd.compute.evaluate import Meter, evaluate
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.metrics import WholeSet, own_meter, positive_of
from quorumsgd.compute.scoring import Binary, Classes, Scoring
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import Data
from quorumsgd.errors import InputError, cause, shown, suggest
from quorumsgd.methods.base import Method
from quorumsgd.plan.chosen_plugin import ChosenPlugin, choose
from quorumsgd.plan.voting import has_test_at_sites, may_score_at_sites
from quorumsgd.record.best import Goal
from quorumsgd.record.summary import on_validation
from quorumsgd.registry import METRICS
from quorumsgd.streams import user_stream
from quorumsgd.traits import Trait

MOST_KEPT_BYTES = 1 << 31  # of outputs, for a function of the whole set
log = logging.getLogger("quorumsgd")

_OF_A_STEP = {"step", "seconds", "lr", "replies", "f", "banned", "loss", "accuracy", "test_loss", "drift", "caught_up"}
_OF_A_RUN = {"format", "status", "steps", "lowest_f", "best", "preprocessing", "versions", "workers"}
_OF_A_RUN |= {"initial", "constant", "positive_class", "never_predicted", "plain_loss", "vetoes", "gains", "chosen"}


@dataclass(frozen=True)
class Metric:
    name: str
    new_meter: Callable[[], Meter]
    lower_is_better: bool


def build_metrics(config: Config, data: Data, learner: Learner) -> list[Metric]:
    plugins = [plugin for plugin in config.metrics if not plugin.is_named("accuracy") or learner.scoring is None]
    if not plugins:
        return []
    trial, batch, metrics = learner.copy(learner.device), data.trial_batch(min(config.batch, 4)), dict[str, Metric]()
    for plugin in plugins:
        if plugin.is_named("accuracy"):
            raise InputError(
                "metrics: it is unclear how the outputs predict classes, so there is no accuracy. Give yours."
            )
        chosen = choose(METRICS, plugin, "metrics", config._folders)
        try:
            with user_stream(0), warnings.catch_warnings(action="ignore"):
                metric = _metric(_with_positive(chosen, data, learner.scoring, batch.targets), learner, batch.targets)
                meter = metric.new_meter()
                evaluate(trial, [batch], {metric.name: meter})
        except Exception as error:
            problem = cause(error.__cause__ or error).removesuffix(".")
            raise InputError(f"metrics: {plugin.name} does not suit this job: {problem}.") from error
        if metric.name in (*metrics, *_OF_A_STEP, *_OF_A_RUN):
            raise InputError(
                f"metrics: there is a score named {metric.name} already. Rename the function, or subclass it."
            )
        if isinstance(meter, WholeSet):
            _check_size(metric.name, meter, len(data.test) / batch.size)
        metrics[metric.name] = metric
    positives = {positive_of(meter) for meter in new_meters(list(metrics.values())).values()} - {None}
    if len(positives) > 1:
        raise InputError("metrics: they have different positive classes. Give each the same `positive`.")
    if not any(plugin.options.get("positive") is not None for plugin in config.metrics):
        _warn_if_common(positives, data)
    return list(metrics.values())


def _warn_if_common(positives: set[int | None], data: Data) -> None:
    """A model that never finds the rare class has a high recall of the other."""
    for number in positives if data.test.labels is not None else ():
        share = float(np.mean(data.test.labels == number))
        if number is not None and share > 2 / 3:
            own, other = shown(data.class_name(number)), data.class_name(1 - number)
            log.warning(
                f"the metrics' positive class is {own}, which {share:.0%} of the test samples have. "
                f"To score the rare class, give each metric `positive: {other}`."
            )


def new_meters(metrics: Sequence[Metric]) -> dict[str, Meter]:
    return {metric.name: metric.new_meter() for metric in metrics}


def goal_of(config: Config, data: Data, learner: Learner, method: Method, metrics: Sequence[Metric]) -> Goal | None:
    if config.keep_best is None:
        return None
    lower = {method.loss_score: True}
    if learner.scoring and method.traits.offers(Trait.LABELS):
        lower["accuracy"] = False
    lower |= {metric.name: metric.lower_is_better for metric in metrics}
    sites_score = may_score_at_sites(method)
    has_test = data.has_test or (sites_score and has_test_at_sites(config, data))
    has_validation = config.validation and (sites_score or data.train is not None)
    scores = {name: each for name, each in lower.items() if has_test}
    scores |= {on_validation(name): each for name, each in lower.items() if has_validation}
    name = config.keep_best.strip()
    if name not in scores:
        name = name.lower()
    if name not in scores:
        advice = suggest(name, scores) if scores else "Give the data a test set, or set validation."
        raise InputError(f"keep_best is {shown(config.keep_best)}, and the run has no such score. {advice}")
    return Goal(name, scores[name], config.early_stop, config.eval_every)


def _with_positive(chosen: ChosenPlugin, data: Data, scoring: Scoring | None, targets: Any) -> ChosenPlugin:
    """Give a metric the number of the one class that it scores, if it is not averaged."""
    if not chosen.entry.built_in or "positive" not in chosen.entry.options or scoring is None:
        return chosen
    average, asked = chosen.arguments.get("average", "auto"), chosen.arguments.get("positive")
    has_one_output = isinstance(scoring, Binary) and math.prod(targets.shape[1:]) == 1
    has_two_classes = has_one_output or isinstance(scoring, Classes) and 2 in (scoring.count, data.classes)
    positive = 1 if has_one_output else None
    if has_two_classes and average in ("auto", "binary"):
        positive = _positive_number(asked, [data.class_name(0), data.class_name(1)])
    elif average == "binary" or asked is not None:
        raise InputError("a positive class needs two classes, and `average` as auto or binary. Remove the option")
    return replace(chosen, arguments={**chosen.arguments, "positive": positive})


def _positive_number(asked: object, names: list[Any]) -> int:
    """By default it is the label 1, as in scikit-learn, or else the second class."""
    spelled = [str(name).casefold() for name in names]
    if asked is None:
        return spelled.index("1") if "1" in spelled else 1
    if str(asked).casefold() not in spelled:
        raise InputError(f"positive is {shown(asked)}, and the classes are {shown(names)}. Name one of them")
    return spelled.index(str(asked).casefold())


def _metric(chosen: ChosenPlugin, learner: Learner, targets: Any) -> Metric:
    entry, scoring = chosen.entry, learner.scoring
    if entry.built_in:
        is_lower = bool(entry.traits.get("lower_is_better"))
        return Metric(entry.name, lambda: chosen(scoring=scoring, targets=targets), is_lower)
    name = entry.name.rpartition(":")[2].partition("#")[0].strip("<>").rpartition(".")[2].strip("<>")
    if chosen.takes_outputs:
        is_lower = getattr(entry.factory, "higher_is_better", None) is False
        return Metric(name, lambda: WholeSet(chosen.on_outputs), is_lower)
    made = chosen()
    return Metric(name, lambda: own_meter(made, scoring), getattr(made, "higher_is_better", None) is False)


def _check_size(name: str, tried: WholeSet, batches: float) -> None:
    size = batches * sum(leaf.nbytes for leaf in tree_leaves(tried.batches) if isinstance(leaf, Tensor))
    if size > MOST_KEPT_BYTES:
        raise InputError(
            f"metrics: {name} would get {size / 1e9:.1f} GB of outputs at once. "
            "Make it a class with the methods update(outputs, targets) and compute()."
        )
