"""The parts of a server that differ between rounds of whole messages and rounds in pieces."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.launch.build_shard import build_keeper, stripes_in, with_rows_of
from quorumsgd.launch.build_trainee import build_trainee
from quorumsgd.link.base import Link
from quorumsgd.link.ef21 import Ef21Link
from quorumsgd.link.piecework import PARAMETERS
from quorumsgd.messages import is_plain_op, plain_op
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.sharding import has_informed_attackers
from quorumsgd.ps.collect import Intake
from quorumsgd.ps.matrices import ReplyMatrices
from quorumsgd.ps.round import Round
from quorumsgd.ps.shards.crew import Crew
from quorumsgd.ps.shards.desk import Desk
from quorumsgd.ps.shards.link import StripedLink
from quorumsgd.ps.shards.round import StripedRound, shares_of
from quorumsgd.ps.shards.state import ShardedState
from quorumsgd.ps.state import SavedState
from quorumsgd.ps.trainee import Trainee, state_of
from quorumsgd.ps.waves import Waves
from quorumsgd.record.resume import Start
from quorumsgd.record.status import StatusFile
from quorumsgd.transport.caller import Caller


@dataclass(frozen=True)
class Rounds:
    trainees: Sequence[Trainee]  # the second is a vote's plain model
    link: Link
    intake: Intake
    matrices: ReplyMatrices
    state: SavedState
    kinds: Sequence[Any]  # what makes the `Round` of each trainee


def whole_rounds(plan: Plan, learners: Sequence[Learner], start: Start, caller: Caller) -> Rounds:
    trainees = [
        build_trainee(each, learner, plan.spec, plan.job.optimizer, start.step)
        for each, learner in zip(plan.for_each_model, learners, strict=True)
    ]
    device = learners[0].device
    matrices = ReplyMatrices(plan.spec, device, plan.keeps_only_asked_rows)
    coded = None
    if plan.codec is not None:
        coded = Ef21Link(plan.spec, plan.codec, device, caller.idle_connections, matrices.row)
    kinds = [Round] * len(trainees)
    return Rounds(trainees, coded or plan.plain_link, Intake(), matrices, state_of(trainees, coded), kinds)


def rounds_in_pieces(
    plan: Plan,
    learners: Sequence[Learner],
    start: Start,
    waves: Waves,
    shards: Caller | None,
    desk: Desk,
    status: StatusFile,
) -> Rounds:
    config, caller, stripes = plan.config, waves.roster.caller, stripes_in(plan)
    crew, secret = Crew(config.shards, shards, desk), secrets.randbits(62) if config.audits else None
    keeper = crew.keeper = build_keeper(plan, 0, learners, caller, start.folder, desk.model, crew.add_up)
    if secret is not None:
        keeper.begin_audits(secret)

    shows_rows = has_informed_attackers(plan.campaigns)
    shares = partial(shares_of, keeper.trainees[0].reducers.sizes) if plan.has_running_mean else None
    link = StripedLink(
        crew, plan.plain_link, plan.codec, stripes, waves, config.pools_shards, secret, shows_rows, shares
    )
    results = plan.spec if shows_rows else with_rows_of(plan.spec, 0, keeps_beside=True)
    matrices = ReplyMatrices(results, learners[0].device, plan.keeps_only_asked_rows)

    state: SavedState = keeper.stored.state
    if shards is not None:
        layout = FlatOptimizer(learners[0].model, plan.job.optimizer, plan.job.schedule).layout()
        parameters = learners[0].snapshot()[PARAMETERS].cpu()
        initial = dict.fromkeys([PARAMETERS, plain_op(PARAMETERS)][: len(learners)], parameters)
        state = ShardedState(crew, start.folder, stripes, layout, secret, config.patience, caller.stop, initial, status)
    kinds = [
        partial(StripedRound, link=link, op=op, whole=learner)
        for op, learner in zip(sorted(plan.spec.forms, key=is_plain_op), learners, strict=True)
    ]
    return Rounds(keeper.trainees, link, link, matrices, state, kinds)
