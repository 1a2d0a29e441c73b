"""Puts a worker together from a plan, the same way for every transport."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch

from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.data.loaders import Loaders, default_loaders
from quorumsgd.data.shard import Shard
from quorumsgd.hardware.devices import choose_device, usable_cores
from quorumsgd.link.ef21 import Ef21Service
from quorumsgd.methods.base import Site
from quorumsgd.plan.prepare import Plan
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import Service
from quorumsgd.worker.attacker import Attacker
from quorumsgd.worker.executor import MethodExecutor
from quorumsgd.worker.server_vote import ServerVote
from quorumsgd.worker.stages import Momentum, RowStage
from quorumsgd.worker.worker import Worker

CPU = torch.device("cpu")


@contextmanager
def open_shard(plan: Plan, rank: int, workers_here: int) -> Iterator[Shard]:
    """Yield a worker's batches as its attack and method have them. Loaders fork, so do this before all else."""
    config, shard, campaign = plan.config, plan.shard(rank), plan.campaigns.of(rank)
    shard = plan.method.cut(plan.job, campaign.poisoned(shard) if campaign else shard)
    if shard.clean is not None:
        shard = replace(shard, clean=plan.method.cut(plan.job, shard.clean))
    processes = config.loaders
    if processes is None:
        processes = default_loaders(shard.samples, choose_device(config.device), len(usable_cores()) // workers_here)
    if not processes:
        yield shard
        return
    with closing(
        Loaders(shard, processes, config.threads, config.accumulate, config.deadline + config.patience)
    ) as loaders:
        yield replace(shard, loaded_ahead=loaders.batch)


def build_worker(
    plan: Plan, site: Site, clock: Clock, reply_device: torch.device = CPU, momentum: RowStage | None = None
) -> Worker:
    config, campaign = plan.config, plan.campaigns.of(site.rank)
    attacker = vote = None
    if campaign is not None:
        attacker = Attacker(campaign, replace(site, shard=site.shard.clean or site.shard))
    # An audited worker keeps no momentum for a false model to spoil, and owes each server a reply to that server's own.
    if config.servers > 1 and not config.audit:
        merge = partial(merge_copies, chain=plan.model_chain, f=config.f_servers)
        vote = ServerVote(config.copies_needed, config.f_servers, config.deadline, merge, clock)
    return Worker(
        site.rank,
        plan.spec,
        MethodExecutor(plan.method, {site.rank: site}.__getitem__),
        momentum or momentum_of(plan),
        plan.plain_link,
        site.learner.device,
        config.threads,
        config.audit is not None,
        attacker,
        vote,
        reply_device,
    )


def momentum_of(plan: Plan) -> Momentum:
    return Momentum(0 if plan.config.audit else plan.config.worker_momentum)  # an auditing server keeps the momenta


def as_service(plan: Plan, worker: Worker) -> Service:
    return Ef21Service(worker, plan.spec, plan.codec, worker.reply_device) if plan.codec else worker
