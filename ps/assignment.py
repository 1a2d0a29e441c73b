"""Which worker gets which of a round's open shards."""

from collections import Counter, defaultdict
from collections.abc import Collection, Set
from dataclasses import dataclass, field

from quorumsgd.messages import Failure

TRIES = 2  # of a worker that fails, before the round pauses. So no two can pass a shard back and forth for ever


@dataclass
class Assignment:
    """It lasts for one round's questions. A worker that has failed in them gets only what nobody else can take."""

    stand_ins: dict[int, int]  # who last took each shard over. It stays with that worker, which has its data at hand
    failures: dict[int, Failure] = field(default_factory=dict)  # each worker's latest
    overflows: dict[int, dict[int, Failure]] = field(default_factory=lambda: defaultdict(dict))  # by shard and worker
    tries: Counter[int] = field(default_factory=Counter)  # that have failed since the last pause

    def note_failure(self, worker: int, shard: int, failure: Failure) -> None:
        self.failures[worker] = failure
        if failure.overflow:  # the batch may be to blame, and not the worker
            self.overflows[shard][worker] = failure
        else:
            self.tries[worker] += 1

    def next_wave(self, shards: Collection[int], idle: Set[int], resting: Set[int]) -> dict[int, int]:
        """Return a shard for each of as many workers as can take one."""
        sound = idle - self.failures.keys()
        for workers in (sound - resting, sound, {worker for worker in idle if self.tries[worker] < TRIES}):
            if wave := self._matched(shards, workers):
                return wave
        return {}

    def _matched(self, shards: Collection[int], workers: Set[int]) -> dict[int, int]:
        wave = {shard: shard for shard in shards if shard in workers and self._may_take(shard, shard)}
        others = [shard for shard in shards if shard not in wave]
        free = dict.fromkeys(sorted(workers - wave.keys()) if others else ())
        for has_first_choice in (True, False):
            for shard in list(others):
                choices = [self.stand_ins.get(shard, shard)] if has_first_choice else free
                worker = next((each for each in choices if each in free and self._may_take(each, shard)), None)
                if worker is not None:
                    wave[worker], self.stand_ins[shard] = shard, worker
                    del free[worker]
                    others.remove(shard)
        return wave

    def _may_take(self, worker: int, shard: int) -> bool:
        return worker not in self.overflows.get(shard, ())
