"""One round's updates: from the arrays that were sent and the replies to the rule's matrix, and back to arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.aggregators.kernels.cpu import padded_matrix
from quorumsgd.aggregators.layout import Layout, whole_median
from quorumsgd.aggregators.rows import LARGEST_SQUARABLE
from quorumsgd.errors import InputError, shown
from quorumsgd.hardware.devices import all_finite
from quorumsgd.integrations.flower.arrays import Unreadable, view_of
from quorumsgd.integrations.flower.metrics import trimmed_mean

# They are no gradients, and a negative variance that is too small for a rule to notice makes every output NaN.
STATISTICS = ("running_mean", "running_var")

Arrays = Mapping[str, NDArray[Any]]


class Malformed(Exception):
    """A reply that no working node sends."""


class Overflowed(Exception):
    """Values that are not finite, which an honest node may send too."""


class SentModel:
    """The global arrays of a round. Counters and BatchNorm's statistics are kept out of the rows."""

    def __init__(self, record: ArrayRecord, remembered: Layout | None) -> None:
        self.arrays = {name: _own_view(name, array) for name, array in record.items()}
        weights = {name: array for name, array in self.arrays.items() if _is_weight(name, array)}
        self.layout = Layout({name: array.shape for name, array in weights.items()}).ordered_as(remembered)
        if not self.layout.length:
            raise InputError("the global arrays have no floating-point weights. Pass the model as initial_arrays.")
        is_double = any(array.itemsize == 8 for array in weights.values())
        self.dtype = torch.float64 if is_double else torch.float32

    def flat(self) -> Tensor:
        row = torch.empty(self.layout.length, dtype=self.dtype)
        for name, part in self.layout.split(row.numpy()).items():
            part[...] = self.arrays[name]
        return row

    def room_for(self, count: int, spare: Tensor) -> Tensor:
        """Return a matrix for so many updates: the spare one if it fits, since new pages can cost more than a rule."""
        if len(spare) >= count and spare.shape[1] == self.layout.length and spare.dtype == self.dtype:
            return spare
        return padded_matrix(count, self.layout.length, self.dtype)

    def views_of(self, reply: RecordDict) -> Arrays:
        """Return a reply's arrays, once they are seen to have this model's keys, shapes and dtypes."""
        if len(reply.array_records) != 1:
            raise Malformed(f"it has {len(reply.array_records)} ArrayRecords, not 1")
        (record,) = reply.array_records.values()
        if unknown := [name for name in record if name not in self.arrays]:
            raise Malformed(f"array {shown(unknown[0])} is not in the model")
        views = {}
        for name, sent in self.arrays.items():
            if name not in record:
                raise Malformed(f"array {shown(name)} is missing")
            try:
                views[name] = view_of(record[name], like=sent)
            except Unreadable as fault:
                raise Malformed(f"array {shown(name)} {fault}") from None
        return views


class Updates:
    """A row for each usable reply: the sent arrays less the reply's."""

    def __init__(self, sent: SentModel, rows: Tensor) -> None:
        self._sent = sent
        self._rows = rows
        self._replies: list[Arrays] = []

    @property
    def matrix(self) -> Tensor:
        return self._rows[: len(self._replies)]

    def add(self, reply: RecordDict) -> None:
        """Raise Malformed or Overflowed, and add nothing, if the reply is of no use."""
        views = self._sent.views_of(reply)
        parts = self._sent.layout.split(self._rows[len(self._replies)].numpy())
        for name, values in views.items():
            if name in parts:
                with np.errstate(over="ignore", invalid="ignore"):
                    np.subtract(self._sent.arrays[name], values, out=parts[name], dtype=parts[name].dtype)
                is_usable = _is_squarable(torch.from_numpy(parts[name]))
            else:
                is_usable = bool(np.isfinite(values).all())
            if not is_usable:
                raise Overflowed(f"array {shown(name)} has NaN, Inf or a value that overflows")
        self._replies.append(views)

    def applied(self, update: Tensor, step_size: float, trim: int) -> ArrayRecord:
        """Return the next global arrays. Statistics lose their `trim` highest and lowest values."""
        steps = self._sent.layout.split((update if step_size == 1 else update * step_size).numpy())
        record = ArrayRecord()
        for name, sent in self._sent.arrays.items():
            replied = [reply[name] for reply in self._replies]
            with np.errstate(over="ignore", invalid="ignore"):
                if name in steps:
                    values = sent - steps[name]
                elif sent.dtype.kind == "f":
                    values = trimmed_mean(np.array(replied, np.float64), trim)
                else:
                    values = whole_median(replied)
                values = np.asarray(values, sent.dtype)
            if not np.isfinite(values).all():
                raise Overflowed(f"array {shown(name)} would overflow")
            record[name] = Array(values)
        return record


def _own_view(name: str, array: Array) -> NDArray[Any]:
    try:
        values = view_of(array)
    except Unreadable as fault:
        raise InputError(f"global array {shown(name)} {fault}. Make it from a real-valued array or tensor.") from None
    if not np.isfinite(values).all():
        raise InputError(f"global array {shown(name)} has NaN or Inf. Leave it out, or give it finite values.")
    return values


def _is_weight(name: str, array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and not name.endswith(STATISTICS)


def _is_squarable(values: Tensor) -> bool:
    """A rule would drop any other row, and lower its f for it."""
    if values.dtype == torch.float64 and values.numel():
        return all(abs(bound.item()) < LARGEST_SQUARABLE for bound in values.aminmax())
    return all_finite(values)
