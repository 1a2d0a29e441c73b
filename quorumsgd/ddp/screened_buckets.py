"""DDP's ordinary all-reduce, of those gradients that pass the screen.

The ranks compare their buckets once, at the last, so that none waits for the others within its backward pass. Until
then a rank sends zeros in place of a bucket that could turn out huge, and hands that in later if it has not.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from quorumsgd.ddp.ranks import is_in_backward_pass
from quorumsgd.ddp.screen import Screen, weigh


class Sent(NamedTuple):
    summary: Tensor
    total: Future[Tensor]
    held_back: Tensor | None


class ScreenedBuckets(Screen):
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sent": []}

    def begin(self) -> None:
        super().begin()
        self._sent: list[Sent] = []

    def reduce(self, bucket: GradBucket, model: DistributedDataParallel) -> Future[Tensor]:
        if bucket.index() == 0:
            self.begin()
        part, n = bucket.buffer(), self.ranks.n
        summary = self.summary(part, has_batch=is_in_backward_pass() or not model._join_config.enable)
        if not bucket.is_last():
            may_pass = self.may_pass(summary.expand(n, -1))[self.ranks.own]
            held_back = None if may_pass else part.clone()
            weigh(part, may_pass, 1 / n)
            self._sent.append(Sent(summary, _sum(part, model), held_back))
            return self._sent[-1].total
        summaries = [*(each.summary for each in self._sent), summary]
        *earlier, last = self.ranks.gather(torch.cat(summaries)).split(list(map(len, summaries)), dim=1)
        for sent, rows in zip(self._sent, earlier, strict=True):
            self._settle(sent, rows, model)
        is_kept = self.judge(last)
        weigh(part, is_kept[self.ranks.own], _share(is_kept, last, model))
        total = _sum(part, model)
        self.end_step()
        return total

    def _settle(self, sent: Sent, rows: Tensor, model: DistributedDataParallel) -> None:
        """Mend an earlier bucket's sum in place. DDP reads it only after the last bucket."""
        has_passed = self.may_pass(rows)
        is_kept = self.judge(rows, is_sent=has_passed)
        is_owed, share = is_kept & ~has_passed, _share(is_kept, rows, model)
        if share == 1 / len(rows) and not is_owed.any():
            return
        total = sent.total.wait()
        total.mul_(share * len(rows))
        if is_owed.any():
            late = torch.zeros_like(total) if sent.held_back is None else sent.held_back
            weigh(late, is_owed[self.ranks.own], share)
            total.add_(_sum(late, model).wait())


def _share(is_kept: Tensor, rows: Tensor, model: DistributedDataParallel) -> float:
    """Under `join`, DDP may go on dividing by all ranks, though some have no batch."""
    counts_all = model._join_config.enable and model._divide_by_initial_world_size
    return (int(rows[:, 0].sum()) / len(rows) if counts_all else 1) / int(is_kept.sum())


def _sum(part: Tensor, model: DistributedDataParallel) -> Future[Tensor]:
    work = dist.all_reduce(part, group=model.process_group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])
