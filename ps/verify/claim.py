"""A worker's result as an audit holds it, and what the audit finds."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quorumsgd.link.base import Gap, Link
from quorumsgd.messages import LABELS, ROW
from quorumsgd.ps.replies import Gathered
from quorumsgd.task import Result, Task


class Claim(NamedTuple):
    """It has its own copy of the tensors, so it may be checked rounds later."""

    worker: int
    task: Task  # as the worker has decoded it
    result: Result  # as the server has decoded it
    gap: Gap


@dataclass(frozen=True)
class Claims:
    """The valid results of a round, by shard. They last until the link commits."""

    tasks: Mapping[int, Task]
    group_of: Mapping[int, Gathered]
    link: Link

    def __call__(self, shard: int) -> Claim:
        task, gathered = self.tasks[shard], self.group_of[shard]
        tensors = {name: tensor.clone() for name, tensor in gathered.tensors_of(shard).items()}
        result = Result(tensors, gathered.values[shard])
        return Claim(self.worker_of(shard), task, result, self.link.gap(task, tensors[ROW]))

    def worker_of(self, shard: int) -> int:
        return self.group_of[shard].worker_of(shard)

    def lengths(self, shards: Collection[int]) -> dict[int, dict[str, float]]:
        """Return each tensor's length. One that the task had too, such as the buffers, counts by its change."""
        lengths: dict[int, dict[str, float]] = defaultdict(dict)
        for gathered in {self.tasks[shard].op: self.group_of[shard] for shard in shards}.values():
            ranks = gathered.ranks.tolist()
            for name in gathered.matrices:
                rows, before = gathered.rows(name), self.tasks[ranks[0]].tensors.get(name)
                matrix = gathered.matrix(name)
                if name == ROW and gathered.norms is not None:
                    norms = gathered.norms
                elif before is None or before.shape != matrix.shape[1:]:
                    norms = rows.norms()
                else:
                    norms = np.sqrt(rows.distances_and_dots(before.to(matrix))[0])
                if name == ROW and LABELS in gathered.form.numbers:  # it moves the model by its length times its weight
                    norms = norms * gathered.numbers(LABELS)
                for shard, norm in zip(ranks, norms.tolist(), strict=True):
                    lengths[shard][name] = norm
        return lengths


class Mismatch(NamedTuple):
    detail: str
    since: int | None = None  # if the evidence has added up over many audits, the step at which it began to
