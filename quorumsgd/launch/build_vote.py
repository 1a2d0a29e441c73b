"""The parts of a server that have the sites score its model, and that train and judge a vote's plain model."""

from dataclasses import fields, replace
from pathlib import Path

from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.plan.plan import Plan
from quorumsgd.ps.collect import Collector
from quorumsgd.ps.panel import Panel, SitePanel
from quorumsgd.ps.plain_model import FollowingCollector, PlainModel
from quorumsgd.ps.poll import Poll
from quorumsgd.ps.round import Round
from quorumsgd.ps.state import MethodState, ServerState
from quorumsgd.ps.traffic import Traffic
from quorumsgd.ps.vote import Vote
from quorumsgd.record.summary import on_validation


def add_plain_model(plan: Plan, guarded: Round) -> tuple[PlainModel, ServerState]:
    """Have a second model follow this round. `plan` is the plain model's. Also return what a checkpoint holds of it."""
    learner, method_state = guarded.learner.copy(guarded.learner.device), MethodState()
    optimizer = FlatOptimizer(learner.model, plan.job.optimizer, plan.job.schedule)
    shared = {each.name: getattr(guarded.collector, each.name) for each in fields(Collector)}
    collector = FollowingCollector(**shared)
    collector.traffic = Traffic()
    reducers = {segment: Reducer(plan.chain, plan.spec.seed) for segment in plan.spec.segments}
    round_ = replace(
        guarded,
        job=plan.job,
        learner=learner,
        optimizer=optimizer,
        method_state=method_state,
        collector=collector,
        reducers=replace(guarded.reducers, by_segment=reducers, learner=learner, model=None, _results={}),
        tallies=None,
        annotations=[],
    )
    round_.parts = [method_state, round_.reducers]
    model = PlainModel(round_, collector)
    guarded.follower, guarded.annotations = model.follow, [*guarded.annotations, model.annotate]
    return model, ServerState(learner, {"optimizer": optimizer, "method": method_state})


def build_panel(plan: Plan, round_: Round, plain: PlainModel | None, folder: Path) -> Panel:
    if not plan.scores_at_sites:
        return Panel(round_.learner)
    config, roster, waiting = plan.config, round_.collector.roster, round_.collector.waiting
    vote = None
    if plain is not None and plan.vote_rules is not None:
        vote = Vote(plan.vote_rules, plain, roster.events, config.steps, config.quorum)
    return SitePanel(round_.learner, Poll(roster, waiting.timeouts), waiting, folder, vote, _run_scores(plan))


def _run_scores(plan: Plan) -> set[str]:
    """Return the scores that the server has no samples for, so that the sites' stand in."""
    names = {"test_loss", "accuracy", *plan.job.meters()}
    on_test = set() if plan.data.has_test else names
    return on_test | {on_validation(name) for name in names if not len(plan.validation)}
