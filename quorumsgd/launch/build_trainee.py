"""Puts together what moves a model on a server: its optimizer, its rule and its momentum."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import FlatOptimizer, OptimizerFactory
from quorumsgd.data.shard import Shard
from quorumsgd.launch.limits import Limits
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Site
from quorumsgd.plan.plan import Plan
from quorumsgd.ps.momenta import Momenta, ServerMomentum
from quorumsgd.ps.reduce import SegmentReducers
from quorumsgd.ps.sizes import Sizes, claimed_sizes
from quorumsgd.ps.state import MethodState
from quorumsgd.ps.trainee import Trainee
from quorumsgd.streams import numpy_stream
from quorumsgd.task import Spec


def build_trainee(plan: Plan, learner: Learner, spec: Spec, optimizer: OptimizerFactory, resumed_at: int) -> Trainee:
    """`learner` and `spec` may have only a shard's columns."""
    config, method_state = plan.config, MethodState()
    streams = {segment: "rule" if segment == ROW else f"rule.{segment}" for segment in spec.segments}
    reducers = SegmentReducers(
        {segment: Reducer(plan.chain, spec.seed, stream) for segment, stream in streams.items()},
        Momenta(config.worker_momentum if config.audits and not config.pools_shards else 0, spec, learner.device),
        learner,
        _trusted_row(plan, learner, method_state),
        plan.model_facts,
        Limits(plan).rule_state_bytes,
        resumed_at,
        _sizes(plan),
    )
    momentum = ServerMomentum(config.worker_momentum if config.pools_shards else 0, spec, learner.device)
    return Trainee(
        learner, FlatOptimizer(learner.model, optimizer, plan.job.schedule), method_state, reducers, momentum
    )


def _sizes(plan: Plan) -> Sizes | None:
    if plan.config.weigh_sites == "equal":
        return None
    if not plan.config.pools_shards:
        return claimed_sizes
    known = np.repeat([float(len(share)) for share in plan.job.shares], plan.method.ranks_per_shard)
    return lambda _: known


def _trusted_row(plan: Plan, learner: Learner, method_state: MethodState) -> Callable[[int], Tensor | None]:
    config, train = plan.config, plan.data.train
    if not plan.chain.root_size:
        return lambda step: None
    assert train is not None
    known = np.setdiff1d(np.arange(len(train)), plan.validation)
    trusted = numpy_stream(config.seed, "root").choice(known, plan.chain.root_size, replace=False)
    shard = Shard(train, trusted, len(trusted), config.seed, config.workers)
    site = Site(plan.job, config.workers, learner.copy(learner.device), shard)
    return lambda step: plan.method.root(site, method_state.draft | learner.snapshot(), step)
