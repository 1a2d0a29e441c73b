"""Each step's record, kept so that a server which has missed steps can get theirs from the other servers."""

import math
import statistics
import threading
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from quorumsgd.messages import Tensors
from quorumsgd.record.callbacks import Callback, Record

COUNTS = ("replies", "f", "banned", "attackers", "bytes_sent", "bytes_received")
NOT_PASSED_ON = ("step", "caught_up")


class History(Callback):
    """It has a column for each number, by step. NaN stands for a number that a step does not have."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._lock = threading.Lock()
        self._columns: dict[str, array[float]] = {}
        for record in records:
            self.recorded(record)

    def recorded(self, record: Record) -> None:
        with self._lock:
            for name, value in record.items():
                if name not in NOT_PASSED_ON and isinstance(value, int | float):
                    column = self._columns.setdefault(name, array("d"))
                    column.extend([math.nan] * (record["step"] - len(column)))
                    column[record["step"] - 1] = value

    def went_back(self, done: int) -> None:
        with self._lock:
            for column in self._columns.values():
                del column[done:]

    def between(self, after: int, last: int) -> Tensors:
        with self._lock:
            parts = {name: column[after:last].tolist() for name, column in self._columns.items()}
        padded = {name: part + [math.nan] * (last - after - len(part)) for name, part in parts.items()}
        return {name: torch.tensor(part, dtype=torch.float64) for name, part in padded.items()}


def agreed_records(copies: Sequence[Tensors], after: int, last: int, faulty: int) -> list[dict[str, Any]]:
    """Return the records of these steps, with the median of each number that more than `faulty` servers have."""
    records: list[dict[str, Any]] = [{"step": step, "caught_up": True} for step in range(after + 1, last + 1)]
    holders = Counter(name for copy in copies for name in copy if name not in NOT_PASSED_ON)
    for name in sorted(name for name, count in holders.items() if count > faulty):
        columns = [copy[name].tolist() for copy in copies if name in copy and copy[name].shape == (len(records),)]
        for record, *values in zip(records, *columns, strict=True):
            known = [value for value in values if math.isfinite(value)]
            if len(known) > faulty:
                median = statistics.median_low(known)
                record[name] = max(0, int(median)) if name in COUNTS else median
    return records
