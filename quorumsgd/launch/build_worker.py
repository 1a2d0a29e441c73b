"""Puts a worker together from a plan, the same way for every transport."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial

import torch

from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.attacks.ballot import forged_report
from quorumsgd.compute.rounding import Rounding, RoundingOptions
from quorumsgd.data.loaders import Loaders, default_loaders
from quorumsgd.data.shard import Shard
from quorumsgd.errors import RunError
from quorumsgd.hardware.devices import choose_device, usable_cores
from quorumsgd.link.ef21 import Ef21Service
from quorumsgd.link.piecework import Piecework
from quorumsgd.messages import SCORE
from quorumsgd.methods.base import Site
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.voting import scorer_of
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import Service
from quorumsgd.worker.attacker import Attacker
from quorumsgd.worker.examiner import Examiner, MarksOf
from quorumsgd.worker.executor import MethodExecutor
from quorumsgd.worker.server_vote import ServerVote
from quorumsgd.worker.stages import Momentum, RowStage
from quorumsgd.worker.twin import TwinWorker
from quorumsgd.worker.worker import Worker

CPU = torch.device("cpu")
SHARDS_KEPT = 256  # each with its order of the present epoch


def shard_as_seen_by(plan: Plan, worker: int, number: int) -> Shard:
    """Return a shard's batches as this worker's attack and method have them."""
    shard, campaign = plan.shard(number), plan.campaigns.of(worker)
    shard = plan.method.cut(plan.job, campaign.poisoned(shard) if campaign else shard)
    return shard if shard.clean is None else replace(shard, clean=plan.method.cut(plan.job, shard.clean))


@contextmanager
def open_shard(plan: Plan, rank: int, workers_here: int) -> Iterator[Shard]:
    """Yield a worker's own batches. Loaders fork, so do this before all else."""
    config, shard = plan.config, shard_as_seen_by(plan, rank, rank)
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

    @lru_cache(SHARDS_KEPT)
    def site_of(shard: int) -> Site:
        if shard == site.rank:
            return site
        if not config.pools_shards or not 0 <= shard < config.workers:  # a private shard must stay so
            raise RunError(f"it was asked for share {shard} of the data, which it does not serve")
        return replace(site, rank=shard, shard=shard_as_seen_by(plan, site.rank, shard))

    attacker = None if campaign is None else Attacker(campaign, site.rank, site_of)
    vote = None
    # A stateless worker keeps no momentum for a false model to spoil, and answers each server's own model.
    if config.servers > 1 and not config.has_stateless_workers:
        merge = partial(merge_copies, chain=plan.model_chain, f=config.f_servers)
        vote = ServerVote(config.copies_needed, config.f_servers, config.deadline, merge, clock)
    rounding = Rounding()
    if config.audits:
        rounding = Rounding.of(site.learner, plan.learner, plan.data, config.options(RoundingOptions))
    errands = {}
    if plan.scores_at_sites and not plan.is_plain:
        errands[SCORE] = examiner_of(plan, site.rank, scorer_of(plan.job, site.shard, site.learner, plan.vote_rules))
    return Worker(
        site.rank,
        plan.spec,
        MethodExecutor(plan.method, site_of),
        momentum or momentum_of(plan),
        plan.plain_link,
        site.learner.device,
        config.threads,
        config.has_stateless_workers,
        attacker,
        vote,
        reply_device,
        rounding,
        errands,
        samples=len(site.shard.indices) if config.weigh_sites == "size" else None,
    )


def examiner_of(plan: Plan, rank: int, marks_of: MarksOf) -> Examiner:
    campaign, rules = plan.campaigns.of(rank), plan.vote_rules
    if campaign is None or rules is None:
        return Examiner(marks_of, rules)
    return Examiner(marks_of, rules, partial(forged_report, campaign, rules))


def momentum_of(plan: Plan) -> Momentum:
    return Momentum(0 if plan.config.has_stateless_workers else plan.config.worker_momentum)  # or the server keeps it


def as_service(plan: Plan, worker: Worker, plain: Worker | None = None) -> Service:
    """`plain` is the same site's worker for the plain model of a vote."""
    service: Service = worker if plain is None else TwinWorker(worker, plain)
    if plan.config.transport != "inprocess" and plan.config.servers == 1:
        service = Piecework(service, worker.rank, plan.spec)
    return Ef21Service(service, plan.spec, plan.codec, worker.reply_device) if plan.codec else service
