from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from quorumsgd.attacks.base import Attack, Setting
from quorumsgd.data.image_files import ImageFiles, class_names, list_images
from quorumsgd.data.samples import Batch, Images, Indices, Labelled
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Share
from quorumsgd.streams import numpy_stream


@ATTACKS.register("lotka_volterra", "lv", "corrupt_images")
@dataclass(frozen=True, kw_only=True)
class LotkaVolterra(Attack):
    """Trains normally, but on images that are warped along a predator-prey flow.

    `share` is the fraction of the attacker's images to warp, which the seed chooses, and `time` is how long the flow
    runs. The warp comes before any augmentation, and the labels do not change. With `folder`, the attacker trains on
    the images in that folder instead. It must have a subfolder for each class, as `quorumsgd corrupt` writes them.

    Source: Almasi et al. 2024, [Flag Aggregator: Scalable Distributed Training under Failures and Augmented Losses
    using Convex Optimization](https://arxiv.org/abs/2302.05865).
    """

    share: Share = 1.0
    time: Annotated[float, Field(gt=0, le=0.1)] = 0.01
    folder: Path | None = None

    kind = "data"

    def check(self, setting: Setting) -> str | None:
        _, height, width = setting.image_shape("lotka_volterra")
        if self.folder is not None:
            _prepared(self.folder, setting)
        elif height != width:
            raise InputError(f"attack lotka_volterra warps square images, and these are {height} x {width}. Crop them.")
        return None if self.share or self.folder else "share is 0, so no image is warped. Set attack.share above 0."

    def wants_plain(self, is_worse: bool) -> None:
        """These workers are honest."""

    def poison(self, shard: Shard, setting: Setting) -> Shard:
        if self.folder is not None:
            prepared, numbered = _prepared(self.folder, setting)
            if numbered and len(prepared) == len(shard.samples):
                return replace(shard, samples=prepared)  # written from this data, so the worker keeps its share
            dealt = numpy_stream(setting.seed, "prepared").permutation(len(prepared))[shard.rank :: setting.workers]
            return replace(shard.without_prior(), samples=prepared, indices=dealt, balance=None)
        faulty = np.zeros(len(shard.samples), bool)
        shuffled = numpy_stream(setting.seed, "faulty", shard.rank).permutation(shard.indices)
        faulty[shuffled[: round(self.share * len(shuffled))]] = True
        images = shard.samples
        if isinstance(images, Images):
            return replace(shard, samples=Images(_Warped(images, faulty, self.time), images.pixels, images.augment))

        def alter(batch: Batch, indices: Indices, number: int) -> Batch:
            return Batch(warp(batch.inputs, faulty[indices], self.time, setting.data.black_and_white[0]), batch.targets)

        return replace(shard, alter=alter)


class _Warped(Labelled):
    def __init__(self, source: Labelled, faulty: NDArray[np.bool_], time: float) -> None:
        super().__init__(source.targets)
        self._source, self._faulty, self._time = source, faulty, time

    def stored(self, indices: Indices) -> Tensor:
        return warp(self._source.stored(indices), self._faulty[indices], self._time, 0)


def warp(images: Tensor, faulty: NDArray[np.bool_], time: float, black: Tensor | int) -> Tensor:
    rows, columns, inside = map(torch.from_numpy, sources(images.shape[-1], time))
    warped = torch.where(inside, images[..., rows, columns], black)
    return torch.where(torch.from_numpy(faulty).view(-1, 1, 1, 1), warped, images)


@cache
def sources(side: int, time: float) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the row and column that each pixel copies, and whether those lie in the image."""
    from scipy.integrate import solve_ivp

    def flow(_: float, flat: NDArray[Any]) -> Any:
        u, v = flat.reshape(2, -1)
        brake = 1 + (np.hypot(u, v) / (20 * side)) ** 8  # far outside the image, some paths run off to infinity
        return np.concatenate([(2 / 3 * u - 4 / 3 * u * v) / brake, (u * v - v) / brake])

    start = side / 2 - np.indices((side, side))
    end = solve_ivp(flow, (0, time), start.ravel(), t_eval=[time], rtol=1e-9, atol=1e-9).y.reshape(start.shape)
    source = np.trunc(side / 2 - end).astype(np.int64)
    inside = ((source >= 0) & (source < side)).all(axis=0)
    return source[0] * inside, source[1] * inside, inside


def _prepared(folder: Path, setting: Setting) -> tuple[Images, bool]:
    """Return a folder's images, and whether their names are the numbers of the samples that they were made from."""
    pixels, names = setting.data.pixels, class_names(folder)
    if pixels is None:
        raise InputError("attack.folder needs data whose normalisation is known. Remove it to warp on the fly.")
    if len(names) != setting.classes("lotka_volterra"):
        raise InputError(
            f"attack.folder: {folder} has {len(names)} class folders, not {setting.data.classes}. Mend it."
        )
    listing = list_images(folder, names, allow_empty=True)
    if len(listing) < setting.workers:
        raise InputError(f"attack.folder: {folder} has {len(listing)} images, fewer than there are workers. Add some.")
    by_stem = {Path(path).stem: (path, label) for path, label in listing}
    numbered = by_stem.keys() == set(map(str, range(len(listing))))
    listing = [by_stem[str(index)] for index in range(len(listing))] if numbered else listing
    files = ImageFiles(listing, setting.image_shape("lotka_volterra"))
    augment = isinstance(setting.data.train, Images) and setting.data.train.augment
    return Images(files, replace(pixels, full=255), augment), numbered
