"""Pixels of 16 or 32 bits, and the one scale on which those of a data set become bytes."""

import logging
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from quorumsgd.errors import InputError

log = logging.getLogger("quorumsgd")

Range = list[float]  # the values of black and of white
NARROW_RANGE = 16  # shades
USUAL_WHITES = (1, *(2**bits - 1 for bits in range(8, 17)))
LEAST_USED = 1 / 8  # of a usual range


def range_for(extremes: Range | None) -> Range | None:
    """Take the fewest bits that hold all values, so that 12 bits in a file of 16 look as they were meant to.

    Values that are negative, or would use little of that range, run from black to white themselves.
    """
    if extremes is None:
        return None
    least, greatest = extremes
    white = next((white for white in USUAL_WHITES if white >= greatest), greatest)
    if least == greatest:
        return [min(least, 0), white]
    return [0, white] if least >= 0 and greatest - least >= LEAST_USED * white else extremes


def wide_pixels(image: Image.Image) -> NDArray[Any] | None:
    """Return the upright image's values without any alpha, or None if they are bytes."""
    if _is_wide_grey(image):
        return np.asarray(ImageOps.exif_transpose(image))
    if not _is_wide_colour(image):
        return None
    return (_one_byte(image, is_high=True).astype(np.uint16) << 8 | _one_byte(image, is_high=False))[..., :3]


@dataclass
class Shading:
    """Without a range, white is the most that the type holds, or 1 for floats."""

    range: Range | None
    is_quiet: bool = False  # as it is after one warning

    def upright_in_bytes(self, image: Image.Image, name: str) -> Image.Image:
        """Pillow would clip wider pixels, not scale them."""
        pixels = wide_pixels(image) if self.range or _is_wide_grey(image) else None
        if pixels is None:
            return ImageOps.exif_transpose(image)
        scaled = Image.fromarray(self.shades(pixels, name))
        if image.mode == "RGBA":
            scaled.putalpha(Image.fromarray(_one_byte(image, is_high=True)[..., 3]))
        return scaled

    def shades(self, pixels: NDArray[Any], name: str) -> NDArray[np.uint8]:
        """A pixel that is NaN becomes black."""
        black, white = self.range or (0, 1 if pixels.dtype.kind == "f" else 65535)
        if self.range:
            pixels = np.nan_to_num(pixels.astype(np.float64), nan=black, posinf=white, neginf=black)
        least, greatest = pixels.min(), pixels.max()
        has = (
            f"the image {name} has pixels from {least:g} to {greatest:g}, and black to white is {black:g} to {white:g}"
        )
        is_inside = black <= least <= greatest <= white
        if self.range:
            shades = np.round((pixels.clip(black, white) - black) * 255 / (white - black))
        elif is_inside:
            shades = np.round(pixels * 255) if white == 1 else pixels // 257
        else:
            raise InputError(f"data: {has}. Scale the images, or train with data.pixel_range: auto.")
        is_blank = least < greatest and np.ptp(shades) <= (0 if self.range else NARROW_RANGE)
        if (is_blank or not is_inside) and not self.is_quiet:
            log.warning(f"{has}, so detail is lost. Scale such images, or train with another data.pixel_range.")
            self.is_quiet = True
        return np.ascontiguousarray(shades, np.uint8)


def _is_wide_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_wide_colour(image: Image.Image) -> bool:
    """Only a file that is not yet decoded can tell."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and getattr(image, "filename", "") and re.search("'RGB[AX]?;16[BLN]'", repr(tiles[0][3])))


def _one_byte(image: Any, is_high: bool) -> NDArray[np.uint8]:
    """Of 16-bit colour Pillow keeps the high bytes. Told the opposite byte order, it keeps the low ones."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(tile: Any) -> Any:
        layout, *rest = [tile[3]] if isinstance(tile[3], str) else tile[3]
        return getattr(tile, "_make", tuple)([*tile[:3], (layout[:-1] + opposite[layout[-1]], *rest)])

    with Image.open(image.filename) as again:
        if not is_high:
            again.tile = list(map(swapped, again.tile))
        return np.asarray(ImageOps.exif_transpose(again))
