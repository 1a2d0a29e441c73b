"""Which workers run which attack, and at which steps."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from quorumsgd.aggregators.chain import Chain
from quorumsgd.attacks.base import Attack, Evaluate, Foresight, Setting
from quorumsgd.data.shard import Shard
from quorumsgd.record.callbacks import Callback

AFTERMATH = 100  # steps after an attack's last, at which its success is measured again


@dataclass(frozen=True)
class Window:
    start: int = 1
    stop: int | None = None  # the last step that may be in it
    every: int = 1

    def __contains__(self, step: object) -> bool:
        return step in range(self.start, (self.stop or sys.maxsize) + 1, self.every)


@dataclass(frozen=True)
class Campaign:
    attack: Attack
    setting: Setting
    window: Window = Window()

    @property
    def ranks(self) -> range:
        return range(self.setting.first, self.setting.first + self.setting.attackers)

    def poisoned(self, shard: Shard) -> Shard:
        altered = self.attack.poison(shard, self.setting)
        return shard if altered is shard else replace(altered, clean=shard, poisoned_steps=self.window)


@dataclass(frozen=True)
class Campaigns:
    """They take the ranks in turn, from 0 up."""

    each: tuple[Campaign, ...]

    def __iter__(self) -> Iterator[Campaign]:
        return iter(self.each)

    @property
    def stops(self) -> list[int]:
        """The last steps of the attacks with a goal, or of all if none has one. It is empty unless one has a `stop`."""
        scored = [campaign for campaign in self if campaign.attack.has_goal] or self.each
        stops = {campaign.window.stop or campaign.setting.steps for campaign in scored}
        return sorted(stops) if any(campaign.window.stop for campaign in scored) else []

    def against_plain_model(self, chain: Chain, foresight: Foresight) -> "Campaigns":
        settings = (replace(each.setting, chain=chain, foresight=foresight) for each in self)
        return Campaigns(tuple(replace(each, setting=setting) for each, setting in zip(self, settings, strict=True)))

    def of(self, rank: int) -> Campaign | None:
        return next((campaign for campaign in self if rank in campaign.ranks), None)

    def count_among(self, ranks: Iterable[int], step: int) -> int:
        """How many of these workers attack at this step."""
        return sum(rank in campaign.ranks for rank in ranks for campaign in self if step in campaign.window)

    def measure(self, evaluate: Evaluate) -> dict[str, float]:
        """Where several attacks report a score, the highest counts."""
        scores: dict[str, float] = {}
        for campaign in self:
            for name, score in campaign.attack.measure(evaluate, campaign.setting).items():
                scores[name] = max(score, scores.get(name, score))
        return scores


class Aftermath(Callback):
    """Has the model evaluated when attacks stop, and `AFTERMATH` steps after the last, which shows what lasts."""

    def __init__(self, stops: Sequence[int]) -> None:
        self._steps = {*stops, max(stops) + AFTERMATH}

    def wants_evaluation(self, step: int) -> bool:
        return step in self._steps
