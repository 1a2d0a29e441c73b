"""Puts a server together from a plan, the same way for every transport, and runs it."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quorumsgd.attacks.campaign import Aftermath
from quorumsgd.attacks.relay import Relay
from quorumsgd.attacks.server_attacks import forged_models
from quorumsgd.attacks.watch import AttackWatch
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.data.shard import Shard
from quorumsgd.errors import QuorumError, Restartable, RunError, cause
from quorumsgd.hardware.gpus import first_line, is_fatal, use_device
from quorumsgd.launch.limits import Limits
from quorumsgd.launch.scores import scores_of
from quorumsgd.launch.verdict import judge_model
from quorumsgd.methods.base import Site
from quorumsgd.plan.callbacks import build_callback
from quorumsgd.plan.prepare import Plan
from quorumsgd.plan.same_job import provenance
from quorumsgd.plan.trial import learner_on
from quorumsgd.ps.audit import Auditor
from quorumsgd.ps.collect import Collector, StallCheck
from quorumsgd.ps.compression import Compression
from quorumsgd.ps.divergence import DivergenceCheck
from quorumsgd.ps.estimates import Estimates
from quorumsgd.ps.launcher import Launcher
from quorumsgd.ps.matrices import ReplyMatrices
from quorumsgd.ps.membership import Membership
from quorumsgd.ps.momenta import Momenta
from quorumsgd.ps.oversight import Oversight
from quorumsgd.ps.recompute import Recomputer
from quorumsgd.ps.replicas.agreement import Replicas
from quorumsgd.ps.replicas.history import History
from quorumsgd.ps.replicas.published_states import PublishedStates
from quorumsgd.ps.reply_checks import absurd_loss
from quorumsgd.ps.round import Rounds, Serve
from quorumsgd.ps.rule import ServersRule
from quorumsgd.ps.saving import Saver
from quorumsgd.ps.server import Server
from quorumsgd.ps.state import ServerState
from quorumsgd.ps.worker_states import WorkerStates
from quorumsgd.record.best import Best
from quorumsgd.record.callbacks import Callback, Callbacks
from quorumsgd.record.evaluation import Recorder, background_thread
from quorumsgd.record.json_lines import METRICS, JsonLinesFiles, read_lines
from quorumsgd.record.releases import Releases
from quorumsgd.record.resume import Start
from quorumsgd.streams import numpy_stream
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import StopRequest, Transport
from quorumsgd.transport.caller import Ask, Caller

log = logging.getLogger("quorumsgd")

DEADLINES_TO_LINGER = 3  # a server that lags may be in a round, and then in a checkpoint, before it asks


@dataclass(frozen=True)
class Wiring:
    """What a server gets from the process that it runs in."""

    device: torch.device
    stop: StopRequest
    display: Callback
    workers: Transport
    servers: Transport | None = None
    published: PublishedStates | None = None
    background: Callable[[int], Executor] = background_thread
    launcher: Launcher = Launcher()  # what is known of the workers' processes


def new_published_states(plan: Plan, start: Start, clock: Clock) -> PublishedStates:
    return PublishedStates(plan.config.deadline / 2, History(read_lines(start.folder / METRICS)), clock)


def run_server(plan: Plan, rank: int, start: Start, wiring: Wiring) -> None:
    finished = False
    try:
        with ExitStack() as cleanup:
            _build_server(plan, rank, start, wiring, cleanup).run()
        finished = True
    except QuorumError:
        raise
    except Exception as error:  # most often the user's model in evaluation, an optimizer's option, or memory
        log.debug(f"server {rank} failed", exc_info=True)
        if is_fatal(error, wiring.device):
            advice = "Add --resume to go on."
            raise Restartable(f"server {rank} has lost its GPU to {first_line(error)}\n{advice}") from error
        raise RunError(f"server {rank} failed with {cause(error)}\nMend that, then add --resume.") from error
    finally:
        if wiring.published is not None:
            wiring.published.close()
        for transport in filter(None, (wiring.workers, wiring.servers)):
            transport.close(finished)
    if wiring.published is not None and wiring.servers is not None and not wiring.servers.is_static:
        wiring.published.linger(DEADLINES_TO_LINGER * plan.config.deadline)


def _build_server(plan: Plan, rank: int, start: Start, wiring: Wiring, cleanup: ExitStack) -> Server:
    config, stop, forms = plan.config, wiring.stop, plan.method.forms(plan.job)
    learner = learner_on(plan, wiring.device)
    if plan.method.is_private:  # a worker in this process may write to a frozen parameter
        learner = learner.copy(learner.device, may_share=False)
    momenta = Momenta(config.worker_momentum if config.audit else 0, config.workers, forms.values(), learner)
    optimizer = FlatOptimizer(learner.model, plan.job.optimizer, plan.job.schedule)
    estimates = Estimates(config.workers, forms if plan.codec else {}, learner)
    state = ServerState(learner, optimizer, forms.values(), momenta, estimates)
    serve = _serve(plan, rank)

    followers: list[Callback] = []
    callbacks = Callbacks(followers)
    closing = cleanup.enter_context(ExitStack())  # after all are told of the end, so that their waits overlap
    cleanup.callback(callbacks.ended)
    membership = Membership(config, callbacks, start.bans)
    followers.extend(_followers(plan, rank, start.folder, wiring, membership))
    evaluator = _evaluator(plan, learner)
    best = plan.goal and Best(plan.goal, evaluator, start.folder)
    followers.extend([best] if best else [])
    for plugin in config.callbacks if rank == 0 else ():
        callback = build_callback(config, plugin, start.folder)
        closing.callback(callback.close)
        followers.append(callback)
    recorder = Recorder(partial(_evaluate, plan, evaluator, start.folder), callbacks, wiring.background(config.threads))
    cleanup.callback(recorder.close)

    replicas, stall_checks = None, list[StallCheck]()
    if wiring.servers is not None and wiring.published is not None:
        to_servers = Caller(wiring.servers, config.deadline / 2, stop)
        replicas = Replicas(config, rank, to_servers, wiring.published, state, plan.model_chain, serve, stop)
        stall_checks.append(replicas.check_in_step)
    own_loss = partial(_own_loss, plan, learner, evaluator, recorder)
    divergence = DivergenceCheck(config.rule_f, learner, own_loss, absurd_loss(config))
    stall_checks.append(divergence.at_stall)

    caller = Caller(wiring.workers, config.deadline, stop, config.grace)
    limits = Limits(plan)
    worker_states = WorkerStates(caller, config.workers, limits.worker_state_bytes)
    only_asked = plan.method.draws_workers(config.workers) and not plan.codec
    matrices = ReplyMatrices(forms, config.workers, learner.dtype, learner.device, only_asked)
    ask, compression = _asking(plan, caller, state, estimates, matrices)
    oversight = Oversight(start.folder, config.workers, caller, membership)
    cleanup.callback(oversight.status.remove)
    collector = Collector(
        config,
        forms,
        plan.chain,
        matrices,
        caller,
        ask,
        membership,
        worker_states,
        stall_checks,
        stop,
        _auditor(plan, learner, membership, start.folder, wiring, cleanup),
        oversight,
        compression,
        wiring.launcher,
    )
    resumed_at = max((each.step for each in start.checkpoints), default=0)
    rule = ServersRule(
        plan.job, state, _trusted_row(plan, learner), plan.model_facts, limits.rule_state_bytes, resumed_at
    )
    releases = Releases(start.folder, resumed_at) if plan.method.is_private else None
    rounds = Rounds(plan.job, plan.method, state, collector, membership, rule, plan.campaigns, serve, releases)
    saver = Saver(
        start.folder, config.f, provenance(plan), state, worker_states, caller, membership, recorder, stop, best
    )
    notes = {"preprocessing": plan.data.preprocessing(), **plan.method.notes(plan.job)}
    return Server(
        config,
        start,
        state,
        rounds,
        collector,
        membership,
        worker_states,
        saver,
        recorder,
        callbacks,
        divergence,
        replicas,
        stop,
        best,
        notes,
        partial(judge_model, plan, evaluator),
    )


def _followers(plan: Plan, rank: int, folder: Path, wiring: Wiring, membership: Membership) -> Iterator[Callback]:
    config = plan.config
    yield JsonLinesFiles(folder)
    if wiring.published is not None:
        yield wiring.published.history
    if config.tensorboard:
        from quorumsgd.record.tensorboard import TensorBoard

        yield TensorBoard(folder)
    if config.prometheus is not None:
        from quorumsgd.record.prometheus import Prometheus

        yield Prometheus(config.prometheus.host, config.prometheus.port + rank, membership.summary)
    if plan.campaigns.stops:
        yield Aftermath(plan.campaigns.stops)
    yield wiring.display


def _auditor(
    plan: Plan, learner: Learner, membership: Membership, folder: Path, wiring: Wiring, cleanup: ExitStack
) -> Auditor | None:
    config = plan.config
    if config.audit is None:
        return None
    own = learner.copy(learner.device)

    @cache
    def site_of(rank: int) -> Site:
        return Site(plan.job, rank, own, plan.method.cut(plan.job, plan.shard(rank)))

    recomputer = Recomputer(plan.method, site_of, config.audit.tolerance)
    thread = None if wiring.workers.is_static else cleanup.enter_context(wiring.background(config.threads))
    return Auditor(config.audit.replies, config.f, recomputer, membership, folder, thread)


def _asking(
    plan: Plan, caller: Caller, state: ServerState, estimates: Estimates, matrices: ReplyMatrices
) -> tuple[Ask, Compression | None]:
    """Return the server's way of asking, with what the codec and the config's attackers need of it."""
    attackers = plan.config.attackers
    forgers = {rank for campaign in plan.campaigns if campaign.attack.knows_honest for rank in campaign.ranks}
    ask: Ask = AttackWatch(caller, attackers).ask if attackers else caller.ask
    compression = Compression(plan.codec, estimates, matrices, caller, ask, forgers) if plan.codec else None
    ask = compression.ask if compression else ask
    if forgers:
        ask = Relay(ask, plan.campaigns, matrices.forms, state.rules).ask
        ask = compression.after_relay(ask) if compression else ask
    return ask, compression


def _serve(plan: Plan, rank: int) -> Serve:
    if rank < plan.config.servers - plan.config.f_servers:
        return lambda tensors, step: tensors
    return partial(forged_models, plan.server_attack, plan.config.seed, rank)


def _evaluator(plan: Plan, learner: Learner) -> Learner:
    """A server with a process of its own has the plan to itself, which saves a copy of the model."""
    has_own_plan = plan.config.transport != "inprocess" and learner.device == plan.learner.device
    return plan.learner if has_own_plan else learner.copy(learner.device)


def _evaluate(plan: Plan, learner: Learner, folder: Path, step: int, snapshot: dict[str, Tensor]) -> dict[str, float]:
    use_device(learner.device)  # it runs on a thread of its own
    learner.load(snapshot)
    snapshot.clear()  # frees it while the evaluation lasts
    return scores_of(plan, learner, step, folder if step else None)


def _own_loss(plan: Plan, learner: Learner, evaluator: Learner, recorder: Recorder, done: int) -> float:
    """Without test data, a batch of the training data shows whether the model has overflowed."""
    scores = recorder.scores(done, learner.snapshot)
    if not plan.data.has_test:
        scores = plan.method.evaluate(plan.job, evaluator, iter([plan.data.trial_batch(plan.config.batch)]), done, None)
    return scores.get(plan.method.loss_score, 0.0)


def _trusted_row(plan: Plan, learner: Learner) -> Callable[[int], Tensor | None]:
    config, train = plan.config, plan.data.train
    if not plan.chain.root_size:
        return lambda step: None
    assert train is not None
    known = np.setdiff1d(np.arange(len(train)), plan.validation)
    trusted = numpy_stream(config.seed, "root").choice(known, plan.chain.root_size, replace=False)
    shard = Shard(train, trusted, len(trusted), config.seed, config.workers)
    site = Site(plan.job, config.workers, learner.copy(learner.device), shard)
    return lambda step: plan.method.root(site, learner.snapshot(), step)
