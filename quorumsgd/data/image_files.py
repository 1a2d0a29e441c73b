"""Images that stay on disk until a batch needs them."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from quorumsgd.data.samples import Indices, Labelled
from quorumsgd.errors import InputError

log = logging.getLogger("quorumsgd")

NARROW_RANGE = 16
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
VERIFIED_UP_TO = 10_000  # a larger set would take too long to read before training starts
MOST_HASHED_BYTES = 1 << 32  # of a larger set, the fingerprint has every file's size and some files' content
Listing = list[tuple[str, int]]  # paths and labels


class ImageFiles(Labelled):
    def __init__(self, listing: Listing, shape: tuple[int, ...], verify: bool | None = None) -> None:
        super().__init__(np.array([label for _, label in listing], np.int64))
        # One array, since touching a list of strings would copy its pages into every forked worker.
        self._paths = np.array([os.fsencode(path) for path, _ in listing])
        self._shape = shape
        if verify or verify is None and len(listing) <= VERIFIED_UP_TO:
            for path, _ in listing:
                read_image(path, shape)

    def stored(self, indices: Indices) -> Tensor:
        return torch.from_numpy(np.stack([read_image(os.fsdecode(path), self._shape) for path in self._paths[indices]]))

    def some(self, rows: Indices) -> Self:
        chosen = super().some(rows)
        chosen._paths = self._paths[rows]
        return chosen

    def content(self) -> Iterator[NDArray[Any] | bytes]:
        """The files stand for the pixels, since JPEG decoders differ between hosts."""
        yield self.targets
        try:
            sizes = np.array([os.path.getsize(path) for path in self._paths], np.int64)
            yield sizes
            for path in self._paths[:: max(1, math.ceil(sizes.sum() / MOST_HASHED_BYTES))]:
                yield Path(os.fsdecode(path)).read_bytes()
        except OSError as error:
            raise _unreadable(os.fsdecode(error.filename or ""), error.strerror) from None


def read_image(path: str, shape: tuple[int, ...] | None = None) -> NDArray[np.uint8]:
    """Return (channels, height, width) bytes, scaled and cropped around the centre to `shape` if one is given."""
    try:
        with Image.open(path) as opened:
            return pixels_of(opened, path, shape)
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own
        raise _unreadable(path, error) from None


def pixels_of(opened: Image.Image, name: str, shape: tuple[int, ...] | None) -> NDArray[np.uint8]:
    image = _in_bytes(ImageOps.exif_transpose(opened), name)
    grey = image.mode in ("1", "L", "LA") if shape is None else shape[0] == 1
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    if shape is not None and image.size != (shape[2], shape[1]):
        image = ImageOps.fit(image, (shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _unreadable(path: str, problem: object) -> InputError:
    return InputError(f"data: the image {path} is missing or corrupt ({problem}). Replace or remove it.")


def _in_bytes(image: Image.Image, path: str) -> Image.Image:
    """Pillow would clip wider pixels, not scale them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    pixels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise InputError(
            f"data: the image {path} has pixels from {pixels.min():g} to {pixels.max():g}, and those of its kind run "
            f"from 0 to {white}. Scale the images, or save them as arrays for the data set npz."
        )
    return Image.fromarray((np.round(pixels * 255) if white == 1 else pixels // 257).astype(np.uint8))


def _on_a_ground(image: Image.Image) -> Image.Image:
    """White, as a viewer shows it, unless the drawing is white too. Some programs leave all of a photo's alpha 0."""
    darkest, lightest = image.convert("L").getextrema()
    if darkest != lightest and image.getchannel("A").getbbox() is None:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if darkest == 255 else "white"), image)


def subfolders(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not _is_stray(entry.name))
    except OSError as error:
        raise InputError(f"data: cannot read the folder {folder}: {error.strerror}. Mend the path.") from None


def class_names(folder: Path) -> list[str]:
    if not (names := subfolders(folder)):
        raise InputError(f"data: {folder} has no class folders. Put each class's images in a folder of its own.")
    return names


def check_range(listing: Listing, shape: tuple[int, ...]) -> None:
    """Warn of images that are all but blank once they are bytes, as 12 bits in a file of 16 are."""
    some = [read_image(path, shape) for path, _ in listing[:: max(1, len(listing) // 16)]]
    if some and np.ptp(some) <= NARROW_RANGE:
        log.warning(
            f"images such as {listing[0][0]} use only the shades {np.min(some)} to {np.max(some)} of 255, so detail is "
            "lost. Scale them to their type's whole range, or save them as arrays for the data set npz."
        )


def list_images(folder: Path, classes: Sequence[str], allow_empty: bool = False) -> Listing:
    """List the images at any depth below each class folder. Other files, and hidden ones, are ignored."""
    labels, listing = {name: label for label, name in enumerate(classes)}, []
    for name in class_names(folder):
        if name not in labels:
            raise InputError(f"data: {folder / name} is none of the {len(classes)} known classes. Rename or remove it.")
        paths = images_below(folder / name)
        if not paths and not allow_empty:
            raise InputError(f"data: the class folder {folder / name} has no images. Fill or remove it.")
        listing += [(path, labels[name]) for path in paths]
    if not listing:
        raise InputError(f"data: {folder} has no images. Put each class's images in a folder of its own.")
    return listing


def images_below(folder: Path) -> list[str]:
    paths = []
    for parent, children, files in os.walk(folder):
        children[:] = [child for child in children if not _is_stray(child)]
        paths += [f"{parent}/{file}" for file in files if file.lower().endswith(SUFFIXES) and not _is_stray(file)]
    return sorted(paths)


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
