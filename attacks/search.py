"""The search for the strength at which an attack moves the configured rule furthest."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context
from quorumsgd.aggregators.blocks import Block
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import UnusableRows
from quorumsgd.aggregators.span import NotFetched, Span
from quorumsgd.attacks.base import View
from quorumsgd.attacks.defence import Defence
from quorumsgd.hardware.devices import all_finite

COARSE_STRENGTHS = [2.0**exponent for exponent in range(-3, 7)]
REFINING_RATIOS = [2 ** (0.5**halvings) for halvings in range(1, 6)]
FOLLOWING_RATIOS = REFINING_RATIOS[1:4]
FULL_SEARCH_EVERY = 25  # steps
STRENGTHS = "strengths"  # in the attack's state: the last one for each block

RowAt = Callable[..., Tensor]  # maps a strength and the parts to the attackers' row or rows, linearly in the parts


def strongest(view: View, row_at: RowAt, *parts: Tensor, horizon: int = 1, along: Tensor | None = None) -> Tensor:
    """Try the strengths 1/8 to 64, then refine the best in five ever smaller steps. The earlier trial wins a tie.

    The damage is how far the rule's result lies from the honest mean: in any direction, or `along` one. Against a rule
    that goes by blocks, each block gets a strength of its own, which between two full searches moves in three steps.
    """
    chain = view.setting.chain
    f = chain.highest_f(view.attackers + len(view.honest), view.setting.f)
    if f is None:  # too few honest rows came for the rule to run at all
        return row_at(1, *parts)
    blocks, rounds = Defence(view).blocks, horizon if chain.keeps_state else 1
    if len(blocks) == 1:
        return row_at(_Trials(view, row_at, parts, f, rounds, along).best_strength(), *parts)
    is_fresh = STRENGTHS not in view.state or view.step % FULL_SEARCH_EVERY == 0
    earlier = [None] * len(blocks) if is_fresh else view.state[STRENGTHS].tolist()
    rows, strengths = [], []
    for block, last in zip(blocks, earlier, strict=True):
        at, strength = block.columns, 1.0
        own_view, own_parts = replace(view, honest=view.honest[:, at]), [part[..., at] for part in parts]
        if along is None or along[at].any():
            trials = _Trials(own_view, row_at, own_parts, f, rounds, None if along is None else along[at], block)
            strength = trials.best_strength(last)
        rows.append(row_at(strength, *own_parts))
        strengths.append(strength)
    view.state[STRENGTHS] = torch.tensor(strengths)
    return torch.cat(rows, dim=-1)


@dataclass
class _Trials:
    """Applies a copy of the rule, with its state, to the honest rows and the attackers' rows of some strength."""

    view: View
    row_at: RowAt
    parts: Sequence[Tensor]
    f: int
    rounds: int
    along: Tensor | None
    block: Block | None = None  # of the model, if the rows hold only that

    def __post_init__(self) -> None:
        view = self.view
        self.defence = Defence(view)
        if self.block is not None:
            self.defence.context = self.block.alone(self.defence.context)
        self.along = None if self.along is None else self.along.double()
        self._rows = torch.cat([view.honest.new_zeros(view.attackers, view.honest.shape[1]), view.honest])
        self._span = _span_of(view, self.parts) if view.honest.is_cuda and not view.setting.chain.own_stages else None
        self._damages: dict[float, float] = {}

    def best_strength(self, near: float | None = None) -> float:
        best = self._most_damaging(COARSE_STRENGTHS) if near is None else near
        for ratio in REFINING_RATIOS if near is None else FOLLOWING_RATIOS:
            best = self._most_damaging([best, best / ratio, best * ratio])
        self.defence.check_unchanged()
        return best

    def _most_damaging(self, strengths: Sequence[float]) -> float:
        untried = [strength for strength in strengths if strength not in self._damages]
        damages: dict[float, Tensor] = {}
        while waiting := [strength for strength in untried if strength not in damages]:
            if self._span is not None and self._span.under_way:
                self._span.fetch()
            for strength in waiting:
                with suppress(NotFetched):
                    damages[strength] = self._damage(strength)
        self._damages |= zip(damages, torch.stack(list(damages.values())).tolist(), strict=True)  # one wait for all
        return max(strengths, key=self._damages.__getitem__)

    def _damage(self, strength: float) -> Tensor:
        view, context = self.view, self.defence.context
        self._rows[: view.attackers] = row = self.row_at(strength, *self.parts)
        result = Aggregate(view.mean)  # a non-finite row would be rejected, and do no damage
        if self._span is not None or all_finite(row):
            for _ in range(self.rounds):
                result = self._aggregate(strength, context)
                context = replace(context, state=result.state)
        shift = result.vector.double() - view.mean
        damage: Tensor = shift.norm() if self.along is None else shift @ self.along
        return damage

    def _aggregate(self, strength: float, context: Context) -> Aggregate:
        if self._span is None:
            return self.defence.aggregate(self._rows, self.f, context, checked=True)
        return self.view.setting.chain.apply(self._span.rows(self._rows, self._combination(strength)), self.f, context)

    def _combination(self, strength: float) -> Floats:
        """Return each row of the trial in terms of the span's vectors."""
        assert self._span is not None
        sizes = [len(self.view.honest), *(len(torch.atleast_2d(part)) for part in self.parts)]
        units = torch.eye(len(self._span.vectors), dtype=torch.float64)
        honest, *parts = units[: sum(sizes)].split(sizes)
        attackers = self.row_at(strength, *parts).expand(self.view.attackers, -1)
        return torch.cat([attackers, honest]).numpy()


def _span_of(view: View, parts: Sequence[Tensor]) -> Span | None:
    """Return the span of all that trials are made of, unless its vectors are so long that a trial might overflow."""
    points = [kept for kept in view.rule_state.values() if kept.shape == view.mean.shape and kept.is_cuda]
    with suppress(UnusableRows):
        span = Span(torch.cat([view.honest, *map(torch.atleast_2d, [*parts, *points])]), points)
        return span if span.is_modest else None
    return None
