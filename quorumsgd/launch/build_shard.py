"""Puts together what each shard has: its columns of each model, and its way to the workers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import resolve_optimizer
from quorumsgd.launch.build_trainee import build_trainee
from quorumsgd.link.columns import overlap, pieces_of, stripes_of, width_of
from quorumsgd.link.ef21 import Ef21Link
from quorumsgd.link.piecework import ModelPieces
from quorumsgd.messages import ROW
from quorumsgd.plan.plan import Plan
from quorumsgd.ps.matrices import ReplyMatrices
from quorumsgd.ps.shards.carriers import Carrier, CodedCarrier, PlainCarrier
from quorumsgd.ps.shards.courier import Courier
from quorumsgd.ps.shards.keeper import Keeper
from quorumsgd.ps.shards.stored import StoredColumns
from quorumsgd.ps.shards.sums import Stripes
from quorumsgd.ps.trainee import Trainee, state_of
from quorumsgd.task import Spec
from quorumsgd.transport.caller import Caller


def stripes_in(plan: Plan) -> list[slice]:
    """Where rows and model take turns, the model reaches the first shard while its link is idle anyway."""
    config = plan.config
    gets_both_at_once = config.audits is not None and plan.has_running_mean
    return stripes_of(plan.learner.size, config.shards, plan.rows_per_round, gets_both_at_once)


def with_rows_of(spec: Spec, width: int, keeps_beside: bool) -> Spec:
    forms = {
        op: replace(form, segments={ROW: width}, beside=form.beside if keeps_beside else {})
        for op, form in spec.forms.items()
    }
    return replace(spec, forms=forms)


def build_keeper(
    plan: Plan,
    owner: int,
    wholes: Sequence[Learner],
    caller: Caller,
    out: Path,
    way_to_audits: ModelPieces | Courier,
    add_up: Callable[[Floats], Floats],
) -> Keeper:
    """`wholes` has a learner for each of the plan's models. A lone server trains those, and a shard leaves them be."""
    config, stripe, device = plan.config, stripes_in(plan)[owner], wholes[0].device
    spec, is_alone = with_rows_of(plan.spec, width_of(stripe), keeps_beside=False), config.shards == 1
    trainees: list[Trainee] = []
    for its_plan, whole in zip(plan.for_each_model, wholes, strict=True):
        if is_alone:
            trainees.append(build_trainee(its_plan, whole, spec, plan.job.optimizer, resumed_at=0))
            continue
        without_clipping = resolve_optimizer(config.optimizer, config._folders)[1]
        trainees.append(build_trainee(its_plan, _columns_of(whole, stripe), spec, without_clipping, resumed_at=0))
        trainees[-1].reducers.slices = Stripes(whole.size, stripe, add_up)

    matrices = ReplyMatrices(spec, device, plan.keeps_only_asked_rows)
    connections: dict[int, int] = {}
    carrier: Carrier
    if plan.codec is None:
        pieces = pieces_of(width_of(stripe), plan.rows_per_round, spec.dtype.itemsize)
        link, carrier = None, PlainCarrier(stripe, pieces, connections, plan.plain_link.row_dtype)
    else:
        link = Ef21Link(spec, plan.codec, device, lambda: connections, matrices.row)
        carrier = CodedCarrier(stripe, [slice(0, width_of(stripe))], connections, link)

    state = state_of(trainees, link)
    stored = StoredColumns(
        state, out, owner, plan.chain.rule.state_has_columns, initial=None if is_alone else state.state_dict()
    )
    way = way_to_audits if config.audits else None
    clipping = None if is_alone else config.clip_grad_norm
    return Keeper(owner, wholes[0].size, trainees, caller, carrier, matrices, stored, way, clipping)


@torch.no_grad()
def _columns_of(whole: Learner, stripe: slice) -> Learner:
    """Return a copy whose parameters are flat and hold only these columns. It keeps their names, for `no_decay`."""
    learner, start = whole.copy(whole.device), 0
    for parameter in learner.parameters:
        columns = slice(start, start + parameter.numel())
        parameter.data, start = parameter.reshape(-1)[overlap(stripe, columns)].clone(), columns.stop
    return learner
