"""The standard test with `median` under `sign_flip` as hand-written matrix products: a floor for a step's time."""

import time

import numpy as np
import torch

from quorumsgd.aggregators.rows import Rows
from quorumsgd.plan.plan import Plan


@torch.no_grad()
def bare_loop(plan: Plan, ready_tensors: bool) -> tuple[float, float]:
    """Return the seconds and the test accuracy. The median is our own kernel.

    Without `ready_tensors` it normalises each batch's bytes, as a run does.
    """
    config, train = plan.config, plan.data.train
    n, batch, beta = config.workers, config.batch, config.worker_momentum
    images, labels = train.batch(np.arange(len(train)))
    stored, pixels = train.stored(np.arange(len(train))), train.pixels
    images, shards = (images if ready_tensors else stored).flatten(1), [plan.shard(rank) for rank in range(n)]
    draws = [np.concatenate([shard.batch_indices(step) for shard in shards]) for step in range(config.steps)]
    point, shapes = plan.learner.snapshot()["parameters"], [each.shape for each in plan.learner.parameters]
    sizes = [shape.numel() for shape in shapes]
    w1, b1, w2, b2 = (part.view(shape) for part, shape in zip(point.split(sizes), shapes, strict=True))
    momenta, signs = torch.zeros(n, len(point)), torch.ones(n, 1).index_fill(0, torch.arange(config.attackers), -1)
    rate = config.optimizer.options["lr"]

    started = time.perf_counter()
    for step, drawn in enumerate(map(torch.from_numpy, draws)):
        inputs = images.index_select(0, drawn)
        if not ready_tensors:
            inputs = inputs.float().div_(pixels.full).sub_(pixels.mean[0]).div_(pixels.std[0])
        hidden = torch.addmm(b1, inputs, w1.T).relu_()
        errors = torch.addmm(b2, hidden, w2.T).softmax(dim=1)
        errors[torch.arange(len(drawn)), labels[drawn]] -= 1
        errors /= batch
        back = (errors @ w2).mul_(hidden > 0)
        inputs, hidden, errors, back = (each.view(n, batch, -1) for each in (inputs, hidden, errors, back))
        parts = [(back.mT @ inputs).flatten(1), back.sum(dim=1), (errors.mT @ hidden).flatten(1), errors.sum(dim=1)]
        momenta.lerp_(torch.cat(parts, dim=1), 1 - beta)
        point.sub_(Rows.of(momenta * signs, checked=True).median(), alpha=rate * plan.job.schedule(step))
    seconds = time.perf_counter() - started

    images, labels = plan.data.test.batch(np.arange(len(plan.data.test)))
    guesses = ((images.flatten(1) @ w1.T + b1).relu() @ w2.T + b2).argmax(dim=1)
    return seconds, (guesses == labels).float().mean().item()
