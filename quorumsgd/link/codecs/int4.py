from dataclasses import dataclass

from quorumsgd.link.codecs.integers import Integers
from quorumsgd.registry import CODECS


@CODECS.register("int4")
@dataclass(frozen=True, kw_only=True)
class Int4(Integers):
    """Whole numbers from -7 to 7, with a scale for each 64: 7.5 times fewer bytes than float32."""

    bits = 4
