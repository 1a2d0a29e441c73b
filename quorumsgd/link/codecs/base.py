"""What a codec is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from quorumsgd.errors import shown
from quorumsgd.hardware.devices import move
from quorumsgd.messages import Tensors
from quorumsgd.traits import Trait, Traits

Layout = Mapping[str, tuple[int, torch.dtype]]  # the length and dtype of each part of a code

LEAST_GAP = 2.0**-60  # its square is still a float32, so a gap that is not zero has a length


class Codec(ABC):
    """Its fields are its options. It draws nothing and keeps nothing."""

    is_sparse: ClassVar[bool] = False  # so that most of an estimate is many rounds old

    @property
    def traits(self) -> Traits:
        needs = {Trait.ESTIMATES: "", Trait.UNROUNDED_WIRE: "a codec rounds already"}
        lacks = {Trait.COLUMNS: "its code depends on the whole update"}
        if type(self).shortest_change is Codec.shortest_change:
            lacks[Trait.REPEATABLE] = (
                "without `shortest_change`, a codec cannot tell a false code from one that was only rounded otherwise"
            )
        return Traits(needs, lacks)

    @abstractmethod
    def layout(self, length: int) -> Layout: ...

    @abstractmethod
    def encode(self, vector: Tensor, estimate: Tensor) -> dict[str, Tensor]:
        """Return the code of `vector - estimate`. If that is not finite, neither is what the code decodes to.

        A worker and an auditing server may encode on different devices, so the code must not depend on the hardware.
        """

    @abstractmethod
    def decode(self, code: Tensors, estimate: Tensor, out: Tensor) -> Tensor:
        """Write the next estimate to `out`, which may be `estimate`, and return it.

        Sender and receiver both do this, and must get the same bits on any hardware. So only the last addition rounds.
        """

    def gap(self, code: Tensors, vector: Tensor, estimate: Tensor) -> Tensor:
        """Return the shortest change of `vector` after which it would encode to `code`, which has no `flaw`.

        A code jumps when its vector changes in the last bit, so an audit cannot compare what codes decode to. The gap
        is all zeros only if the vector has this very code. It holds an infinity if no vector has, and never a NaN.
        """
        code = {name: move(part, vector.device).contiguous() for name, part in code.items()}
        own = self.encode(vector, estimate)
        if all(part.view(torch.uint8).equal(code[name].view(torch.uint8)) for name, part in own.items()):
            return torch.zeros_like(vector)
        change = self.shortest_change(code, vector - estimate).nan_to_num_(torch.inf, torch.inf, -torch.inf)
        if change.abs().max() < LEAST_GAP:  # the vector lies on the border between two codes
            change[0] = LEAST_GAP
        return change

    def shortest_change(self, code: Tensors, difference: Tensor) -> Tensor:
        """Return the way from `difference` to the nearest one that has this code, or borders on those that have.

        Where there is none, the result is not finite. Only audits need it.
        """
        raise NotImplementedError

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


def bfloat16_neighbours(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return, in float64, the bfloat16 below and above each of these, which are not negative. Below 0 is 0."""
    bits = sizes.view(torch.int16)
    return (bits - 1).clamp(min=0).view(torch.bfloat16).double(), (bits + 1).view(torch.bfloat16).double()


def rounding_to(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest magnitude that rounds to each bfloat16."""
    below, above = bfloat16_neighbours(sizes)
    return (below + sizes.double()) / 2, (above + sizes.double()) / 2
