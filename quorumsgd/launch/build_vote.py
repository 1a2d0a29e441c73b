"""The parts of a server that have the sites score its model, and that train and judge a vote's plain model."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from quorumsgd.plan.plan import Plan
from quorumsgd.ps.collect import Collector
from quorumsgd.ps.panel import Panel, SitePanel
from quorumsgd.ps.plain_model import FollowingCollector, PlainModel
from quorumsgd.ps.poll import Poll
from quorumsgd.ps.round import Round
from quorumsgd.ps.traffic import Traffic
from quorumsgd.ps.trainee import Trainee
from quorumsgd.ps.vote import Vote
from quorumsgd.record.summary import on_validation


def add_plain_model(plan: Plan, guarded: Round, trainee: Trainee, kind: Callable[..., Round]) -> PlainModel:
    """Have a second model follow this round. `plan` is the plain model's."""
    shared = {each.name: getattr(guarded.collector, each.name) for each in fields(Collector)}
    collector = FollowingCollector(**shared)
    collector.traffic = Traffic()
    model = PlainModel(kind(plan.job, plan.method, trainee, collector, None, [], None), collector)
    guarded.follower, guarded.annotations = model.follow, [*guarded.annotations, model.annotate]
    return model


def build_panel(plan: Plan, round_: Round, plain: PlainModel | None, folder: Path) -> Panel:
    if not plan.scores_at_sites:
        return Panel(round_.whole_learner)
    config, roster, waiting = plan.config, round_.collector.roster, round_.collector.waiting
    vote = None
    if plain is not None and plan.vote_rules is not None:
        vote = Vote(plan.vote_rules, plain, roster.events, config.steps, config.quorum)
    return SitePanel(round_.whole_learner, Poll(roster, waiting.timeouts), waiting, folder, vote, _run_scores(plan))


def _run_scores(plan: Plan) -> set[str]:
    """Return the scores that the server has no samples for, so that the sites' stand in."""
    names = {"test_loss", "accuracy", *plan.job.meters()}
    on_test = set() if plan.data.has_test else names
    return on_test | {on_validation(name) for name in names if not len(plan.validation)}
