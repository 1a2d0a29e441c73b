"""The link without a codec. With `wire: bfloat16`, it rounds the model and the rows."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.hardware.devices import move
from quorumsgd.link.base import Gap, Replies, Results, Tasks, as_requests, as_result
from quorumsgd.messages import Message, Tensors, is_model
from quorumsgd.task import Counted, Result, Spec, Task, with_tensors


@dataclass(frozen=True)
class PlainLink:
    spec: Spec
    row_dtype: torch.dtype

    def send(self, tasks: Tasks, whole: Collection[int] = ()) -> tuple[dict[int, Message], Tasks]:
        if self.row_dtype != self.spec.dtype:
            tasks = with_tensors(tasks, self._with_rounded_model)
        return as_requests(tasks), tasks

    def receive(self, tasks: Tasks, replies: Replies) -> Results:
        for rank, reply in replies:
            yield rank, as_result(tasks[rank], reply)

    def as_if_sent(self, rank: int, task: Task, result: Result) -> Result:
        return result

    def gap(self, task: Task, row: Tensor) -> Gap:
        return row.sub

    def reply_bytes(self, op: str) -> int:
        form = self.spec.forms[op]
        return form.length * self.row_dtype.itemsize + sum(form.beside.values()) * self.spec.dtype.itemsize

    def commit(self, counted: Counted) -> None:
        """It keeps nothing."""

    def encode_row(self, row: Tensor, device: torch.device) -> Tensor:
        """The worker's end. Unless the wire rounds, a row keeps its dtype, for the server to check."""
        return move(row if self.row_dtype == self.spec.dtype else row.to(self.row_dtype), device)

    def _with_rounded_model(self, task: Task) -> Tensors:
        if not self.spec.forms[task.op].segments:  # such a task only moves state between workers
            return task.tensors
        return {name: each.to(self.row_dtype) if is_model(name) else each for name, each in task.tensors.items()}
