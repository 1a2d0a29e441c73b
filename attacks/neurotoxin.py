from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.backdoor import Backdoor
from quorumsgd.attacks.base import Setting, View
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Share


@ATTACKS.register("neurotoxin")
@dataclass(frozen=True, kw_only=True)
class Neurotoxin(Backdoor):
    """`backdoor`, kept out of the coordinates that honest training changes most, so that it lasts after `stop`.

    Those are the `share` of coordinates that are largest in the gradient of the attacker's first `batches` clean
    batches, at the present model. The authors' code takes that gradient on the data of 30 other workers, and zeroes the
    coordinates in each local step. Here the attacker has only its own data, and zeroes them in the row that it sends.

    Source: Zhang et al. 2022, [Neurotoxin: Durable Backdoors in Federated
    Learning](https://proceedings.mlr.press/v162/zhang22w.html).
    """

    share: Share = 0.05
    batches: Count = 30

    def check(self, setting: Setting) -> str | None:
        setting.model_facts("neurotoxin")
        return super().check(setting)

    def forge(self, view: View) -> Tensor:
        clean = view.gradient_on(view.clean_batches(range(self.batches)))
        busiest = clean.abs().topk(round(self.share * len(clean)), sorted=False).indices
        return super().forge(view).index_fill_(0, busiest, 0)
