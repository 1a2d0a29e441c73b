import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, Setting, View, only_class
from quorumsgd.attacks.defence import Defence
from quorumsgd.attacks.edge import hardest_push
from quorumsgd.errors import InputError
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Index


@ATTACKS.register("tie")
@dataclass(frozen=True, kw_only=True)
class Tie(InformedAttack):
    """Pulls the output weights of similar classes together, so that the model cannot tell those classes apart.

    The whole push goes to the output layer, and the attackers search for its strength as in `edge`. Each of the
    `groups` lists classes to pull together, as in `[[0, 2, 4, 6], [5, 7, 9]]` for Fashion-MNIST's tops and shoes.
    Without groups, each class is pulled toward the class whose weights are most like its own. `guarded` limits each
    block of the model separately, so against that rule the attack also shrinks the weights of all other blocks.

    Source: this project.
    """

    groups: tuple[tuple[Index, ...], ...] = ()

    def check(self, setting: Setting) -> str | None:
        _output_weights(setting)
        classes = setting.classes("tie")
        for group in self.groups:
            if len(set(group)) < 2 or max(group) >= classes:
                raise InputError(
                    f"attack.groups has {list(group)}. Give each group two or more classes from 0 to {classes - 1}."
                )
        return None

    def claimed_counts(self, counts: list[int]) -> list[int]:
        return only_class(self.groups[0][-1] if self.groups else 0, counts)

    def forge(self, view: View) -> Tensor:
        return hardest_push(view, self.aim(view))

    def aim(self, view: View) -> Tensor:
        place = _output_weights(view.setting)
        weights = view.parameters()[place].view(view.setting.classes("tie"), -1)
        aim = view.parameters().clone()
        for block in Defence(view).blocks:
            if block.columns.start <= place.start < block.columns.stop:
                aim[block.columns] = 0
        aim[place] = (weights - self._tied(weights)).flatten()
        return aim

    def _tied(self, weights: Tensor) -> Tensor:
        if not self.groups:
            directions = torch.nn.functional.normalize(weights, dim=1)
            likeness = (directions @ directions.T).fill_diagonal_(-math.inf)
            return weights[likeness.argmax(dim=1)]
        tied = weights.clone()
        for group in map(list, self.groups):
            tied[group] = weights[group].mean(dim=0)
        return tied


def _output_weights(setting: Setting) -> slice:
    facts, classes = setting.model_facts("tie"), setting.classes("tie")
    matrices = [name for name, shape in facts.shapes.items() if len(shape) > 1]
    if not matrices or facts.shapes[matrices[-1]][0] != classes:
        raise InputError(
            f"attack tie needs a model whose last trained layer has weights for each of the {classes} classes. "
            "Set another attack or model."
        )
    return facts.layers[matrices[-1]]
