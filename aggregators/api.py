"""`quorumsgd.aggregate`: the rules as a library."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.kernels.cpu import empty_matrix
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.layout import Array, dense_tensor, models_in
from quorumsgd.aggregators.rows import Rows
from quorumsgd.config.plugin import Plugin, read_chain
from quorumsgd.config.schema import MOST_WORKERS
from quorumsgd.errors import InputError, shown
from quorumsgd.streams import derive_seed


class Report(NamedTuple):
    """What `aggregate` returns with `report=True`: a named tuple that also says how far the rule trusted each update.

    Attributes:
        vector: The combined update, as `aggregate` returns it without `report`.
        weights: A tensor with each update's weight in `vector`, or `None` if the rule's result is not a weighted sum.
        scores: A tensor with a score for each update, where higher is more suspect. It is the rule's own score if the
            rule has one, and otherwise the update's distance from `vector`.
    """

    vector: Any
    weights: Tensor | None
    scores: Tensor


@overload
def aggregate(rows: Any, rule: Any = ..., f: int = ..., *, report: Literal[True], **options: Any) -> Report: ...
@overload
def aggregate(
    rows: Sequence[Mapping[str, Array]], rule: Any = ..., f: int = ..., *, report: Literal[False] = ..., **options: Any
) -> dict[str, Array]: ...
@overload
def aggregate(
    rows: Sequence[Sequence[Array]], rule: Any = ..., f: int = ..., *, report: Literal[False] = ..., **options: Any
) -> Sequence[Array]: ...
@overload
def aggregate(rows: Any, rule: Any = ..., f: int = ..., *, report: Literal[False] = ..., **options: Any) -> Tensor: ...


def aggregate(rows: Any, rule: Any = "auto", f: int = 0, *, report: bool = False, **options: Any) -> Any:
    """Combine the updates of n workers into one, with a rule that tolerates `f` faulty updates.

    The updates are the rows of a matrix, and are never changed. Each call starts afresh, so use an `Aggregator` for a
    rule that remembers earlier rounds. [The catalogue](catalogue.md#calling-a-rule-from-python) has the details of
    dtypes and of models as input.

    Args:
        rows: The updates, as a tensor or array of shape (n, d), or a list of n vectors. It may also be a list of n
            models, each of which is a `state_dict` or a list of arrays.
        rule: A [rule's name](catalogue.md#rules), a chain such as `"arc+caf"`, your own function, or a list of
            plug-ins as in a config. `"auto"` is `scaled_caf`, which is the plain mean when `f` is 0.
        f: How many of the updates may be faulty.
        report: Whether to return a `Report`, which adds each update's weight and score to the result.
        options: The rule's own options, such as `m=5` for `multi_krum`. `seed` seeds a rule that draws at random, and
            is 0 by default. `root` is the trusted gradient that `fltrust` needs.

    Returns:
        A vector of length d, with the dtype and device of `rows`. For a list of models, the result is a model of the
        same form, whose integer and boolean entries are medians.

    Raises:
        QuorumError: The input is malformed, or has too few updates for the rule and `f`. It is also a `ValueError`.

    Example:
        rows = torch.tensor([[1.0, 2.0], [2.0, 3.0], [90.0, -90.0]])
        quorumsgd.aggregate(rows, "median", f=1)  # tensor([2., 2.])
    """
    f = whole_number("f", f)
    seed = derive_seed(whole_number("seed", options.pop("seed", 0)), "rule")
    context, root = Context(seed), options.pop("root", None)
    models = models_in(rows)
    if models is None:
        matrix = as_matrix(rows)
    else:
        matrix, root = models.matrix(), models.row_of(root, "root")
        context = replace(context, layers=models.layout.layers, shapes=models.layout.shapes)
    chain = chain_of(rule, f, options)
    result = chain(matrix, f, context_for(chain, matrix, context, root))
    combined = result.vector if models is None else models.restored(result.vector)
    if not report:
        return combined
    scores = result.scores if result.scores is not None else _distances(matrix, result.vector)
    weights = None if result.weights is None else torch.from_numpy(result.weights)
    return Report(combined, weights, torch.from_numpy(scores))


def chain_of(rule: Any, f: int, options: Mapping[str, Any]) -> Chain:
    *before, last = read_chain(rule, "rule")
    return Chain.build([*before, Plugin(last.name, {**last.options, **options})], f)


def context_for(chain: Chain, matrix: Tensor, context: Context, root: Any) -> Context:
    """Add the root, and check that the context has all that the chain needs."""
    if lacking := sorted(name for name in chain.needs if getattr(context, name) is None):
        raise InputError(
            f"rule {chain.name} needs {' and '.join(lacking)}. Pass {lacking[0]}=... in each call of an Aggregator."
        )
    return replace(context, root=_as_root(root, chain, matrix))


def as_vector(value: Any, name: str, matrix: Tensor) -> Tensor:
    vector = _as_tensor(value, name)
    if vector.shape != matrix.shape[1:] or not vector.isfinite().all():
        raise InputError(f"{name} has shape {tuple(vector.shape)}. Pass a finite vector of length {matrix.shape[1]}.")
    return vector


def as_ranks(ranks: Any, n: int) -> Indices:
    listed = ranks.tolist() if hasattr(ranks, "tolist") else ranks
    numbers = [whole_number("a rank", rank) for rank in listed] if isinstance(listed, Sequence) else []
    if not len(set(numbers)) == len(numbers) == n or max(numbers) >= MOST_WORKERS:
        raise InputError(
            f"ranks cannot be {shown(listed)}. Pass {n} different whole numbers below {MOST_WORKERS:,}, one a row."
        )
    return np.array(numbers, np.intp)


def as_matrix(rows: Any) -> Tensor:
    if isinstance(rows, Sequence) and not isinstance(rows, str | bytes):
        matrix = _stacked([_as_tensor(row, f"row {index}") for index, row in enumerate(rows)])
    else:
        matrix = _as_tensor(rows, "rows")
    if matrix.ndim != 2 or not matrix.numel():
        raise InputError(
            f"rows has shape {tuple(matrix.shape)}. Pass at least one row of at least one value, in the shape (n, d)."
        )
    return matrix


def _stacked(rows: list[Tensor]) -> Tensor:
    if not rows:
        raise InputError("there are no rows. Pass at least one.")
    for index, row in enumerate(rows):
        for trait in ("shape", "device"):
            if getattr(row, trait) != getattr(rows[0], trait):
                raise InputError(
                    f"row {index} has {trait} {getattr(row, trait)}, but row 0 has {getattr(rows[0], trait)}. "
                    "Pass rows of one length, on one device."
                )
    dtype = reduce(torch.promote_types, {row.dtype for row in rows})
    matrix = empty_matrix(len(rows), rows[0].numel(), dtype, rows[0].device)
    return torch.stack(rows, out=matrix.view(len(rows), *rows[0].shape))


def _as_tensor(value: Any, what: str) -> Tensor:
    tensor = dense_tensor(value, what)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _as_root(root: Any, chain: Chain, matrix: Tensor) -> Tensor | None:
    if not chain.root_size:
        if root is not None:
            raise InputError(f"rule {chain.name} has no option 'root'. Remove it.")
        return None
    vector = None if root is None else _as_tensor(root, "root")
    if vector is None or vector.shape != matrix.shape[1:] or not vector.isfinite().all():
        raise InputError(
            f"rule {chain.name} needs a trusted gradient. Pass root, a finite vector of length {matrix.shape[1]}."
        )
    return vector.to(matrix.device, torch.float64)


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise InputError(f"{name} cannot be {shown(value)}. It should be a whole number, 0 or more.")
    return operator.index(value)


def _distances(matrix: Tensor, vector: Tensor) -> Any:
    squared = Rows.of(matrix).raw_distances_to(vector.double())
    return np.sqrt(np.where(np.isnan(squared), np.inf, squared))
