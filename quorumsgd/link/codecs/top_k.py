import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.hardware.devices import move
from quorumsgd.link.codecs.base import Codec, Layout, rounding_to
from quorumsgd.link.codecs.largest import largest_differences
from quorumsgd.messages import Tensors
from quorumsgd.registry import CODECS

BISECTIONS = 24  # of the span of one bfloat16, which leaves less than a float32 can tell


@CODECS.register("top_k")
@dataclass(frozen=True, kw_only=True)
class TopK(Codec):
    """Sends the largest `share` of the values, each as a bfloat16 and an index: at 0.01, 67 times fewer bytes."""

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.01

    is_sparse = True

    def layout(self, length: int) -> Layout:
        count = max(1, math.ceil(round(self.share * length, 9)))
        return {"indices": (count, torch.int32 if length <= 2**31 else torch.int64), "values": (count, torch.bfloat16)}

    def encode(self, vector: Tensor, estimate: Tensor) -> dict[str, Tensor]:
        count, dtype = self.layout(len(vector))["indices"]
        indices, values = largest_differences(vector, estimate, count)
        return {"indices": indices.to(dtype), "values": values.bfloat16()}

    def decode(self, code: Tensors, estimate: Tensor, out: Tensor) -> Tensor:
        indices, values = (move(code[name], out.device) for name in ("indices", "values"))
        out.copy_(estimate)[indices] += values.to(out.dtype)
        return out

    def shortest_change(self, code: Tensors, difference: Tensor) -> Tensor:
        """Each number that is sent must round to its value, and some threshold must part those from all others."""
        indices, values = code["indices"], code["values"]
        if not (values.isfinite().all() and difference.isfinite().all()):
            return torch.full_like(difference, torch.inf)
        signs = torch.ones_like(values).copysign(values).double()
        least, most = rounding_to(values.abs())
        sent = difference[indices].double() * signs
        rounding_right = sent.clamp(least, most)
        others = difference.abs()
        others[indices] = 0

        low, high = float(least.min()), float(most.min())
        rivals = others[others > low].double()
        for _ in range(BISECTIONS):  # the squared length of the change is convex in the threshold
            middle = (low + high) / 2
            slope = (middle - sent[rounding_right < middle]).sum() - (rivals - middle).clamp(min=0).sum()
            low, high = (middle, high) if slope < 0 else (low, middle)

        change = difference.clamp(-high, high) - difference
        change[indices] = ((rounding_right.clamp(min=high) - sent) * signs).to(change.dtype)
        return change

    def flaw(self, code: Tensors, length: int) -> str | None:
        if problem := super().flaw(code, length):
            return problem
        indices = code["indices"]
        if int(indices[0]) < 0 or int(indices[-1]) >= length or (indices[1:] <= indices[:-1]).any():
            return f"its indices do not ascend within 0 to {length - 1}"
        return None
