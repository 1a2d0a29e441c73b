"""Puts a server or a worker together from a plan. Every transport runs these same two."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.attacks.base import Attack
from quorumsgd.config.consistency import copies_needed
from quorumsgd.data.samples import in_order
from quorumsgd.devices import choose_device
from quorumsgd.errors import QuorumError, RunError, cause
from quorumsgd.messages import Tensors
from quorumsgd.methods.base import Site
from quorumsgd.methods.learner import Learner
from quorumsgd.metrics import JsonLines, MetricsLog, Progress
from quorumsgd.optim.optimizer import FlatOptimizer
from quorumsgd.ps.journal import Journal
from quorumsgd.ps.replicas import Replicas
from quorumsgd.ps.roster import Roster
from quorumsgd.ps.rounds import Rounds
from quorumsgd.ps.server import Server
from quorumsgd.ps.shelf import Shelf
from quorumsgd.ps.worker_states import WorkerStates
from quorumsgd.runtime.folder import Start, provenance
from quorumsgd.runtime.plan import Plan
from quorumsgd.runtime.relay import Relay
from quorumsgd.streams import derive_seed, numpy_stream, torch_stream
from quorumsgd.transport.base import StopRequest, Transport
from quorumsgd.worker.ballots import Ballots
from quorumsgd.worker.worker import Worker

log = logging.getLogger("quorumsgd")


@dataclass(frozen=True)
class Wiring:
    """A server's connections."""

    workers: Transport
    stop: StopRequest
    servers: Transport | None = None
    shelf: Shelf | None = None


def new_shelf(plan: Plan) -> Shelf:
    return Shelf(plan.config.deadline / 2)


def build_worker(plan: Plan, rank: int, learner: Learner | None = None) -> Worker:
    config = plan.config
    attack = plan.attack if rank < plan.setting.attackers else Attack()
    learner = learner or plan.learner.copy(choose_device(config.device, rank))
    site = Site(learner, attack.poison(plan.shard(rank), plan.setting), config.accumulate)
    # Half the deadline is left for computing.
    ballots = Ballots(copies_needed(config), config.deadline / 2, _merger(plan)) if config.servers > 1 else None
    return Worker(config, rank, plan.method, site, attack, plan.setting, ballots)


def run_server(plan: Plan, rank: int, start: Start, wiring: Wiring, progress: Progress) -> None:
    finished = False
    try:
        with closing(JsonLines(start.folder / "events.jsonl")) as events:
            _build_server(plan, rank, start, wiring, progress, events).run(start.checkpoint)
        finished = True
    except QuorumError:
        raise
    except Exception as error:  # most often the user's model in evaluation, an optimizer's option, or memory
        log.debug(f"server {rank} failed", exc_info=True)
        raise RunError(f"server {rank} failed with {cause(error)}\nMend that, then add --resume.") from error
    finally:
        if wiring.shelf is not None:
            wiring.shelf.close()
        for transport in filter(None, (wiring.workers, wiring.servers)):
            transport.close(finished)


def _build_server(plan: Plan, rank: int, start: Start, wiring: Wiring, progress: Progress, events: JsonLines) -> Server:
    config, transport = plan.config, wiring.workers
    learner = plan.learner.copy(choose_device(config.device, rank))
    if plan.setting.attackers and plan.attack.knows_honest:
        same_for_all = plan.attack.same_for_all(plan.setting)
        transport = Relay(transport, plan.setting.attackers, same_for_all, learner.size, lambda: rounds.rule_state)
    optimizer = FlatOptimizer(learner.parameters, plan.optimizer, plan.schedule)
    rounds: Rounds = Rounds(
        config, learner, optimizer, plan.chain, transport, Roster(config.workers, events), wiring.stop
    )
    if plan.chain.root_size:
        rounds.root_gradient = _root_gradient(plan, learner)
    if rank >= config.servers - config.f_servers:
        rounds.served = partial(_attacked, plan, rank)
    if config.prometheus is not None:
        from quorumsgd.ps.prometheus import Exporter

        progress = Exporter(config.prometheus.host, config.prometheus.port + rank, rounds.roster, progress)
    metrics = MetricsLog(start.folder, start.checkpoint.step if start.checkpoint else 0, config.tensorboard)
    has_own_plan = config.transport == "rpc" and learner.device == plan.learner.device  # which then saves a copy
    evaluator = plan.learner if has_own_plan else learner.copy(learner.device)
    journal = Journal(metrics, partial(_evaluate, plan, evaluator), progress, config.threads)
    states = WorkerStates(
        transport, config.workers, (2 + plan.attack.state_rows) * learner.size * learner.dtype.itemsize
    )
    replicas = None
    if wiring.servers is not None and wiring.shelf is not None:
        replicas = Replicas(config, rank, wiring.servers, wiring.shelf, _merger(plan), wiring.stop)
    return Server(
        config,
        start.folder,
        plan.method,
        rounds,
        journal,
        states,
        progress,
        provenance(plan),
        plan.data.preprocessing(),
        replicas,
    )


def _merger(plan: Plan) -> Callable[[Sequence[Tensors]], Tensors]:
    return partial(merge_copies, chain=plan.model_chain, f=plan.config.f_servers)


def _evaluate(plan: Plan, learner: Learner, snapshot: dict[str, Tensor]) -> dict[str, float]:
    learner.load(snapshot)
    snapshot.clear()  # frees it while the evaluation lasts
    return learner.evaluate(in_order(plan.data.test)) | plan.attack.measure(learner.evaluate, plan.setting)


def _root_gradient(plan: Plan, learner: Learner) -> Callable[[int], Tensor]:
    seed, train = plan.config.seed, plan.data.train
    assert train is not None
    trusted = numpy_stream(seed, "root").choice(len(train), plan.chain.root_size, replace=False)

    def gradient(step: int) -> Tensor:
        stream = derive_seed(seed, "root", 0, step)
        return learner.gradient([train.batch(trusted, stream)], stream)[0]

    return gradient


def _attacked(plan: Plan, rank: int, tensors: Tensors, step: int) -> Tensors:
    generator = torch_stream(plan.config.seed, "server_attack", rank, step)
    return {**tensors, "parameters": plan.server_attack(model=tensors["parameters"], generator=generator)}
