from dataclasses import dataclass

from quorumsgd.link.codecs.integers import Integers
from quorumsgd.registry import CODECS


@CODECS.register("int8")
@dataclass(frozen=True, kw_only=True)
class Int8(Integers):
    """Sends integers from -127 to 127, with one scale for every 64 values: 3.9 times fewer bytes than float32."""

    bits = 8
