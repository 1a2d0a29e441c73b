"""What a Hugging Face model says of itself, as far as its data has to follow that."""

from dataclasses import dataclass
from typing import Literal

Head = Literal["classification", "token_classification"]


@dataclass(frozen=True)
class Pretrained:
    source: str | None = None  # a name on the hub, or a folder
    head: Head | None = None  # if it has one that was trained
    classes: tuple[str, ...] = ()  # of that head, in the order of its outputs
    pad_token_id: int | None = None
    positions: int | None = None  # how many tokens it takes at most
    is_encoder_decoder: bool = False
    has_auxiliary_loss: bool = False  # such as the one that balances a mixture of experts

    def classes_of(self, head: Head | None) -> tuple[str, ...]:
        return self.classes if head == self.head else ()
