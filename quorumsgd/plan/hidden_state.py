"""Finds state that a job keeps in Python. It may change only some replies, or only later ones, which no trial shows."""

import gc
import pickle
import random
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from torch import nn

from quorumsgd.methods.base import Job
from quorumsgd.plan.auditing import Unrepeatable, loss_on, small_batch
from quorumsgd.plan.model_trial import counters_of
from quorumsgd.streams import user_stream

GENERATORS = {random.Random, np.random.Generator, np.random.RandomState}


def check_no_hidden_state(job: Job) -> None:
    """The state may be harmless, so a job that asks for audits is not put to this test."""
    config, train = job.config, job.data.train
    assert train is not None
    learner = job.initial.copy(job.initial.device)
    generators = [each for each in gc.get_objects() if type(each) in GENERATORS]  # it may be a global of any module
    read = partial(train.batch, np.arange(1), seed=1)
    compute = partial(loss_on, learner, job.initial, small_batch(job))
    with user_stream(0):
        for name, action in ((f"data {config.data.name}", read), (f"model {config.model.name} or its loss", compute)):
            if _changed_by(action, lambda: {"generators": pickle.dumps(generators)}):
                raise Unrepeatable(f"{name} draws from a generator of its own", "draw from torch's")
        for name, module in ((f"model {config.model.name}", learner.model), (f"loss {config.loss.name}", learner.loss)):
            changed = _changed_by(compute, partial(counters_of, module)) if isinstance(module, nn.Module) else []
            if changed:
                raise Unrepeatable(f"{name} changes its attribute {changed[0]} in each pass", "keep that in a buffer")


def _changed_by(action: Callable[[], object], state: Callable[[], Mapping[str, object]]) -> list[str]:
    """The first call does not count, since it may fill a cache or seed a generator."""
    action()
    before = state()
    action()
    return [name for name, value in state().items() if before.get(name, value) != value]
