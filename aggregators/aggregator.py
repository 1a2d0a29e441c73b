"""`quorumsgd.Aggregator`: a rule with its state, for the user's own training loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import torch
from torch import Tensor

from quorumsgd.aggregators.api import as_matrix, as_ranks, as_vector, chain_of, context_for, whole_number
from quorumsgd.aggregators.base import LossAfter, Shape, slices_of
from quorumsgd.aggregators.layout import Array, Layout, Models, models_in
from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.aggregators.stamp import check_stamp, owner_of, stamp
from quorumsgd.errors import InputError, shown
from quorumsgd.messages import prefixed, section

FORMAT = 1


class Aggregator:
    """Applies a rule in round after round of your own loop, and keeps what the rule remembers between rounds.

    Args:
        rule: The rule, in any form that `aggregate` takes.
        f: How many of the updates in one round may be faulty.
        options: The rule's own options. `seed` seeds a rule that draws at random, and is 0 by default.

    Attributes:
        weights: A tensor with each update's weight in the last result, or `None` if the rule gives no weights.

    Example:
        rule = quorumsgd.Aggregator("centered_clipping", f=1)
        for step in range(3):
            vector = rule(torch.randn(5, 100))
    """

    def __init__(self, rule: Any = "auto", f: int = 0, **options: Any) -> None:
        self._f, seed = whole_number("f", f), whole_number("seed", options.pop("seed", 0))
        self._chain = chain_of(rule, self._f, options)
        self._reducer = Reducer(self._chain, seed)
        self._steps = self._length = self._count = 0
        self._layout: Layout | None = None  # of the models that the rule's state is about
        self.weights: Tensor | None = None

    @overload
    def __call__(self, rows: Sequence[Mapping[str, Array]], ranks: Any = ..., **given: Any) -> dict[str, Array]: ...
    @overload
    def __call__(self, rows: Sequence[Sequence[Array]], ranks: Any = ..., **given: Any) -> Sequence[Array]: ...
    @overload
    def __call__(self, rows: Any, ranks: Any = ..., **given: Any) -> Tensor: ...

    def __call__(  # type: ignore[misc]  # the overloads do not repeat the keywords
        self,
        rows: Any,
        ranks: Any = None,
        *,
        root: Any = None,
        layers: Mapping[str, slice] | Mapping[str, Shape] | None = None,
        parameters: Any = None,
        step_size: float = 1.0,
        loss_after: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Combine one round's updates. A call that fails leaves the rule's state as it was.

        Only some rules use the arguments after `ranks`. A rule raises an error that names any argument that it lacks.

        Args:
            rows: The updates, in any form that `aggregate` takes.
            ranks: The number of the worker that sent each update. The default is 0, 1, 2 and so on. Pass it if the rule
                remembers each worker, and some workers may be missing.
            root: The trusted gradient that `fltrust` needs. It may be a model if the updates are models.
            layers: A mapping from each parameter's name to its shape, or to its slice of an update, for a rule that
                treats layers separately. Leave it out if the updates are models, which have their own layers.
            parameters: The model's current parameters as one vector, or as a model if the updates are models.
            step_size: Your learning rate. The rule assumes that you subtract `step_size` times the result from
                `parameters`.
            loss_after: Your function `loss_after(update)`, which returns the loss after a step along that update, for
                `zeno`. It gets a vector, or a model if the updates are models.

        Returns:
            The combined update: a vector, or a model if the updates are models.
        """
        models, step = models_in(rows, self._layout), self._steps + 1
        if models is None:
            matrix = as_matrix(rows)
        elif layers is not None:
            raise InputError("the rows are models, which have their own layers. Remove layers.")
        else:
            matrix, layers = models.matrix(), models.layout.shapes
            root, parameters = models.row_of(root, "root"), models.row_of(parameters, "parameters")
        if self._reducer.state and matrix.shape[1] != self._length:
            raise InputError(
                f"the rows have length {matrix.shape[1]}, and rule {self._chain.name} remembers rows of length "
                f"{self._length}. Make one Aggregator for each length."
            )
        if ranks is None and self._chain.follows_workers and self._count not in (0, len(matrix)):
            raise InputError(
                f"there are {len(matrix)} rows after {self._count}, and rule {self._chain.name} remembers each worker. "
                "Pass ranks, to say whose they are."
            )
        point = None if parameters is None else as_vector(parameters, "parameters", matrix)
        shapes = _shapes_in(layers)
        if shapes is not None:
            layers = slices_of(shapes)
        context = replace(
            self._reducer.context(step),
            ranks=None if ranks is None else as_ranks(ranks, len(matrix)),
            layers=None if layers is None else _checked_layers(layers, matrix.shape[1]),
            shapes=shapes,
            parameters=None if point is None else point.clone,
            step_size=float(step_size),
            loss_after=None if loss_after is None else _on_any_samples(loss_after, models),
        )
        result = self._reducer.reduce(matrix, self._f, context_for(self._chain, matrix, context, root))
        self._reducer.commit(result)
        self._steps, (self._count, self._length) = step, matrix.shape
        self.weights = None if result.weights is None else torch.from_numpy(result.weights)
        if models is None:
            return result.vector
        self._layout = models.layout if result.state else None
        return models.restored(result.vector)

    def state_dict(self) -> dict[str, Tensor]:
        """Copy what the rule remembers, for a checkpoint.

        Returns:
            A dict that holds only tensors, so you can store it with safetensors or `torch.save`.
        """
        counts = {"steps": torch.tensor(self._steps), "shape": torch.tensor([self._count, self._length])}
        layout = {} if self._layout is None else {"layout": self._layout.as_tensor()}
        return stamp(FORMAT, owner_of(self._chain)) | counts | layout | prefixed("rule", self._reducer.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what the rule remembered.

        Args:
            state: What `state_dict` of an `Aggregator` with the same rule has returned.
        """
        check_stamp(state, FORMAT, owner_of(self._chain), "Aggregator", {"steps", "shape"})
        self._reducer.load_state_dict(section("rule", state))
        self._layout = Layout.from_tensor(state["layout"]) if "layout" in state else None
        self.weights = None
        self._steps, (self._count, self._length) = int(state["steps"]), state["shape"].tolist()


def _shapes_in(layers: Any) -> dict[str, Shape] | None:
    if isinstance(layers, Mapping) and all(map(_is_shape, layers.values())):
        return {name: tuple(shape) for name, shape in layers.items()}
    return None


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(size, int) and size >= 0 for size in value)


def _checked_layers(layers: Any, length: int) -> dict[str, slice]:
    if isinstance(layers, Mapping) and all(isinstance(at, slice) and at.step in (None, 1) for at in layers.values()):
        bounds = [at.indices(length)[:2] for at in layers.values()]
        if [start for start, _ in bounds] + [length] == [0] + [stop for _, stop in bounds]:
            return dict(layers)
    raise InputError(
        f"layers cannot be {shown(layers)}. Map names to shapes or to slices that cover the {length} columns in order."
    )


def _on_any_samples(loss_after: Callable[[Any], Any], models: Models | None) -> LossAfter:
    def loss(vector: Tensor, samples: int | None = None) -> float:
        value = float(loss_after(vector if models is None else models.restored(vector)))
        return math.inf if math.isnan(value) else value

    return loss
