"""Whether torch may compute float32 with fewer bits, as in TF32.

Torch has two sets of switches for it, and reading the older raises an error while they disagree. So both are set.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import torch

_backends: Any = torch.backends
OPERATIONS = (
    *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
)


class Fp32Precision(NamedTuple):
    cudnn_allows_tf32: bool
    of_matmul: str
    of_operations: tuple[str, ...]  # the newer switches

    @classmethod
    def current(cls) -> Self:
        """An older switch that cannot be read is taken to have its default."""
        cudnn_allows_tf32, of_matmul = True, "highest"
        with suppress(RuntimeError):
            cudnn_allows_tf32 = torch.backends.cudnn.allow_tf32
        with suppress(RuntimeError):
            of_matmul = torch.get_float32_matmul_precision()
        return cls(cudnn_allows_tf32, of_matmul, tuple(operation.fp32_precision for operation in OPERATIONS))

    def apply(self) -> None:
        torch.backends.cudnn.allow_tf32 = self.cudnn_allows_tf32
        torch.set_float32_matmul_precision(self.of_matmul)
        for operation, precision in zip(OPERATIONS, self.of_operations, strict=True):
            operation.fp32_precision = "none"  # it then follows torch.backends.fp32_precision
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


FULL_PRECISION = Fp32Precision(False, "highest", ("ieee",) * len(OPERATIONS))


@contextmanager
def fp32_precision_kept() -> Iterator[None]:
    before = Fp32Precision.current()
    try:
        yield
    finally:
        if Fp32Precision.current() != before:
            before.apply()
