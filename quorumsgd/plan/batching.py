"""`batched: true`: all workers' gradients in one call, for a model that gives the same gradients that way."""

import numpy as np
from torch import optim

from quorumsgd.compute.fleet import Fleet
from quorumsgd.compute.learner import Learner
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError, cause
from quorumsgd.methods.base import Job, Method, Site

TOLERANCE = 1e-2  # rounding can tip a ReLU or a maximum, and a wrong random draw does far more
ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad)
ELEMENTWISE += (optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD)  # type: ignore[assignment]


def check_batched(job: Job, method: Method, learner: Learner) -> None:
    """Try two workers both ways, on the learner's device."""
    config, samples = job.config, job.data.test
    if method.workers_optimize and (config.clip_grad_norm or type(job.optimizer(learner.model)) not in ELEMENTWISE):
        whole = "clip_grad_norm" if config.clip_grad_norm else f"optimizer {config.optimizer.name}"
        raise InputError(
            f"batched is true, but {whole} may look at a whole tensor, which would then hold all workers' numbers. "
            "Set batched to false."
        )
    model = job.initial.snapshot()
    shards = [Shard(samples, np.arange(len(samples)), min(config.batch, 8), config.seed, rank) for rank in range(2)]
    sites = [Site(job, rank, learner, shard) for rank, shard in enumerate(shards)]
    refusal = f"batched is true, but model {config.model.name}"
    try:
        fleet = Fleet(learner, shards)
        together = [fleet.gradient(site.rank, model, 1).row for site in sites]
    except Exception as error:
        raise InputError(f"{refusal} does not run under vmap: {cause(error)[:300]}\nSet batched to false.") from error
    for site, row in zip(sites, together, strict=True):
        alone = site.gradient(model, 1).row
        if not (row - alone).norm() <= TOLERANCE * alone.norm():
            raise InputError(
                f"{refusal} gives other gradients under vmap, most likely from random draws other than dropout's.\n"
                "Set batched to false."
            )
