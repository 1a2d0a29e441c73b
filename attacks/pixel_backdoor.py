from dataclasses import dataclass
from typing import Literal

from quorumsgd.attacks.edge import Edge
from quorumsgd.registry import ATTACKS


@ATTACKS.register("pixel_backdoor")
@dataclass(frozen=True, kw_only=True)
class PixelBackdoor(Edge):
    """`edge`, with the whole push spent on the few weights that read the trigger's pixels.

    A rule that judges by distances lets a push of a certain length through, even if it is all in a few coordinates. The
    model must begin with a linear layer on the flattened image, as `mlp` does.

    Source: this project.
    """

    goal: Literal["pixel_backdoor"] = "pixel_backdoor"
