"""The configured rule as attackers can try it: with a copy of its state, which no trial changes."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from quorumsgd.aggregators.api import as_matrix, as_ranks
from quorumsgd.aggregators.base import Aggregate, Context
from quorumsgd.aggregators.blocks import Block, blocks_of
from quorumsgd.aggregators.guarded import Guarded
from quorumsgd.aggregators.hidden_memory import ADVICE, differ, seeded_call
from quorumsgd.attacks.base import View
from quorumsgd.errors import InputError
from quorumsgd.streams import derive_seed


class Defence:
    """Attackers do not know the server's random draws, and take the honest mean for its trusted row."""

    def __init__(self, view: View) -> None:
        setting, site = view.setting, view.site
        self._chain, self._f = setting.chain, setting.f
        self._ranks = np.arange(view.attackers + len(view.honest)) if view.ranks is None else view.ranks
        seed = derive_seed(setting.seed, "search", 0, view.step)
        self.context = Context(seed, view.rule_state, view.mean, self._ranks, step=view.step)
        if setting.model is not None and site is not None:
            self.context = setting.model.added_to(
                self.context, lambda: {**view.model, "parameters": view.parameters()}, lambda: site.learner
            )
        self._d = len(view.mean)
        self._first_trial: tuple[Tensor, int, Context, Tensor] | None = None

    @property
    def blocks(self) -> list[Block]:
        """The parts of a row whose results do not depend on each other."""
        if self._chain.before or not isinstance(self._chain.rule, Guarded):
            return [Block(slice(0, self._d))]
        return blocks_of(self.context, self._d)

    def __call__(self, rows: Any, ranks: Any = None) -> Tensor:
        """Return the rule's result. Without `ranks`, the honest rows come last, and the attackers' before them."""
        matrix, known = as_matrix(rows), self._ranks
        if ranks is None and len(matrix) > len(known):
            raise InputError(f"defence got {len(matrix)} rows, and this round has {len(known)}. Pass ranks for them.")
        whose = known[len(known) - len(matrix) :] if ranks is None else as_ranks(ranks, len(matrix))
        f = self._chain.highest_f(len(matrix), self._f) or 0
        return self.aggregate(matrix, f, replace(self.context, ranks=whose)).vector

    def aggregate(self, rows: Tensor, f: int, context: Context, checked: bool = False) -> Aggregate:
        if not self._chain.own_stages:
            return self._chain(rows, f, context, checked=checked)
        result = seeded_call(self._chain, rows, f, context)
        self._first_trial = self._first_trial or (rows.clone(), f, context, result.vector.clone())
        return result

    def check_unchanged(self) -> None:
        """Call it after the trials. In a simulation they would have changed the server's own rule."""
        if self._first_trial is not None:
            rows, f, context, vector = self._first_trial
            if differ(vector, seeded_call(self._chain, rows, f, context).vector):
                raise InputError(
                    f"rule {self._chain.name} remembers its calls outside its state, so no attack can try a copy of "
                    f"it. {ADVICE}"
                )
