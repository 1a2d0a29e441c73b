"""Puts a server together from a plan, the same way for every transport, and runs it."""

import logging
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from quorumsgd.attacks.campaign import Aftermath
from quorumsgd.attacks.link import AttackedLink
from quorumsgd.attacks.server_attacks import forged_models
from quorumsgd.compute.fleet import Fleet
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.rounding import Rounding, RoundingOptions
from quorumsgd.errors import QuorumError, Restartable, RunError, cause
from quorumsgd.hardware.gpus import first_line, is_fatal
from quorumsgd.launch.build_rounds import Rounds, rounds_in_pieces, whole_rounds
from quorumsgd.launch.build_vote import add_plain_model, build_panel
from quorumsgd.launch.evaluator import Evaluator
from quorumsgd.launch.limits import Limits
from quorumsgd.messages import Tensors
from quorumsgd.methods.base import PrivateMethod, Site
from quorumsgd.plan.callbacks import build_callback
from quorumsgd.plan.defence import defence_name, differences_are_suspect
from quorumsgd.plan.model_card import write_card
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.same_job import provenance
from quorumsgd.plan.sharding import travels_in_pieces
from quorumsgd.plan.trial import learner_on
from quorumsgd.ps.collect import Collector, StallCheck
from quorumsgd.ps.divergence import DivergenceCheck
from quorumsgd.ps.events import EventLog
from quorumsgd.ps.hand_over import HandOver
from quorumsgd.ps.launcher import Launcher
from quorumsgd.ps.panel import Panel
from quorumsgd.ps.poll import Poll
from quorumsgd.ps.pool import PoolCollector
from quorumsgd.ps.quorum import QuorumCollector
from quorumsgd.ps.replicas.agreement import Replicas
from quorumsgd.ps.replicas.history import History
from quorumsgd.ps.replicas.peers import Peers, ReplicaOptions
from quorumsgd.ps.replicas.published_states import PublishedStates
from quorumsgd.ps.replicas.stop_vote import rounds_in_a_vote
from quorumsgd.ps.reply_checks import ResultChecks, absurd_loss
from quorumsgd.ps.rollback import UndoPoints
from quorumsgd.ps.roster import QuorumOptions, Roster
from quorumsgd.ps.round import Annotation
from quorumsgd.ps.saving import Saver
from quorumsgd.ps.server import Server, ServerOptions
from quorumsgd.ps.shards.desk import Desk
from quorumsgd.ps.stalls import StallReporter
from quorumsgd.ps.state import SavedState, ServerState
from quorumsgd.ps.tallies import Tallies
from quorumsgd.ps.traffic import Traffic
from quorumsgd.ps.verify.audit import Auditor
from quorumsgd.ps.verify.backlog import Backlog
from quorumsgd.ps.verify.base import Verifier
from quorumsgd.ps.verify.recompute import Recomputer
from quorumsgd.ps.verify.spot_checks import SpotChecks
from quorumsgd.ps.waiting import Timeouts, Waiting
from quorumsgd.ps.waves import Waves
from quorumsgd.ps.worker_states import WorkerStates
from quorumsgd.record.best import Best
from quorumsgd.record.callbacks import Callback, Callbacks
from quorumsgd.record.evaluation import Recorder, background_thread
from quorumsgd.record.json_lines import METRICS, JsonLinesFiles, read_lines
from quorumsgd.record.releases import Releases
from quorumsgd.record.resume import Start
from quorumsgd.record.status import StatusFile
from quorumsgd.system.clock import Clock
from quorumsgd.system.threads import SameThread
from quorumsgd.transport.base import StopRequest, Transport
from quorumsgd.transport.caller import Caller
from quorumsgd.worker.executor import MethodExecutor

log = logging.getLogger("quorumsgd")

DEADLINES_TO_LINGER = 3  # a server that lags may be in a round, and then in a checkpoint, before it asks


def new_published_states(plan: Plan, start: Start, clock: Clock) -> PublishedStates:
    return PublishedStates(plan.config.deadline / 2, History(read_lines(start.folder / METRICS)), clock)


@dataclass(frozen=True)
class ServerSetup:
    """A plan, and what one of its servers gets from the process that it runs in."""

    plan: Plan
    rank: int
    start: Start
    device: torch.device
    stop: StopRequest
    display: Callback
    workers: Transport
    servers: Transport | None = None  # its replicas, or the other shards
    published: PublishedStates | None = None
    desk: Desk | None = None  # where the other shards reach this one
    background: Callable[[int], futures.Executor] = background_thread
    launcher: Launcher = Launcher()  # what is known of the workers' processes
    fleet: Fleet | None = None  # of batched workers
    hands_over: bool = False  # whether the workers get the final model, as those of a cluster do

    def run(self) -> None:
        finished = False
        try:
            write_card(self.plan, self.start.folder)
            with ExitStack() as cleanup:
                self._server(cleanup).run()
            finished = True
        except QuorumError:
            raise
        except Exception as error:  # most often the user's model in evaluation, an optimizer's option, or memory
            log.debug(f"server {self.rank} failed", exc_info=True)
            if is_fatal(error, self.device):
                advice = "Add --resume to go on."
                raise Restartable(f"server {self.rank} has lost its GPU to {first_line(error)}\n{advice}") from error
            raise RunError(f"server {self.rank} failed with {cause(error)}\nMend that, then add --resume.") from error
        finally:
            if self.published is not None:
                self.published.close()
            for transport in filter(None, (self.workers, self.servers)):
                transport.close(finished)
        if self.published is not None and self.servers is not None and not self.servers.is_static:
            config = self.plan.config
            self.published.linger(DEADLINES_TO_LINGER * config.deadline, extensions=rounds_in_a_vote(config.f_servers))

    def _server(self, cleanup: ExitStack) -> Server:
        plan, config, folder, stop = self.plan, self.plan.config, self.start.folder, self.stop
        learner = learner_on(plan, self.device)
        if isinstance(plan.method, PrivateMethod):  # a worker in this process may write to a frozen parameter
            learner = learner.copy(learner.device, may_share=False)

        # Who is in, and who follows the run.
        followers: list[Callback] = []
        callbacks = Callbacks(followers)
        closing = cleanup.enter_context(ExitStack())  # after all are told of the end, so that their waits overlap
        cleanup.callback(callbacks.ended)
        caller = Caller(self.workers, config.deadline, stop, config.grace)
        events = EventLog(callbacks, config.grace is not None, config.pools_shards)
        roster = Roster(config.options(QuorumOptions), plan.chain, caller, events, folder, dict(self.start.bans))
        tallies = Tallies(config.workers, events, roster.banned, differences_are_suspect(plan.job))
        evaluator = Evaluator(plan, learner, folder)
        best = plan.goal and Best(plan.goal, evaluator.learner, folder)
        followers.extend(self._followers(tallies, best, closing))
        if self.hands_over:
            followers.append(HandOver(Poll(roster, config.options(Timeouts)), learner, folder, self.start.step))
        recorder = Recorder(evaluator.scores, callbacks, self.background(config.threads))
        cleanup.callback(recorder.close)

        # The models, and how they and the rows travel.
        checks = ResultChecks(plan.plain_link.row_dtype, learner.dtype, absurd_loss(config.scale_targets))
        stalls = StallReporter(roster, config.options(Timeouts), StatusFile(folder), config.pools_shards)
        cleanup.callback(stalls.status.remove)
        waves = Waves(roster, checks, stalls.timeouts, Traffic())
        rounds = self._rounds(learner, waves, stalls.status)
        link, state, trainee = rounds.link, rounds.state, rounds.trainees[0]
        if config.attackers or self._is_byzantine:
            link = AttackedLink(link, plan.spec, caller, plan.campaigns, trainee.reducers.by_segment, self._serve)

        # The round.
        panel: Panel
        own_loss = partial(evaluator.own_loss, recorder, lambda: panel.snapshot())
        divergence = DivergenceCheck(config.rule_f, learner, own_loss, checks.absurd_loss)
        replicas = self._replicas(state, best)
        stall_checks: list[StallCheck] = [replicas.check_in_step] if replicas else []
        stall_checks.append(divergence.at_stall)
        verifier = self._verifier(learner, waves, cleanup)
        waiting = Waiting(stalls.timeouts, caller, self.launcher, stop)
        ends = roster, link, rounds.intake, caller, checks, verifier, rounds.matrices
        common = *ends, tallies, waves.traffic, waiting, stalls, stall_checks, stop
        collector: Collector
        if config.pools_shards:
            worker_states, collector = None, PoolCollector(*common, waves)
        else:
            worker_states = WorkerStates(caller, config.workers, Limits(plan).worker_state_bytes)
            collector = QuorumCollector(*common, worker_states)
        releases = Releases(folder, self.start.step) if isinstance(plan.method, PrivateMethod) else None
        judge = None if config.pools_shards and config.audits else tallies
        round_ = rounds.kinds[0](
            plan.job, plan.method, trainee, collector, judge, list(self._annotations(roster)), releases
        )
        plain = None if plan.plain is None else add_plain_model(plan.plain, round_, rounds.trainees[1], rounds.kinds[1])
        panel = build_panel(plan, round_, plain, folder)
        saver = Saver(
            folder, provenance(plan), state, worker_states, verifier, roster, tallies, recorder, stop, best, panel
        )
        undo_points = UndoPoints(saver) if self._can_undo else None
        notes = partial(self._notes, evaluator, releases)
        options = config.options(ServerOptions)
        return Server(
            options, self.start, round_, saver, recorder, callbacks, divergence, replicas, undo_points, stop, notes
        )

    def _followers(self, tallies: Tallies, best: Best | None, closing: ExitStack) -> Iterator[Callback]:
        config, folder = self.plan.config, self.start.folder
        yield JsonLinesFiles(folder)
        if self.published is not None:
            yield self.published.history
        if config.tensorboard:
            from quorumsgd.record.tensorboard import TensorBoard

            yield TensorBoard(folder)
        if config.prometheus is not None:
            from quorumsgd.record.prometheus import Prometheus

            yield Prometheus(config.prometheus.host, config.prometheus.port + self.rank, tallies.summary)
        if self.plan.campaigns.stops:
            yield Aftermath(self.plan.campaigns.stops)
        yield self.display
        if best is not None:
            yield best
        for plugin in config.callbacks if self.rank == 0 else ():
            callback = build_callback(config, plugin, folder)
            closing.callback(callback.close)
            yield callback

    def _rounds(self, learner: Learner, waves: Waves, status: StatusFile) -> Rounds:
        plan, config = self.plan, self.plan.config
        learners = [learner] if plan.plain is None else [learner, learner.copy(learner.device)]
        if not self._travels_in_pieces:
            return whole_rounds(plan, learners, self.start, waves.roster.caller)
        # A signal must not cut an order short, so the shards' caller never hears of one.
        shards = None if self.servers is None else Caller(self.servers, config.deadline, StopRequest())
        return rounds_in_pieces(plan, learners, self.start, waves, shards, self.desk or Desk(1, plan.spec), status)

    @property
    def _travels_in_pieces(self) -> bool:
        return travels_in_pieces(self.plan.job, self.plan.method, self.plan.campaigns)

    def _verifier(self, learner: Learner, waves: Waves, cleanup: ExitStack) -> Verifier:
        plan, config, audit = self.plan, self.plan.config, self.plan.config.audits
        if audit is None:
            return Verifier()
        own, fleet = learner.copy(learner.device), self.fleet if config.pools_shards else None

        @cache
        def site_of(shard: int) -> Site:
            return Site(plan.job, shard, own, plan.method.cut(plan.job, plan.shard(shard)), fleet)

        rounding = Rounding.of(own, plan.learner, plan.data, config.options(RoundingOptions))
        if config.batched and fleet is None:  # the workers' one call rounds otherwise
            rounding = Rounding()
        recomputer = Recomputer(
            MethodExecutor(plan.method, site_of),
            own,
            plan.plain_link,
            audit.tolerance,
            rounding,
            has_codec=plan.codec is not None,
        )
        thread = SameThread() if self.workers.is_static else self.background(config.threads)
        cleanup.callback(thread.shutdown, cancel_futures=True)
        if not config.pools_shards:
            return Auditor(audit.replies, recomputer, waves.roster, thread)
        spares_the_link = plan.codec is not None or config.shards > 1
        backlog = Backlog(
            audit.by, recomputer, thread, waves, plan.plain_link, spares_the_link, spares_memory=self._travels_in_pieces
        )
        return SpotChecks(audit.replies, config.steps, self._can_undo, backlog, waves.roster)

    def _replicas(self, state: SavedState, best: Best | None) -> Replicas | None:
        if self.servers is None or self.published is None:
            return None
        assert isinstance(state, ServerState)
        config = self.plan.config
        self.published.best = best
        peers = Peers(config.options(ReplicaOptions), Caller(self.servers, config.deadline / 2, self.stop))
        return Replicas(
            self.rank,
            peers,
            self.published,
            state,
            self.plan.model_chain,
            self._serve,
            workers_wait_for_quorum=not config.has_stateless_workers,
            stop=self.stop,
        )

    @property
    def _can_undo(self) -> bool:
        """Several servers cannot: none can prove a lie to the others, so a false one could take all back for ever."""
        config = self.plan.config
        return config.pools_shards and config.audits is not None and config.servers == 1

    @property
    def _is_byzantine(self) -> bool:
        return self.rank >= self.plan.config.servers - self.plan.config.f_servers

    def _serve(self, tensors: Tensors, step: int) -> Tensors:
        if not self._is_byzantine:
            return tensors
        return forged_models(self.plan.server_attack, self.plan.config.seed, self.rank, tensors, step)

    def _annotations(self, roster: Roster) -> Iterator[Annotation]:
        def count_attackers(record: dict[str, float], answered: Collection[int]) -> dict[str, float]:
            step, f = int(record["step"]), record["f"]
            attackers = self.plan.campaigns.count_among(answered, step)
            if attackers > f:
                detail = f"{attackers} of the {len(answered)} rows are attackers', and the rule had f={f}"
                roster.events.record(step, None, "over_f", detail)
            return {"attackers": attackers}

        if self.plan.config.audits:
            yield lambda record, answered: {"banned": len(roster.banned)}
        if self.plan.config.round_f is not None:
            yield count_attackers

    def _notes(self, evaluator: Evaluator, releases: Releases | None, done: int) -> dict[str, Any]:
        plan = self.plan
        notes = {"defence": defence_name(plan.config, plan.chain), "preprocessing": plan.data.preprocessing()}
        notes |= {**plan.method.notes(plan.job), **evaluator.verdict()}
        if releases is None or not isinstance(plan.method, PrivateMethod):
            return notes
        # The steps that are left count too. Whether a run stops early or diverges depends on the workers' data, and
        # the accountant's bound is for a number of rounds that does not.
        rounds = releases.count + plan.config.steps - done
        return notes | plan.method.privacy(rounds) | {"released_models": releases.count}
