"""A worker's attack: every call that the worker makes into the plug-in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from quorumsgd.attacks.base import View
from quorumsgd.attacks.campaign import Campaign
from quorumsgd.messages import Answer, Message, prefixed, section
from quorumsgd.methods.base import Site
from quorumsgd.task import State
from quorumsgd.worker.stages import RowContext, joined


class AttackFailed(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


@dataclass(frozen=True)
class Attacker:
    campaign: Campaign
    rank: int
    site_of: Callable[[int], Site]  # by shard

    def computing(self) -> AbstractContextManager[None]:
        """An attack on the data takes effect while the method computes."""
        return _blamed() if self.campaign.attack.kind == "data" else nullcontext()

    def forge(self, row: Tensor, state: State, context: RowContext) -> tuple[Tensor, State]:
        """The attack as a stage. One that needs the honest rows has its turn later, in `forge_informed`."""
        if self.campaign.attack.knows_honest or context.task.step not in self.campaign.window:
            return row, state
        views = [self._view(own, segment, context) for segment, own in context.form.split(row).items()]
        return self._forged(views, state, context)

    def forge_informed(self, rows: Tensor, relayed: Message, state: State, context: RowContext) -> tuple[Tensor, State]:
        """`rows` has the attackers' honest rows, and then the honest workers'."""
        ranks = relayed.tensors["ranks"].numpy()
        place, allies = ranks.tolist().index(self.rank), int((ranks < self.campaign.ranks.stop).sum())
        if allies == len(ranks):  # a small round may draw no honest worker, and then their own rows stand in
            others = np.setdiff1d(np.arange(self.campaign.setting.workers), ranks)[-allies:]
            rows, ranks = torch.cat([rows, rows[: len(others)]]), np.concatenate([ranks, others])
        views = [
            replace(
                self._view(columns[place], segment, context),
                honest=columns[allies:],
                rule_state=section(f"rule.{segment}", relayed.tensors),
                allies=columns[:allies],
                ranks=ranks,
            )
            for segment, columns in context.form.split(rows).items()
        ]
        return self._forged(views, state, context)

    def deliver(self, reply: Message, state: State) -> Answer:
        with _blamed():
            answer = self.campaign.attack.deliver(reply, state, self.campaign.setting)
        return answer if reply.step in self.campaign.window else reply

    def _view(self, gradient: Tensor, segment: str, context: RowContext) -> View:
        """The state is that from before the step, so that a request that comes again does not move it twice."""
        task, setting, site = context.task, self.campaign.setting, self.site_of(context.task.shard)
        state = section(_place_of_state(task.op, segment), context.earlier_state)
        return View(
            setting,
            self.rank,
            task.step,
            gradient,
            segment=segment,
            site=replace(site, shard=site.shard.clean or site.shard),
            model=task.tensors,
            state=state,
        )

    def _forged(self, views: list[View], state: State, context: RowContext) -> tuple[Tensor, State]:
        with _blamed():
            row = joined([self.campaign.attack.forge(view) for view in views])
        for view in views:
            place = _place_of_state(context.task.op, view.segment)
            others = {name: tensor for name, tensor in state.items() if not name.startswith(f"{place}.")}
            state = others | prefixed(place, view.state)
        return row, state


def _place_of_state(op: str, segment: str) -> str:
    return f"attack.{op}.{segment}"


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise AttackFailed(error) from error
