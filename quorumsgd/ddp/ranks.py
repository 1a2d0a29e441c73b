"""The ranks whose gradients are averaged."""

import json
import logging
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quorumsgd.errors import InputError

log = logging.getLogger("quorumsgd")


class Ranks:
    """They are one process group, or under HSDP a grid of the shards' group by the replicas' group."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], device: torch.device, caller: str) -> None:
        self._groups, self.device, self.caller = list(groups), device, caller
        self._warned: set[str] = set()
        self.global_ranks: list[int] = self.gather(torch.tensor([dist.get_rank()], device=device))[:, 0].tolist()
        self.n, self.own = len(self.global_ranks), self.global_ranks.index(dist.get_rank())

    def __getstate__(self) -> dict[str, Any]:
        """A copy calls no other rank."""
        return {**vars(self), "_groups": []}

    def gather(self, own: Tensor) -> Tensor:
        """Return every rank's vector, as the rows of a matrix."""
        rows = own.unsqueeze(0)
        for group in self._groups:
            gathered = rows.new_empty(group.size(), *rows.shape)
            if rows.is_cpu:  # gloo's all-gather is a ring of n (n - 1) messages, and these are 2 (n - 1)
                dist.gather(rows, list(gathered) if group.rank() == 0 else None, group=group, group_dst=0)
                dist.broadcast(gathered, group=group, group_src=0)
            else:
                dist.all_gather(list(gathered), rows, group)
            rows = gathered.flatten(0, 1)
        return rows

    def copy_from(self, source: int, tensors: Sequence[Tensor]) -> None:
        (group,) = self._groups
        for tensor in tensors:
            sent = tensor.detach().to(self.device).contiguous()
            dist.broadcast(sent, self.global_ranks[source], group)
            if self.own != source:
                tensor.data.copy_(sent)  # past autograd, whose backward pass may not have ended

    def check_same_call(self, arguments: Any) -> None:
        """Ranks that differ in them would wait for each other for good, or mix up their sums."""
        digest = zlib.crc32(json.dumps(arguments, sort_keys=True).encode())
        digests = self.gather(torch.tensor([digest], device=self.device))[:, 0].tolist()
        for rank, other in zip(self.global_ranks, digests, strict=True):
            if other != digests[0]:
                raise InputError(
                    f"rank {rank} has called {self.caller} with other arguments than rank {self.global_ranks[0]}. "
                    "Pass the same on all."
                )

    def warn_once(self, topic: str, step: int, text: str) -> None:
        if topic not in self._warned and self.own == 0:
            log.warning(f"{self.caller}, step {step}: {text}")
        self._warned.add(topic)


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1
