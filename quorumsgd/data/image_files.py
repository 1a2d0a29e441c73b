"""Images that stay on disk until a batch needs them."""

import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from quorumsgd.data.samples import Indices, Labelled
from quorumsgd.data.wide_pixels import NARROW_RANGE, Range, Shading, wide_pixels
from quorumsgd.errors import InputError, printable, shown

log = logging.getLogger("quorumsgd")

MOST_NAMED = 10  # files in one warning
VERIFIED_UP_TO = 10_000  # a larger set would take too long to read before training starts
MOST_HASHED_BYTES = 1 << 32  # of a larger set, the fingerprint has every file's size and some files' content
Listing = list[tuple[str, int]]  # paths and labels

_warn_once = cache(log.warning)  # a site lists its folder for the survey, and again to train


class ImageFiles(Labelled):
    def __init__(
        self, listing: Listing, shape: tuple[int, ...], verify: bool | None = None, pixel_range: Range | None = None
    ) -> None:
        super().__init__(np.array([label for _, label in listing], np.int64))
        # One array, since touching a list of strings would copy its pages into every forked worker.
        self._paths = np.array([os.fsencode(path) for path, _ in listing])
        self._shape, self._shading = shape, Shading(pixel_range)
        if verify or verify is None and len(listing) <= VERIFIED_UP_TO:
            for path, _ in listing:
                read_image(path, shape, self._shading)

    def stored(self, indices: Indices) -> Tensor:
        paths = map(os.fsdecode, self._paths[indices])
        return torch.from_numpy(np.stack([read_image(path, self._shape, self._shading) for path in paths]))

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


def read_image(path: str, shape: tuple[int, ...] | None = None, shading: Shading | None = None) -> NDArray[np.uint8]:
    """Return (channels, height, width) bytes, scaled and cropped around the centre to `shape` if one is given."""
    with _opened(path) as image:
        return pixels_of(image, path, shape, shading or Shading(None))


def extremes_of(listing: Listing) -> Range | None:
    """Return the least and the greatest value in the images of over 8 bits, if there are any."""
    found = []
    for path, _ in listing[:: max(1, math.ceil(len(listing) / VERIFIED_UP_TO))]:
        with _opened(path) as image:
            pixels = wide_pixels(image)
        if pixels is not None and len(known := pixels[np.isfinite(pixels)]):
            found += [float(known.min()), float(known.max())]
    return [min(found), max(found)] if found else None


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own
        raise _unreadable(path, error) from None


def pixels_of(opened: Image.Image, name: str, shape: tuple[int, ...] | None, shading: Shading) -> NDArray[np.uint8]:
    image = shading.upright_in_bytes(opened, name)
    grey = image.mode in ("1", "L", "LA") if shape is None else shape[0] == 1
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    if shape is not None and image.size != (shape[2], shape[1]):
        image = ImageOps.fit(image, (shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _unreadable(path: str, problem: object) -> InputError:
    return InputError(f"data: the image {path} is missing or corrupt ({problem}). Replace or remove it.")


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


def check_range(listing: Listing, shape: tuple[int, ...], pixel_range: Range | None) -> None:
    """Warn of a set whose images are all but blank."""
    shading = Shading(pixel_range, is_quiet=True)
    some = [read_image(path, shape, shading) for path, _ in listing[:: max(1, len(listing) // 16)]]
    if some and np.ptp(some) <= NARROW_RANGE:
        log.warning(
            f"images such as {listing[0][0]} use only the shades {np.min(some)} to {np.max(some)} of 255, so detail is "
            "lost. Scale them to their type's whole range, or save them as arrays for the data set npz."
        )


def list_images(
    folder: Path,
    classes: Sequence[str],
    allow_empty: bool = False,
    suffixes: Collection[str] | None = None,
    warn: bool = True,
) -> Listing:
    """List the images at any depth below each class folder, and `warn` of the other files."""
    labels, listing = {name: label for label, name in enumerate(classes)}, []
    names, endings = class_names(folder), _endings(suffixes)
    left_out = [str(path) for path in folder.iterdir() if path.name.lower().endswith(endings) and path.is_file()]
    for name in names:
        if name not in labels:
            raise InputError(f"data: {folder / name} is none of the {len(classes)} known classes. Rename or remove it.")
        paths, others = _files_below(folder / name, endings)
        if not paths and not allow_empty:
            only = f", only files such as {shown(Path(others[0]).name)}" if others else ""
            raise InputError(f"data: the class folder {folder / name} has no images{only}. Fill or remove it.")
        listing += [(path, labels[name]) for path in paths]
        left_out += others
    if warn:
        _warn_of(left_out, folder, "an image in a class folder")
    if not listing:
        raise InputError(f"data: {folder} has no images. Put each class's images in a folder of its own.")
    return listing


def images_below(folder: Path) -> list[str]:
    paths, others = _files_below(folder, _endings(None))
    _warn_of(others, folder, "an image")
    return paths


def _endings(suffixes: Collection[str] | None) -> tuple[str, ...]:
    """By default, those of all formats that Pillow decodes. Some it only writes, or only identifies."""
    if suffixes is not None:
        return tuple("." + suffix.lower().removeprefix(".") for suffix in suffixes)
    formats = Image.registered_extensions()
    stubs = {stub.format for stub in ImageFile.StubImageFile.__subclasses__()}
    # The reader of JPEG takes MPO too. For EPS, Pillow would have to run Ghostscript.
    decoded = (Image.OPEN.keys() | {"MPO"}) - stubs - {"MPEG", "EPS"}
    return tuple(suffix for suffix, name in formats.items() if name in decoded)


def _files_below(folder: Path, endings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the images, and what is left out: other files, and links to folders, which may form a loop."""
    images, others = list[str](), list[str]()
    for parent, children, files in os.walk(folder):
        children[:] = [child for child in children if not _is_stray(child)]
        others += [f"{parent}/{child}" for child in children if os.path.islink(f"{parent}/{child}")]
        for file in files:
            if not _is_stray(file):
                (images if file.lower().endswith(endings) else others).append(f"{parent}/{file}")
    return sorted(images), others


def _warn_of(left_out: list[str], folder: Path, wanted: str) -> None:
    """The first of each suffix is named before any second."""
    paths = sorted(path for path in left_out if not _is_stray(os.path.basename(path)))
    firsts = {os.path.splitext(path)[1].lower(): path for path in reversed(paths)}
    named = list(dict.fromkeys([*sorted(firsts.values()), *paths]))[: max(MOST_NAMED, len(firsts))]
    if named:
        listed = printable(", ".join(os.path.relpath(path, folder) for path in named), 1000)
        more = f" and {len(paths) - len(named):,} more" if len(paths) > len(named) else ""
        _warn_once(f"left out of {folder}: {listed}{more}. To use one, make it {wanted}, with a suffix such as .png.")


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
