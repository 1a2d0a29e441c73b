from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.backdoor import Backdoor
from quorumsgd.attacks.base import Setting, View
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Share


@ATTACKS.register("neurotoxin")
@dataclass(frozen=True, kw_only=True)
class Neurotoxin(Backdoor):
    """`backdoor`, but it avoids the coordinates that honest training changes most, so that it lasts after `stop`.

    The attacker computes the gradient of its first `batches` clean batches at the current model, and finds the fraction
    `share` of the coordinates in which that gradient is largest. It sets those coordinates to zero in the update that
    it sends. The authors' code takes the gradient on the data of 30 other workers instead, and zeroes the coordinates
    in each local step.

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
