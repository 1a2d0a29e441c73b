"""A chain of pre-aggregators that ends in a rule, with the checks that hold for every rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context, PreAggregator, Rule, Stage
from quorumsgd.aggregators.custom import FunctionPreAggregator, FunctionStage, function_stage
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows, UnusableRows
from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import Infeasible, InputError, shown, suggest
from quorumsgd.messages import prefixed, section
from quorumsgd.registry import RULES, Entry
from quorumsgd.streams import derive_seed

ROBUST_DEFAULT = Plugin("scaled_caf")
BEFORE = "#before-"  # starts the names in a pre-aggregator's state, and no name in a rule's


class TooManyUnusable(InputError):
    """More rows are non-finite than the rule may drop."""


@dataclass(frozen=True)
class Chain:
    plugins: tuple[Plugin, ...]  # one for each stage, with every option spelled out
    before: tuple[PreAggregator | FunctionPreAggregator, ...]
    rule: Rule

    @classmethod
    def build(cls, plugins: Sequence[Plugin], f: int, key: str = "rule", folders: Sequence[Path] = ()) -> "Chain":
        if len(plugins) == 1 and plugins[0].is_named("auto"):
            options = plugins[0].options  # with f = 0 the robust default is the mean too, and it knows them
            plugins = [Plugin(ROBUST_DEFAULT.name if f or options else "average", options)]
        resolved: list[Plugin] = []
        stages: list[Any] = []
        parts = [part for plugin in plugins for part in _split(plugin, key, folders)]
        for place, (entry, options) in enumerate(parts, 1):
            arguments = entry.read(options, key, folders)
            resolved.append(Plugin(entry.name, entry.spelled_out(arguments)))
            is_stage = isinstance(entry.factory, type) and issubclass(entry.factory, Stage)
            stages.append(entry.call(arguments) if is_stage else function_stage(entry, arguments, place == len(parts)))
        *before, rule = stages
        for plugin, stage in zip(resolved, before, strict=False):
            if not isinstance(stage, PreAggregator | FunctionPreAggregator):
                raise InputError(f"{key}: {plugin.name} gives one row, so it must come last. Keep one rule in a chain.")
        if not isinstance(rule, Rule):
            last = resolved[-1].name
            raise InputError(f"{key}: {last} is a pre-aggregator. End the chain in a rule, as in {last}+median.")
        for place, stage in enumerate(before):
            followers = [later for later in range(place + 1, len(stages)) if stages[later].follows_workers]
            if followers and not stage.keeps_order:
                follower, shuffler = resolved[followers[0]].name, resolved[place].name
                raise InputError(f"{key}: {follower} remembers each worker, and {shuffler} shuffles them. Remove it.")
        return cls(tuple(resolved), tuple(before), rule)

    @property
    def name(self) -> str:
        return "+".join(plugin.name for plugin in self.plugins)

    @property
    def root_size(self) -> int:
        """How many trusted samples the server must hold for this chain."""
        return getattr(self.rule, "root_size", 0)

    @property
    def needs(self) -> frozenset[str]:
        return self.rule.needs.union(*(stage.needs for stage in self.before))

    @property
    def own_stages(self) -> list[FunctionStage]:
        return [stage for stage in (*self.before, self.rule) if isinstance(stage, FunctionStage)]

    @property
    def keeps_state(self) -> bool:
        return any(stage.keeps_state for stage in (*self.before, self.rule))

    @property
    def follows_workers(self) -> bool:
        return any(stage.follows_workers for stage in (*self.before, self.rule))

    @property
    def unsliceable(self) -> str | None:
        return "a function of your own gets whole updates" if self.own_stages else self.rule.unsliceable

    def min_rows(self, f: int) -> int:
        """The least n that leaves every stage enough rows."""
        least = self.rule.min_rows(f)
        for stage in reversed(self.before):
            least = max(stage.min_rows(f), stage.rows_in(least))
        return max(least, 1)

    def bound_note(self) -> str:
        return "" if self.before or self.own_stages else f" ({self.rule.bound})"

    def check(self, n: int, f: int) -> None:
        least = self.min_rows(f)
        if n < least:
            raise Infeasible(
                f"rule {self.name} with f={f} needs at least {least} rows{self.bound_note()}, but n is {n}.\n"
                f"Pass {least} rows or more{self.smaller_f(n, f)}."
            )
        for stage in self.before:
            stage.check(n, f)
            n = stage.rows_out(n)
        self.rule.check(n, f)

    def accepts(self, n: int, f: int) -> bool:
        try:
            self.check(n, f)
        except InputError:
            return False
        return True

    def highest_f(self, n: int, f: int) -> int | None:
        """Return the highest f up to this one with which it can run on n rows."""
        return next((each for each in range(f, -1, -1) if self.accepts(n, each)), None)

    def smaller_f(self, n: int, f: int) -> str:
        """Word the other way out of having too few rows, if there is one."""
        fitting = next((less for less in range(min(f, n), -1, -1) if self.min_rows(less) <= n), None)
        if fitting is None:
            return ""
        return f", or set f to {fitting} or less" if fitting else ", or set f to 0"

    @torch.no_grad()
    def __call__(
        self, matrix: Tensor, f: int, context: Context, take: Indices | None = None, checked: bool = False
    ) -> Aggregate:
        """Aggregate the rows `take` of the matrix; `checked` says that they are known to be finite.

        Weights and scores come back for all rows of the matrix. One that took no part has weight 0 and score Inf.
        """
        take = np.arange(len(matrix)) if take is None else take
        given, dropped = len(take), 0
        while True:
            self.check(len(take), max(f - dropped, 0))
            try:
                return self._run(matrix, take, checked, max(f - dropped, 0), context)
            except UnusableRows as unusable:
                assert np.isin(unusable.indices, take).any(), "a rule has passed on the faults of rows of its own"
                take = np.setdiff1d(take, unusable.indices)
                dropped = given - len(take)
                self._check_dropped(dropped, given, f, unusable.indices)

    def apply(self, rows: Rows, f: int, context: Context) -> Aggregate:
        """Run the stages on rows that suit them. The weights are on all rows of their matrix."""
        kept: dict[str, Tensor] = {}
        source: Rows | None = None  # the rows that the user's first pre-aggregator got
        is_traceable = True  # whether each row of the present matrix stands for one of those
        for index, stage in enumerate(self.before):
            own = replace(context, seed=derive_seed(context.seed, "stage", index))
            if isinstance(stage, PreAggregator):
                rows = rows.mixed(stage(rows, f, own))
                continue
            made, state = stage(rows, f, replace(own, state=section(f"{BEFORE}{index}", context.state)))
            kept |= prefixed(f"{BEFORE}{index}", state)
            if len(made) != len(rows):
                self._check_rest(index, len(rows), len(made), f)
            is_traceable &= len(made) == len(rows) and (source is None or len(rows) == len(source))
            is_traceable &= source is None or all(each.keeps_order for each in self.before[:index])
            source, rows = source or rows, made
        if source is not None:
            context = replace(context, state={n: t for n, t in context.state.items() if not n.startswith(BEFORE)})
        result = self.rule(rows, f, context)
        weights = None if result.weights is None or not is_traceable else rows.input_weights(result.weights)
        if weights is not None and source is not None:
            weights = source.input_weights(weights)
        return replace(result, weights=weights, state={**result.state, **kept})

    def _run(self, matrix: Tensor, take: Indices, checked: bool, f: int, context: Context) -> Aggregate:
        ranks = take if context.ranks is None else context.ranks[take]
        try:
            result = self.apply(Rows.of(matrix, take, checked, context.slices), f, replace(context, ranks=ranks))
        except UnusableRows:
            if any(isinstance(stage, FunctionPreAggregator) for stage in self.before):
                Rows.of(matrix, take).norms()  # raises it again if the fault is in the matrix
                raise InputError(f"rule {self.name}: a pre-aggregator returned rows too large to square.") from None
            raise
        scores: Floats | None = None
        if result.scores is not None and not self.before:  # a mixed row's score belongs to no one input row
            scores = np.full(len(matrix), np.inf)
            scores[take] = result.scores
        return replace(result, vector=result.vector.to(matrix.dtype), scores=scores, rows=take)

    def _check_rest(self, index: int, given: int, made: int, f: int) -> None:
        """Check the later stages against the number of rows that the user's pre-aggregator has returned."""
        rest = Chain(self.plugins[index + 1 :], self.before[index + 1 :], self.rule)
        problem = f"pre-aggregator {self.plugins[index].name} returned {made} rows for {given}, and {rest.name}"
        if rest.follows_workers:
            raise InputError(f"{problem} remembers each worker. Return one row for each.")
        least = rest.min_rows(f)
        if made < least:
            raise InputError(f"{problem} needs {least} with f={f}. Return more, or end the chain in another rule.")
        rest.check(made, f)

    def _check_dropped(self, dropped: int, given: int, f: int, indices: Indices) -> None:
        if dropped == given or dropped > f and not self.rule.drops_any_number:
            fix = "Pass at least one finite row." if dropped == given else f"Set f to {dropped} or more, or mend them."
            raise TooManyUnusable(
                f"rule {self.name} with f={f} got {dropped} of {given} rows that are non-finite (NaN or Inf) "
                f"or too large to square, such as row {indices[0]}.\n{fix}"
            ) from None


def _split(plugin: Plugin, key: str, folders: Sequence[Path]) -> list[tuple[Entry, Mapping[str, Any]]]:
    """Split `a+b` into its stages, and hand each option to the stage that has it."""
    entries = [RULES.find(name, key, folders) for name in _stage_names(plugin.name)]
    if len(entries) == 1:
        return [(entries[0], plugin.options)]
    for name in plugin.options:
        owners = [entry.name for entry in entries if entry.option(name)]
        if not owners:
            known = {option for entry in entries for option in entry.options}
            raise InputError(f"{key} {plugin.name} has no option {shown(name)}. {suggest(name, known)}")
        if len(owners) > 1:
            raise InputError(
                f"{key}.{name} could belong to {' or '.join(owners)}. Write the chain as a list of plug-ins."
            )
    return [(entry, {k: v for k, v in plugin.options.items() if entry.option(k)}) for entry in entries]


def _stage_names(chain: str) -> list[str]:
    """Split at each plus sign, except those within the path of a user's file."""
    names: list[str] = []
    for part in chain.split("+"):
        if names and "/" in names[-1] and ":" not in names[-1].rpartition("/")[2]:
            names[-1] += f"+{part}"
        else:
            names.append(part)
    return names
