"""New images, as files, Pillow's images or arrays, sized and normalised as the training's were."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from quorumsgd.data.image_files import images_below, pixels_of, read_image
from quorumsgd.data.samples import Pixels
from quorumsgd.data.wide_pixels import Shading
from quorumsgd.errors import InputError
from quorumsgd.inference.arrays import ARRAY_FILES, as_array, batches, wrong_shape
from quorumsgd.inference.parts import Part, as_path
from quorumsgd.record.model_card import ModelCard


def image_parts(card: ModelCard, source: Any) -> Iterator[Part]:
    notes, shape = card.preprocessing, card.sizes.input_shape or ()
    pixels = Pixels(tuple(notes["mean"]), tuple(notes["std"]), notes["divide_by"])
    pictures, shading = _pictures(source), Shading(notes.get("pixel_range"))
    if pictures is None:
        array = _shaped(as_array(source), shape, source)
        for rows in batches(len(array), card):
            is_wide = shading.range is not None and array.dtype != np.uint8
            stored = shading.shades(array[rows], "that was given") if is_wide else _as_stored(array[rows], pixels.full)
            yield Part(pixels.normalise(torch.tensor(stored)), len(stored))
        return
    for rows in batches(len(pictures), card):
        some = pictures[rows]
        images = torch.from_numpy(np.stack([_read(picture, shape, shading) for picture in some]))
        shades = images * (pixels.full / 255)  # those of the digits run to 16
        yield Part(pixels.normalise(shades), len(some), {"file": [str(as_path(each) or "") for each in some]})


def _pictures(source: Any) -> Sequence[Any] | None:
    """Return paths or Pillow's images, or None if the source is an array."""
    path = as_path(source)
    if path is None:
        listed = [source] if isinstance(source, Image.Image) else source
        first = next(iter(listed), None) if isinstance(listed, Iterable) else None
        return list(listed) if isinstance(first, Image.Image) or as_path(first) else None
    if not path.is_dir():
        return None if path.suffix.lower() in ARRAY_FILES else [path]
    files = images_below(path)
    if not files:
        raise InputError(f"{path} holds no images. Name a folder with files that Pillow reads, such as .png or .jpg.")
    return files


def _read(picture: Any, shape: tuple[int, ...], shading: Shading) -> NDArray[np.uint8]:
    if isinstance(picture, Image.Image):
        return pixels_of(picture, "that was given", shape, shading)
    return read_image(str(as_path(picture)), shape, shading)


def _shaped(array: NDArray[Any], shape: tuple[int, ...], source: Any) -> NDArray[Any]:
    """One image or several, with the channels first or last. Grey ones may lack that axis, or be flat."""
    channels, height, width = shape
    for images in (array, array[None]):
        if images.shape[1:] == shape:
            return images
        if images.shape[1:] == (height, width, channels):
            return images.transpose(0, 3, 1, 2)
        if channels == 1 and images.shape[1:] in ((height, width), (height * width,)):
            return images.reshape(-1, *shape)
    raise wrong_shape(array, shape, source)


def _as_stored(images: NDArray[Any], full: float) -> NDArray[np.uint8]:
    if images.min() < 0 or images.max() > full or images.dtype.kind == "f" and (images % 1).any():
        raise InputError(
            f"the pixels run from {images.min():g} to {images.max():g}, and the model takes whole numbers from 0 to "
            f"{full:g}. Pass them as the training's were stored, since they are normalised here."
        )
    return np.ascontiguousarray(images, np.uint8)
