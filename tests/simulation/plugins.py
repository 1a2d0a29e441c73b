"""A job that is cheap to run and has every kind of state, with a rule that tells what it was given."""

import json
import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import nn

from quorumsgd.aggregators.centered_clipping import CenteredClipping
from quorumsgd.config.load import load_config
from quorumsgd.data.samples import ArraySamples, Data
from quorumsgd.plan.prepare import prepare
from tests.simulation.schedule import DEADLINE, STEPS

WATCHERS = []  # each is called with the rule's seed, its f and the ranks of its rows


@dataclass(frozen=True, kw_only=True)
class WatchedRule(CenteredClipping):
    def __call__(self, rows, f, context):
        for watcher in WATCHERS:
            watcher(context.seed, f, context.ranks.tolist())
        return super().__call__(rows, f, context)


def line():
    return nn.Linear(2, 1)


def points(scale: float = 1, test_sign: int = 1):
    """At a scale of 1e5 the loss of the healthy model is about 1e10. A sign of -1 makes the test loss rise."""
    inputs = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    targets = scale * (inputs @ np.float32([[1], [-2]]) + 1)
    targets[36:] *= test_sign
    return Data(ArraySamples(inputs[:36], targets[:36]), ArraySamples(inputs[36:], targets[36:]), None)


def lottery(outputs, targets):
    """A score on which two models have nothing in common once they differ in one bit."""
    return zlib.crc32(outputs.numpy().tobytes()) / 2**32


def plan_of(keys):
    return _plan(json.dumps(keys, sort_keys=True))


@lru_cache(maxsize=4096)
def _plan(text):
    keys = json.loads(text)
    base = {"steps": STEPS, "deadline": DEADLINE, "patience": 15, "eval_every": 4, "batch": 2, "loss": "mse"}
    base |= {"model": line, "rule": WatchedRule, "optimizer": {"lr": 0.01, "momentum": 0.5}}
    base |= {"device": "cpu", "transport": "inprocess"}
    if keys.get("keep_best") == "lottery":
        base["metrics"] = [lottery]
    if isinstance(keys.get("method", "sgd"), str):  # local_sgd has none
        base["worker_momentum"] = 0.9
    return prepare(load_config(base | keys | {"data": {"name": points, **keys.get("data", {})}}))
