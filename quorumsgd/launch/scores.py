"""All the scores of one model: on the test data, on the validation split, and those of an attack."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quorumsgd.compute.ballots import clamped_mean
from quorumsgd.compute.calling import predictions_of
from quorumsgd.compute.evaluate import evaluate
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.metrics import positive_of
from quorumsgd.compute.scoring import Classes
from quorumsgd.config.load import load_config
from quorumsgd.data.held_out import HeldOut
from quorumsgd.data.samples import Batch, all_targets, in_order, unaugmented
from quorumsgd.errors import InputError, QuorumError, RunError, cause
from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.hardware.gpus import torch_settings
from quorumsgd.launch.stored_model import StoredModel
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.trial import learner_on
from quorumsgd.record.layout import CONFIG
from quorumsgd.record.summary import on_validation
from quorumsgd.streams import global_stream
from quorumsgd.traits import Trait


def scores_of(plan: Plan, learner: Learner, step: int, folder: Path | None) -> dict[str, float]:
    data, size, scores = plan.data, plan.config.eval_batch or plan.config.batch, dict[str, float]()
    if data.has_test:
        scores |= plan.method.evaluate(plan.job, learner, in_order(data.test, size=size), step, folder)
    if len(plan.validation):
        assert data.train is not None
        batches = in_order(unaugmented(data.train), plan.validation, size)
        held_out = plan.method.evaluate(plan.job, learner, batches, step, None)
        scores |= {on_validation(name): score for name, score in held_out.items()}
    if data.agreement is not None and not data.has_test:  # its samples are made up
        return scores
    return scores | plan.campaigns.measure(partial(_evaluate_in_parts, learner, size))


def positive_class(plan: Plan) -> Any:
    """Name the class that the two-class metrics are of, or return None if there are none."""
    numbers = (positive_of(meter) for meter in plan.job.meters().values())
    return next((plan.data.class_name(number) for number in numbers if number is not None), None)


@torch.no_grad()
def never_predicted(plan: Plan, learner: Learner) -> list[Any]:
    """Name the classes that test samples have, and that the model gives to none of them."""
    data, scoring, unseen = plan.data, learner.scoring, _test_classes(plan)
    if scoring is None or not unseen:
        return []
    learner.model.eval()
    order = np.random.default_rng(0).permutation(len(data.test))  # so that it can stop early on a sorted set
    for number, batch in enumerate(in_order(data.test, order, plan.config.eval_batch or plan.config.batch)):
        with global_stream(number, learner.device):
            outputs, targets = learner.forward(batch)
        aligned = scoring.aligned(predictions_of(outputs), targets)
        unseen -= set(scoring.predicted(aligned)[aligned.counted].unique().tolist())
        if not unseen:
            break
    return [data.class_name(number) for number in sorted(unseen)]


def _test_classes(plan: Plan) -> set[int]:
    """Return none, unless each sample has one class."""
    data, scoring = plan.data, plan.learner.scoring
    if scoring is None or not data.has_test or not plan.method.traits.offers(Trait.LABELS):
        return set()
    if isinstance(scoring, Classes):
        labels = torch.tensor([] if data.test.labels is None else data.test.labels)
        return set(labels[scoring.counted(labels)].tolist())
    targets = all_targets(data.test)
    return set() if targets is None or targets[0].numel() > 1 else {0, 1} & set(targets.unique().tolist())


def stored_scores(stored: StoredModel, overrides: Sequence[str]) -> dict[str, Any]:
    plan = stored.plan(overrides)
    config = plan.config
    if plan.method.is_joined:
        raise InputError(
            f"the sites of {stored.folder} have the data and the loss, and summary.json has their scores.\n"
            "To score it on other data, load it with quorumsgd.load, and call your own evaluate on its network."
        )
    has_validation = len(plan.validation) > 0
    if not (plan.data.has_test or plan.data.own_test or has_validation):
        raise InputError(f"the data of {stored.folder} has no test set. Name other data with --set data=...")
    with torch_settings(config.deterministic, config.allows_tf32), torch_threads(config.threads):
        learner = learner_on(plan, choose_device(config.device))
        try:
            scores = {"step": stored.step, "accuracy": None, **scores_of(plan, learner, stored.step or 0, None)}
            scores |= _mean_of_the_sites(plan, learner, stored)
        except QuorumError:
            raise
        except Exception as error:
            raise RunError(
                f"the evaluation failed with {cause(error)}\nCheck the data, or lower eval_batch."
            ) from error
    positive = positive_class(plan)
    return scores if positive is None else scores | {"positive_class": positive}


def _mean_of_the_sites(plan: Plan, learner: Learner, stored: StoredModel) -> dict[str, float]:
    """Score each site's own test samples, and take the mean that a summary has."""
    if plan.data.own_test is None:
        return {}
    run, by_site = load_config(stored.folder / CONFIG), []
    for rank in range(run.workers):
        try:
            samples = plan.data.own_test(rank)
        except InputError as error:
            raise InputError(
                f"{error}\nThe sites test on their own samples, and summary.json has their scores. "
                "To score one file, name it with --set data.test=FILE."
            ) from error
        batches = HeldOut(samples, np.arange(len(samples))).batches(plan.config.eval_batch or plan.config.batch)
        by_site.append(plan.method.evaluate(plan.job, learner, batches, stored.step or 0, None))
    means = {}
    for name in by_site[0]:
        known = [scores[name] for scores in by_site if math.isfinite(scores.get(name, math.nan))]
        means[name] = clamped_mean(known, run.f) if known else math.nan
    return means


def _evaluate_in_parts(learner: Learner, size: int, images: Iterator[Batch]) -> dict[str, float]:
    parts = (zip(batch.inputs.split(size), batch.targets.split(size), strict=True) for batch in images)
    return evaluate(learner, (Batch(*part) for of_one in parts for part in of_one))
