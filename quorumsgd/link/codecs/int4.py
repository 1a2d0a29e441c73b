from dataclasses import dataclass

from quorumsgd.link.codecs.integers import Integers
from quorumsgd.registry import CODECS


@CODECS.register("int4")
@dataclass(frozen=True, kw_only=True)
class Int4(Integers):
    """Sends integers from -7 to 7, with one scale for every 64 values: 7.5 times fewer bytes than float32."""

    bits = 4
