"""The link of a simulated attack. It wraps the real one, so that the round knows nothing of attackers."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.attacks.campaign import Campaigns
from quorumsgd.errors import Halted
from quorumsgd.hardware.devices import each_finite
from quorumsgd.link.base import Gap, Link, Replies, Results, Tasks
from quorumsgd.messages import FORGE, ROW, Failure, Message, Outcome, Tensors, is_plain_op, prefixed
from quorumsgd.task import Counted, Result, Spec, Task, with_tensors
from quorumsgd.transport.caller import Caller


@dataclass
class AttackedLink:
    """Some attackers know the honest rows. So everyone first answers honestly, and they then replace their rows."""

    inner: Link
    spec: Spec
    caller: Caller
    campaigns: Campaigns
    reducers: Mapping[str, Reducer]  # by segment; attackers know their state
    serve: Callable[[Tensors, int], Tensors]  # what this server sends in place of some tensors at a step

    def __post_init__(self) -> None:
        self._informed = {rank for each in self.campaigns if each.attack.knows_honest for rank in each.ranks}

    def send(self, tasks: Tasks, whole: Collection[int] = ()) -> tuple[dict[int, Message], Tasks]:
        served = with_tensors(tasks, lambda task: self.serve(task.tensors, task.step))
        return self.inner.send(served, self._informed.union(whole))

    def receive(self, tasks: Tasks, replies: Replies) -> Results:
        results = self.inner.receive(tasks, self._watched(replies, tasks))
        for rank, result in self._with_forgeries(tasks, results) if self._informed else results:
            if rank in self._informed and isinstance(result, Result):
                result = self.as_if_sent(rank, tasks[rank], result)  # they can send no more than a code can say
            yield rank, result

    def as_if_sent(self, rank: int, task: Task, result: Result) -> Result | Failure:
        return self.inner.as_if_sent(rank, task, result)

    def gap(self, task: Task, row: Tensor) -> Gap:
        return self.inner.gap(task, row)

    def reply_bytes(self, op: str) -> int:
        return self.inner.reply_bytes(op)

    def commit(self, counted: Counted) -> None:
        self.inner.commit(counted)

    def _watched(self, replies: Replies, tasks: Tasks) -> Iterator[tuple[int, Outcome]]:
        """End a run whose attack plug-in fails. Its attackers would only be rejected, which flatters the rule.

        It believes only the ranks that the server's own config makes attackers, so no other worker can end a run.
        """
        yield from replies  # to the end, so that the workers are free to be saved
        for rank, error in sorted(self.caller.last_errors.items()):
            if error.in_attack and self.campaigns.of(rank) is not None:
                step = max((task.step for task in tasks.values()), default=0)
                raise Halted(
                    f"the attack of worker {rank} failed at step {step} with {error.detail}\n"
                    "Mend that, then add --resume."
                )

    def _with_forgeries(self, tasks: Tasks, results: Results) -> Results:
        """The attackers of one campaign learn each other's rows, and those of the workers that never attack."""
        held: dict[tuple[str, int], dict[int, Result]] = {}  # by op, and by the campaign's first rank
        honest: dict[str, dict[int, Tensor]] = {}
        for rank, result in results:
            task, campaign = tasks[rank], self.campaigns.of(rank)
            if isinstance(result, Result) and self._has_row(result, task.op):
                if campaign is None:
                    honest.setdefault(task.op, {})[rank] = result.tensors[ROW]
                elif campaign.attack.knows_honest and task.step in campaign.window:
                    held.setdefault((task.op, campaign.ranks.start), {})[rank] = result
                    continue
            yield rank, result
        requests = {key: self._request(tasks[min(held[key])], held[key], honest.get(key[0], {})) for key in held}
        honest.clear()  # frees the rows
        for key in sorted(held):
            if request := requests.pop(key):
                yield from self._forge(tasks, held[key], request)
            else:  # there is nothing to forge from
                yield from held[key].items()

    def _has_row(self, result: Result, op: str) -> bool:
        return ROW in result.tensors and result.tensors[ROW].shape == (self.spec.forms[op].length,)

    def _request(self, task: Task, held: Mapping[int, Result], honest: Mapping[int, Tensor]) -> Message | None:
        honest = dict(compress(honest.items(), each_finite(list(honest.values()))))
        own = [held[rank].tensors[ROW] for rank in sorted(held)]
        if not honest and not all(each_finite(own)):
            return None
        rows = own + [honest[rank] for rank in sorted(honest)]
        tensors = {"rows": _as_matrix(rows), "ranks": torch.tensor(sorted(held) + sorted(honest))}
        for segment in () if is_plain_op(task.op) else self.spec.forms[task.op].segments:  # that mean keeps no state
            tensors |= prefixed(f"rule.{segment}", self.reducers[segment].state)
        return Message(FORGE, task.step, tensors, {"op": task.op})

    def _forge(self, tasks: Tasks, held: dict[int, Result], request: Message) -> Results:
        places = {rank: place for place, rank in enumerate(sorted(held))}
        campaign = self.campaigns.of(min(held))
        same_for_all = campaign is not None and campaign.attack.same_for_all(campaign.setting)
        while held:
            forgers = [min(held)] if same_for_all else sorted(held)
            for forger, forged in self._watched(self.caller.ask(dict.fromkeys(forgers, request)), tasks):
                if isinstance(forged, Failure):
                    del held[forger]
                    yield forger, forged
                    continue
                for rank in sorted(held) if same_for_all else [forger]:
                    result, row = held.pop(rank), forged.tensors.get(ROW, torch.empty(0))
                    if row.ndim == 2 and len(row) == len(places):
                        row = row[places[rank]]
                    yield rank, result._replace(tensors={**result.tensors, ROW: row})


def _as_matrix(rows: Sequence[Tensor]) -> Tensor:
    """In a batched simulation they are usually one already."""
    whole = rows[0]._base
    if whole is not None and whole.shape == (len(rows), len(rows[0])) and whole.is_contiguous():
        start, pitch = whole.data_ptr(), rows[0].nbytes
        if all(row._base is whole and row.data_ptr() == start + place * pitch for place, row in enumerate(rows)):
            return whole
    return torch.stack(list(rows))
