from dataclasses import dataclass, replace

from quorumsgd.attacks.backdoor import Backdoor
from quorumsgd.attacks.base import Setting
from quorumsgd.attacks.trigger import Pattern
from quorumsgd.data.samples import Batch
from quorumsgd.data.shard import Shard
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count


@ATTACKS.register("dba")
@dataclass(frozen=True, kw_only=True)
class Dba(Backdoor):
    """`backdoor`, where each attacker trains on only a part of the trigger, and success is measured with all of it.

    The trigger's pixels are divided into `parts` parts, or into one for each attacker if there are fewer attackers. The
    parts are dealt to the attackers in turn.

    The defaults are those of `backdoor`, and fit 8 x 8 images. For the authors' trigger and fraction of each batch on
    MNIST, set `size: 4`, `fraction: 0.3125` and `target: 2`. The authors' attackers also train for more epochs than
    honest workers, and scale their update by 100 when they attack only once.

    Source: Xie et al. 2020, [DBA: Distributed Backdoor Attacks against Federated
    Learning](https://openreview.net/forum?id=rkgyS0VFvr).
    """

    trigger: Pattern = "bars"
    parts: Count = 4

    def poison(self, shard: Shard, setting: Setting) -> Shard:
        parts, count = min(self.parts, setting.attackers), self._marked(shard)
        part = (shard.rank - setting.first) % parts

        def marked(batch: Batch, *_: object) -> Batch:
            return self._trigger.applied_in_part(batch, setting.data, count, part, parts)

        return replace(shard.without_prior(), alter=marked)
