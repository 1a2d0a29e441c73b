"""Builds a server that recomputes, and claims for it to judge, without a run."""

import random

import torch

from quorumsgd import Config
from quorumsgd.compute.rounding import Rounding
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Site
from quorumsgd.plan.prepare import prepare
from quorumsgd.ps.verify.claim import Claim
from quorumsgd.ps.verify.recompute import Recomputer
from quorumsgd.task import Result
from quorumsgd.worker.executor import MethodExecutor

JOB = {"workers": 4, "f": 1, "rule": "median", "audit": 1, "transport": "inprocess"}
UNLIKE = Rounding()
SMOOTH = "tests.defences.claims:smooth"


def smooth():
    """It has no ReLU for a jitter to tip, so the length of a trial does not depend on the secret draws."""
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))


def recomputer(rounding=UNLIKE, tolerance=0.01, secret=0, **keys):
    plan = prepare(Config(**JOB | keys))
    learner = plan.learner.copy(torch.device("cpu"))
    executor = MethodExecutor(plan.method, lambda rank: Site(plan.job, rank, learner, plan.shard(rank)))
    return plan, Recomputer(executor, learner, plan.plain_link, tolerance, rounding, secret=random.Random(secret))


def claim(task, result, worker=0):
    return Claim(worker, task, result, result.tensors[ROW].sub)


def shifted(result, gap=0, **values):
    return Result({**result.tensors, ROW: result.tensors[ROW] + gap}, {**result.values, **values})


def count_computations(server):
    """Return a list that grows with each one."""
    tasks, compute = [], server.result

    def counted(task):
        tasks.append(task)
        return compute(task)

    server.result = counted
    return tasks
