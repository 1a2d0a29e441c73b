"""What came of putting one question to some workers. Its keys are shards: ranks, unless the shards are pooled."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.hardware.devices import copy_into
from quorumsgd.messages import ROW, Failure, Scalar
from quorumsgd.task import Form, Result


@dataclass
class Gathered:
    form: Form
    matrices: Mapping[str, Tensor]  # for each tensor of a reply, reused by the next round
    quorum: int = 0
    owners: Indices | None = None  # the rank of each row, in rising order, unless that is the row's number
    values: dict[int, Mapping[str, Scalar]] = field(default_factory=dict)  # of the valid replies
    failures: dict[int, Failure] = field(default_factory=dict)
    workers: dict[int, int] = field(default_factory=dict)  # who has computed each shard, where they are pooled
    f: int = 0  # that holds for the valid rows
    banned: int = 0  # how many more of the rule's f the bans account for
    shares: Floats | None = None  # of a plain mean, if the question sets them
    norms: Floats | None = None  # of rows that have come in pieces, and so are not in the matrix

    @property
    def ranks(self) -> Indices:
        return np.array(sorted(self.values), np.intp)

    @property
    def places(self) -> Indices:
        """The rows that hold the replies of `ranks`."""
        return self.ranks if self.owners is None else self.owners.searchsorted(self.ranks)

    @property
    def asked(self) -> int:
        return len(self.values) + len(self.failures)

    def worker_of(self, shard: int) -> int:
        return self.workers.get(shard, shard)

    def place_of(self, rank: int) -> int:
        return rank if self.owners is None else int(self.owners.searchsorted(rank))

    def store(self, replies: Mapping[int, Result]) -> None:
        for name, matrix in self.matrices.items():
            rows = {self.place_of(rank): reply.tensors[name] for rank, reply in replies.items()}
            if len(rows) > 1 and all(row.device == matrix.device for row in rows.values()):
                targets = matrix.unbind()
                torch._foreach_copy_([targets[place] for place in rows], list(rows.values()))
            else:
                for place, row in rows.items():
                    copy_into(matrix[place], row)

    def tensors_of(self, rank: int) -> dict[str, Tensor]:
        return {name: matrix[self.place_of(rank)] for name, matrix in self.matrices.items()}

    def rows(self, name: str) -> Rows:
        return Rows.of(self.matrix(name), self.places, checked=True)

    def matrix(self, name: str) -> Tensor:
        return self.form.split(self.matrices[ROW])[name] if name in self.form.segments else self.matrices[name]

    def median(self, name: str) -> float:
        given = (values.get(name) for values in self.values.values())
        numbers = [number for number in given if isinstance(number, int | float)]
        return float(statistics.median(numbers)) if numbers else math.nan

    def numbers(self, name: str) -> Floats:
        return np.array([self.values[rank][name] for rank in sorted(self.values)], np.float64)

    def median_tensors(self) -> dict[str, Tensor]:
        return {name: self.rows(name).median() for name in self.form.beside}
