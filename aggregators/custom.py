"""The user's own rule or pre-aggregator: a plain function of the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context, Rule, Stage
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.errors import InputError, cause
from quorumsgd.hardware.devices import all_finite, move
from quorumsgd.hardware.plugin_devices import plugin_generator
from quorumsgd.registry import RULES, Entry
from quorumsgd.registry.plugin_state import kept_state, lent_state
from quorumsgd.registry.table import Factory

MinRows = Callable[[int], int]


def register_rule(name: str, *, min_rows: MinRows | None = None) -> Callable[[Factory], Factory]:
    """Give your own rule a name, which `aggregate`, `Aggregator` and `run` then accept in this program.

    Your function gets `rows`, a finite tensor of shape (n, d) with one worker's update in each row. The tensor is a
    copy, which you may change. The function also gets each of these that it names as a parameter: `f`, `generator`,
    `state`, `ranks`, `step`, `layers`, `parameters` and `loss_after`. [The guide](extending.md#what-a-rule-may-know)
    explains them. Its other parameters are the rule's options.

    The function returns a tensor of shape (d,), or a pair of that tensor and a weight for each row.

    Args:
        name: The name of the rule.
        min_rows: A function that maps f to the fewest updates that the rule needs. By default one update is enough.

    Returns:
        A decorator for your function.

    Example:
        @quorumsgd.register_rule("shortest", min_rows=lambda f: 2 * f + 1)
        def shortest(rows, f):
            return rows[rows.norm(dim=1).argsort()[: len(rows) - f]].mean(dim=0)
    """
    return _registering(name, min_rows, Rule.kind)


def register_preaggregator(name: str, *, min_rows: MinRows | None = None) -> Callable[[Factory], Factory]:
    """Give a name to your own pre-aggregator, which transforms the updates before a rule, as in `name+median`.

    Your function gets the same arguments as a rule does (see `register_rule`). It returns the matrix for the next stage
    of the chain, of shape (m, d). If it returns as many rows as it got, it must keep their order.

    Args:
        name: The name of the pre-aggregator.
        min_rows: A function that maps f to the fewest updates that it needs. By default one update is enough.

    Returns:
        A decorator for your function.

    Example:
        @quorumsgd.register_preaggregator("clamped")
        def clamped(rows, limit: float = 1.0):
            return rows.clamp(-limit, limit)
    """
    return _registering(name, min_rows, FunctionPreAggregator.kind)


def _registering(name: str, min_rows: MinRows | None, kind: str) -> Callable[[Factory], Factory]:
    register = RULES.register(name)

    def add(function: Factory) -> Factory:
        function.min_rows = min_rows  # type: ignore[attr-defined]
        if not isinstance(function, type):
            function.kind = kind  # type: ignore[attr-defined]
        return register(function)

    return add


def function_stage(entry: Entry, arguments: Mapping[str, Any], is_last: bool) -> "FunctionStage":
    """A function that no decorator has marked is what its place in the chain makes it."""
    if isinstance(entry.factory, type):
        raise InputError(f"rule {entry.name} is a class. Pass a function, which may keep what it needs in `state`.")
    kind = getattr(entry.factory, "kind", None)
    is_rule = kind == Rule.kind or is_last and kind != FunctionPreAggregator.kind
    return (FunctionRule if is_rule else FunctionPreAggregator)(entry, arguments)


@dataclass
class FunctionStage(Stage):
    entry: Entry
    arguments: Mapping[str, Any]

    kind = "rule"

    def __post_init__(self) -> None:
        self.wanted = self.entry.wanted(self.arguments)
        self.needs = self.wanted & {"layers", "parameters", "loss_after"}
        self.keeps_state = "state" in self.wanted
        self.follows_workers = "ranks" in self.wanted
        self._title = f"{self.kind} {self.entry.name}"

    def min_rows(self, f: int) -> int:
        least = getattr(self.entry.factory, "min_rows", None)
        return 1 if least is None else int(least(f))

    def _call(self, rows: Rows, f: int, context: Context) -> tuple[Any, dict[str, Tensor]]:
        """Return what the function returns, and its state afterwards."""
        matrix, state = rows.columns(slice(None)), lent_state(context.state, rows.device)
        given = {"rows": matrix, "f": f, "state": state, "step": context.step, "loss_after": context.loss_after}
        given["layers"] = dict(context.layers or {})
        if "ranks" in self.wanted:
            given["ranks"] = move(torch.tensor(context.ranks), rows.device)
        if "parameters" in self.wanted and context.parameters is not None:
            given["parameters"] = move(context.parameters(), rows.device)
        try:
            with plugin_generator(context.seed, rows.device) as given["generator"]:
                returned = self.entry.call(self.arguments, **{name: given[name] for name in self.wanted})
        except Exception as error:
            raise InputError(f"{self._title} failed with {cause(error)}") from error
        return returned, kept_state(state, self._title)

    def _finite(self, tensor: Tensor, rows: Rows) -> Tensor:
        tensor = tensor.detach().to(rows.device, rows.dtype)
        if not all_finite(tensor):
            raise InputError(f"{self._title} returned NaN or Inf for finite rows. Make it return finite values.")
        return tensor


class FunctionRule(FunctionStage, Rule):
    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        returned, state = self._call(rows, f, context)
        if type(returned).__module__ == "torch.return_types":
            raise InputError(
                f"{self._title} returned the values and indices of {type(returned).__name__}. Add .values."
            )
        vector, weights = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
        if not isinstance(vector, Tensor) or vector.shape != (rows.d,):
            raise InputError(f"{self._title} returned {_form(vector)}. Make it return a tensor of shape ({rows.d},).")
        shares = None if weights is None else self._shares(weights, len(rows))
        return Aggregate(self._finite(vector, rows), shares, state=state)

    def _shares(self, weights: Any, n: int) -> Floats:
        advice = f"Return the vector, and a finite weight of 0 or more for each of the {n} rows."
        try:
            shares = torch.as_tensor(weights, dtype=torch.float64).detach().cpu().numpy().copy()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{self._title} returned {_form(weights)} as its weights. {advice}") from None
        if shares.shape != (n,):
            raise InputError(f"{self._title} returned weights of shape {shares.shape}. {advice}")
        if not (np.isfinite(shares) & (shares >= 0)).all():
            raise InputError(f"{self._title} returned a weight that is negative, NaN or Inf. {advice}")
        return shares


class FunctionPreAggregator(FunctionStage):
    """Its rows are new ones, and no mix of the old. As many as came are taken to stand for the same workers."""

    kind = "pre-aggregator"
    keeps_order = True

    def rows_out(self, n: int) -> int:
        return n

    def rows_in(self, wanted: int) -> int:
        return wanted

    def __call__(self, rows: Rows, f: int, context: Context) -> tuple[Rows, dict[str, Tensor]]:
        matrix, state = self._call(rows, f, context)
        if not isinstance(matrix, Tensor) or matrix.shape[1:] != (rows.d,) or not len(matrix):
            raise InputError(
                f"{self._title} returned {_form(matrix)}. Make it return a tensor of shape (m, {rows.d}), "
                "or put it last if it is a rule."
            )
        return Rows.of(self._finite(matrix, rows).contiguous(), checked=True), state


def _form(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
