from dataclasses import replace

from quorumsgd.attacks.base import Attack, Setting
from quorumsgd.data.samples import Batch
from quorumsgd.data.shard import Shard
from quorumsgd.registry import ATTACKS


@ATTACKS.register("label_flip")
class LabelFlip(Attack):
    """Trains normally on its own data, but with each label y replaced by C - 1 - y, where C is the number of classes.

    Source: Fang et al. 2020, [Local Model Poisoning Attacks to Byzantine-Robust Federated
    Learning](https://arxiv.org/abs/1911.11815).
    """

    kind = "data"
    needs_labels = True

    def check(self, setting: Setting) -> str | None:
        return "there is one class, so no label changes." if setting.classes("label_flip") == 1 else None

    def poison(self, shard: Shard, setting: Setting) -> Shard:
        last = setting.classes("label_flip") - 1

        def flipped(batch: Batch, *_: object) -> Batch:
            return Batch(batch.inputs, batch.targets.where(batch.targets < 0, last - batch.targets))

        return replace(shard.without_prior(), alter=flipped)
