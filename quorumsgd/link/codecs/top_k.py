import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.hardware.devices import move
from quorumsgd.link.codecs.base import Codec, Layout
from quorumsgd.messages import Tensors
from quorumsgd.registry import CODECS


@CODECS.register("top_k")
@dataclass(frozen=True, kw_only=True)
class TopK(Codec):
    """The largest `share` of the numbers, each as a bfloat16 and an index: at 0.01, 67 times fewer bytes."""

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.01

    is_sparse = True

    def layout(self, length: int) -> Layout:
        count = max(1, math.ceil(round(self.share * length, 9)))
        return {"indices": (count, torch.int32 if length <= 2**31 else torch.int64), "values": (count, torch.bfloat16)}

    def encode(self, vector: Tensor, estimate: Tensor) -> dict[str, Tensor]:
        count, dtype = self.layout(len(vector))["indices"]
        difference = vector - estimate
        indices = difference.abs().topk(count, sorted=False).indices.sort().values  # NaN counts as the largest
        return {"indices": indices.to(dtype), "values": difference[indices].bfloat16()}

    def decode(self, code: Tensors, estimate: Tensor, out: Tensor) -> Tensor:
        indices, values = (move(code[name], out.device) for name in ("indices", "values"))
        out.copy_(estimate)[indices] += values.to(out.dtype)
        return out

    def flaw(self, code: Tensors, length: int) -> str | None:
        if problem := super().flaw(code, length):
            return problem
        indices = code["indices"]
        if int(indices[0]) < 0 or int(indices[-1]) >= length or (indices[1:] <= indices[:-1]).any():
            return f"its indices do not ascend within 0 to {length - 1}"
        return None
