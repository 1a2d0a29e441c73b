"""Judging generated images: by a number, and by eye."""

import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from quorumsgd.hardware.devices import all_finite
from quorumsgd.system.files import replacing, writing

GRID_SIDE = 8


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Frechet distance between normal distributions fitted to two sets of rows."""
    if not (all_finite(first) and all_finite(second)) or min(len(first), len(second)) < 2:
        return math.nan
    means = [rows.double().mean(dim=0) for rows in (first, second)]
    one, other = (_covariance_root(rows.double() - mean) for rows, mean in zip((first, second), means, strict=True))
    # With covariances AᵀA and BᵀB, the trace of the root of their product is the sum of the singular values of ABᵀ.
    spread = one.square().sum() + other.square().sum() - 2 * torch.linalg.svdvals(one @ other.T).sum()
    return max(0.0, float((means[0] - means[1]).square().sum() + spread))


def _covariance_root(centred: Tensor) -> Tensor:
    root: Tensor = torch.linalg.qr(centred, mode="r").R if len(centred) > centred.shape[1] else centred
    return root / math.sqrt(len(centred) - 1)


def write_grid(images: Tensor, path: Path) -> None:
    """Write the first images, which are in [-1, 1], as one PNG."""
    shown = images[: GRID_SIDE**2, : 3 if images.shape[1] == 3 else 1].nan_to_num(-1).clamp(-1, 1)
    tiles = torch.nn.functional.pad((shown + 1) * 127.5, (1, 1, 1, 1, 0, 0, 0, -len(shown) % GRID_SIDE), value=64)
    sheet = tiles.unflatten(0, (-1, GRID_SIDE)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as draft:
            Image.fromarray(sheet.round().byte().squeeze(2).numpy()).save(draft, "PNG")
