"""Brings the honest rows to attackers that need them. It wraps the server's asking, so the round knows nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from quorumsgd.attacks.campaign import Campaigns
from quorumsgd.hardware.devices import each_finite
from quorumsgd.messages import FORGE, ROW, Failure, Form, Message, Outcome, Stateful, prefixed
from quorumsgd.transport.caller import Ask


@dataclass
class Relay:
    """Everyone first answers honestly, at the same time. The attackers then replace their rows."""

    inner: Ask
    campaigns: Campaigns
    forms: Mapping[str, Form]
    rule_states: Mapping[str, Stateful]

    def ask(self, requests: Mapping[int, Message], enough: Callable[[], bool]) -> Iterator[tuple[int, Outcome]]:
        """The attackers of one campaign learn each other's rows, and those of the workers that never attack."""
        held: dict[tuple[str, int], dict[int, Message]] = {}  # by op, and by the campaign's first rank
        honest: dict[str, dict[int, Tensor]] = {}
        for rank, outcome in self.inner(requests, enough):
            op, campaign = requests[rank].op, self.campaigns.of(rank)
            if isinstance(outcome, Message) and self._has_row(outcome, op):
                if campaign is None:
                    honest.setdefault(op, {})[rank] = outcome.tensors[ROW]
                elif campaign.attack.knows_honest and requests[rank].step in campaign.window:
                    held.setdefault((op, campaign.ranks.start), {})[rank] = outcome
                    continue
            yield rank, outcome
        relayed = {key: self._request(requests[min(held[key])], held[key], honest.get(key[0], {})) for key in held}
        honest.clear()  # frees the rows
        for key in sorted(held):
            if request := relayed.pop(key):
                yield from self._forge(held[key], request)
            else:  # there is nothing to forge from
                yield from held[key].items()

    def _has_row(self, reply: Message, op: str) -> bool:
        return op in self.forms and ROW in reply.tensors and reply.tensors[ROW].shape == (self.forms[op].length,)

    def _request(self, asked: Message, held: Mapping[int, Message], honest: Mapping[int, Tensor]) -> Message | None:
        honest, own = _finite_rows(honest), [reply.tensors[ROW] for reply in held.values()]
        if not honest and not all(each_finite(own)):
            return None
        ranks = torch.tensor(sorted(held) + sorted(honest))
        rows = [held[rank].tensors[ROW] for rank in sorted(held)] + [honest[rank] for rank in sorted(honest)]
        tensors = {"rows": _as_matrix(rows), "ranks": ranks}
        for segment in self.forms[asked.op].segments:
            tensors |= prefixed(f"rule.{segment}", self.rule_states[segment].state_dict())
        return Message(FORGE, asked.step, tensors, {"op": asked.op})

    def _forge(self, held: dict[int, Message], request: Message) -> Iterator[tuple[int, Outcome]]:
        places = {rank: place for place, rank in enumerate(sorted(held))}
        campaign = self.campaigns.of(min(held))
        same_for_all = campaign is not None and campaign.attack.same_for_all(campaign.setting)
        while held:
            forgers = [min(held)] if same_for_all else sorted(held)
            for forger, forged in self.inner(dict.fromkeys(forgers, request), lambda: False):
                if isinstance(forged, Failure):
                    del held[forger]
                    yield forger, forged
                    continue
                for rank in sorted(held) if same_for_all else [forger]:
                    reply, row = held.pop(rank), forged.tensors.get(ROW, torch.empty(0))
                    own = row[places[rank]] if row.ndim == 2 and len(row) == len(places) else row
                    yield rank, replace(reply, tensors={**reply.tensors, ROW: own})


def _finite_rows(rows: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return dict(compress(rows.items(), each_finite(list(rows.values()))))


def _as_matrix(rows: Sequence[Tensor]) -> Tensor:
    """In a batched simulation they are usually one already."""
    whole = rows[0]._base
    if whole is not None and whole.shape == (len(rows), len(rows[0])) and whole.is_contiguous():
        start, pitch = whole.data_ptr(), rows[0].nbytes
        if all(row._base is whole and row.data_ptr() == start + place * pitch for place, row in enumerate(rows)):
            return whole
    return torch.stack(list(rows))
