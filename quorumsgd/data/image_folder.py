import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from quorumsgd.data.image_files import (
    ImageFiles,
    Listing,
    check_range,
    class_names,
    extremes_of,
    list_images,
    read_image,
    subfolders,
)
from quorumsgd.data.own_files import Fraction, hold_out, is_private
from quorumsgd.data.samples import ArraySamples, Data, Pixels, Samples
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.data.survey.claims import minority, pooled_extremes
from quorumsgd.data.survey.made_up import MADE_UP, made_up_inputs, made_up_targets
from quorumsgd.data.survey.site_files import SiteFiles, Trained
from quorumsgd.data.survey.sites import Sites, Summaries, check_spelled_alike
from quorumsgd.data.survey.summary import Name, Summary, tallied
from quorumsgd.data.wide_pixels import Range, Shading, range_for
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import Count

log = logging.getLogger("quorumsgd")

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LARGEST_DEFAULT_SIDE = 224
TEST_PARTS = ("test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "holdout")  # by preference
_PART = re.compile(rf"(?:.*[\W_])?(train|training|{'|'.join(TEST_PARTS)})(?:[\W_]?(?:set|data|images|\d+))?")

PixelRange = Annotated[list[float], Field(min_length=2, max_length=2)] | Literal["auto"] | None


@DATASETS.register("image_folder")
def image_folder(
    root: Path,
    test: Path | None = None,
    test_fraction: Fraction = 0.2,
    private: bool = False,
    size: Count | None = None,
    channels: Literal[1, 3] | None = None,
    augment: bool = False,
    verify: bool | None = None,
    suffixes: list[str] | None = None,
    pixel_range: PixelRange = "auto",
) -> Data | Sites:
    """Your images, with a folder for each class in `root`, or in `root/train` and in `root/test` or `root/val`."""
    if isinstance(pixel_range, list) and pixel_range[0] >= pixel_range[1]:
        raise InputError(f"data.pixel_range cannot be {pixel_range}. Give black, then white, as in [0, 4095].")
    if is_private(root, private, test):
        return ImageSites(root, test, test_fraction, False, size, channels, augment, verify, suffixes, pixel_range)
    root, test = _parts(root, test)
    names = class_names(root)
    training = list_images(root, names, suffixes=suffixes)
    if test is None:
        training, testing = ([training[i] for i in part] for part in hold_out(len(training), test_fraction, root))
    else:
        testing = list_images(test, names, allow_empty=True, suffixes=suffixes)
    shape = _shape(testing, size, channels)
    if pixel_range == "auto":
        pixel_range = range_for(extremes_of(training) or extremes_of(testing))
    check_range(testing, shape, pixel_range)
    samples = [ImageFiles(listing, shape, verify, pixel_range) for listing in (training, testing)]
    return _with_pixels(Data(samples[0], samples[1], len(names), notes=_notes(names, shape, pixel_range)), augment)


@dataclass
class ImageSites(SiteFiles[Path]):
    """A site's content is the folder of its classes."""

    size: int | None
    channels: int | None
    augment: bool
    verify: bool | None
    suffixes: list[str] | None
    pixel_range: PixelRange

    def _read(self, path: Path, is_test: bool) -> Path:
        folder = path if is_test else _parts(path, None)[0]
        class_names(folder)
        return folder

    def _tests_inside(self, path: Path) -> Path | None:
        return _parts(path, None)[1]

    def _summarise(self, content: Path, trained: Trained) -> Summary:
        names = class_names(content)
        listing = list_images(content, names, allow_empty=True, suffixes=self.suffixes)
        labels = np.array([label for _, label in listing])[trained(len(listing))]
        shape = list(_shape(listing, self.size, self.channels))
        extremes = extremes_of(listing) if self.pixel_range == "auto" else None
        return Summary(samples=len(labels), labels=tallied(names, labels), shape=shape, extremes=extremes)

    def _labels(self, content: Path) -> Collection[Name]:
        return class_names(content)

    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        folders = [name for name in names or () if isinstance(name, str)]
        check_spelled_alike(summaries, folders)
        shapes = [summary.shape for summary in summaries.values() if len(summary.shape) == 3]
        channels = self.channels or (3 if any(shape[0] == 3 for shape in shapes) else 1)
        sides = (self.size,) * 2 if self.size else _agreed_sides([(height, width) for _, height, width in shapes], f)
        pixel_range = self.pixel_range
        if pixel_range == "auto":
            pixel_range = range_for(pooled_extremes([each.extremes for each in summaries.values() if each.extremes], f))
        return {"classes": len(folders), "notes": _notes(folders, [channels, *sides], pixel_range)}

    def _samples(self, content: Path, agreement: Agreement) -> ImageFiles:
        listing = list_images(content, agreement.notes["classes"], allow_empty=True, suffixes=self.suffixes)
        shape, pixel_range = tuple(agreement.notes["shape"]), agreement.notes.get("pixel_range")
        check_range(listing, shape, pixel_range)
        return ImageFiles(listing, shape, self.verify, pixel_range)

    def _made_up(self, agreement: Agreement) -> Samples:
        images = made_up_inputs([MADE_UP, *agreement.notes["shape"]], np.uint8)
        return ArraySamples(images, made_up_targets([MADE_UP], agreement, are_whole=True))

    def _finished(self, data: Data) -> Data:
        return _with_pixels(data, self.augment)


def _notes(classes: list[str], shape: Sequence[int], pixel_range: Range | None) -> dict[str, Any]:
    return {"classes": classes, "shape": shape} | ({"pixel_range": pixel_range} if pixel_range else {})


def _agreed_sides(claimed: list[tuple[int, int]], f: int) -> tuple[int, int]:
    """Keep the size that all but f sites have, or else take a square of the shortest side but f."""
    f = minority(f, len(claimed))
    commonest, count = Counter(claimed).most_common(1)[0]
    if len(claimed) - count <= f:
        return commonest
    side = sorted(map(min, claimed))[f]
    return side, side


def _with_pixels(data: Data, augment: bool) -> Data:
    channels, *sides = data.notes["shape"]
    mean, std = (IMAGENET_MEAN, IMAGENET_STD) if channels == 3 else ((0.5,), (0.25,))
    return data.as_images(Pixels(mean, std, pad=min(sides) // 8, flip=True), augment)


def _parts(root: Path, test: Path | None) -> tuple[Path, Path | None]:
    """Return the folders of the training and the test classes. `train` may also be a class, as beside `bus`."""
    names = subfolders(root)
    parts = {name: match[1] for name in names if (match := _PART.fullmatch(name.lower()))}
    training = [name for name, part in parts.items() if part.startswith("train")]
    testing = [name for wanted in TEST_PARTS for name, part in parts.items() if part == wanted]
    if len(training) == 1 and (testing or len(names) == 1):
        return root / training[0], test or (root / testing[0] if testing else None)
    inner = {tuple(subfolders(root / name)) for name in names[:10]}
    if len(inner) == 1 and len(classes := inner.pop()) > 1 and (parts or len(names) == 1):
        doubt = (
            f"{root} holds {', '.join(names[:5])}, and the classes seem to lie below that: {', '.join(classes[:5])}.\n"
            "Set data.root to the folder of the training classes, and data.test to that of the test ones."
        )
        if parts:
            raise InputError(f"data: {doubt}")
        log.warning(doubt)  # one class is enough for a GAN
    return root, test


def _shape(listing: Listing, size: int | None, channels: int | None) -> tuple[int, ...]:
    """Follow a sample of the images."""
    any_shading = Shading([0, 1], is_quiet=True)
    shapes = {read_image(path, None, any_shading).shape for path, _ in listing[:: max(1, len(listing) // 16)]}
    sides = {shape[1:] for shape in shapes} if size is None else {(size, size)}
    if size is None and (len(sides) > 1 or max(map(max, sides)) > LARGEST_DEFAULT_SIDE):
        sides = {(min(LARGEST_DEFAULT_SIDE, *(min(each) for each in sides)),) * 2}
    return (channels or max(shape[0] for shape in shapes), *sides.pop())
