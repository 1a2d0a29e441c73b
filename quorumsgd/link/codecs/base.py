"""What a codec is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from quorumsgd.errors import shown
from quorumsgd.messages import Tensors
from quorumsgd.traits import Trait, Traits

Layout = Mapping[str, tuple[int, torch.dtype]]  # the length and dtype of each part of a code


class Codec(ABC):
    """Its fields are its options. It draws nothing and keeps nothing."""

    traits: ClassVar[Traits] = Traits(
        needs={Trait.ESTIMATES: "", Trait.UNROUNDED_WIRE: "a codec rounds already"},
        lacks={
            Trait.REPEATABLE: "a code jumps when an update changes in its last bit, so an allowance for other hardware "
            "would let a liar through"
        },
    )
    is_sparse: ClassVar[bool] = False  # so that most of an estimate is many rounds old

    @abstractmethod
    def layout(self, length: int) -> Layout: ...

    @abstractmethod
    def encode(self, vector: Tensor, estimate: Tensor) -> dict[str, Tensor]:
        """Return the code of `vector - estimate`. If that is not finite, neither is what the code decodes to."""

    @abstractmethod
    def decode(self, code: Tensors, estimate: Tensor, out: Tensor) -> Tensor:
        """Write the next estimate to `out`, which may be `estimate`, and return it.

        Sender and receiver both do this, and must get the same bits on any hardware. So only the last addition rounds.
        """

    def flaw(self, code: Tensors, length: int) -> str | None:
        """Say why a peer's code must not be decoded."""
        layout = self.layout(length)
        if code.keys() != layout.keys():
            return f"its code has the parts {shown(sorted(code))}, not {sorted(layout)}"
        for name, (count, dtype) in layout.items():
            part = code[name]
            if part.layout != torch.strided or part.shape != (count,) or part.dtype != dtype:
                return (
                    f"wrong shape or dtype: {name} has {tuple(part.shape)} of {part.dtype}, not ({count},) of {dtype}"
                )
        return None

    def nbytes(self, length: int) -> int:
        return sum(count * dtype.itemsize for count, dtype in self.layout(length).values())
