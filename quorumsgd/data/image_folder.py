import logging
import re
from pathlib import Path
from typing import Literal

from quorumsgd.data.image_files import (
    ImageFiles,
    Listing,
    check_range,
    class_names,
    list_images,
    read_image,
    subfolders,
)
from quorumsgd.data.own_files import Fraction, hold_out, is_private, path_of
from quorumsgd.data.samples import Data, Pixels, ServersTest
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import Count

log = logging.getLogger("quorumsgd")

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LARGEST_DEFAULT_SIDE = 224
TEST_PARTS = ("test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "holdout")  # by preference
_PART = re.compile(rf"(?:.*[\W_])?(train|training|{'|'.join(TEST_PARTS)})(?:[\W_]?(?:set|data|images|\d+))?")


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
    servers_test: ServersTest | None = None,
) -> Data:
    """Your images, in a folder for each class: under `root`, or under its `train` and its `test` or `val`."""
    private = is_private(root, private, test, servers_test)
    if not private:
        root, test = _parts(root, test)
    at_hand = test if private and test else root
    names = servers_test.notes["classes"] if servers_test else class_names(at_hand)
    training = [] if private else list_images(root, names)
    if servers_test:
        testing = list_images(path_of(root, servers_test.rank), names, allow_empty=True)
    elif test is None:
        training, testing = ([training[i] for i in part] for part in hold_out(len(training), test_fraction, root))
    else:
        testing = list_images(test, names, allow_empty=True)
    shape = tuple(servers_test.notes["shape"]) if servers_test else _shape(testing, size, channels)
    check_range(testing, shape)

    def own(rank: int) -> ImageFiles:
        return ImageFiles(list_images(path_of(root, rank), names, allow_empty=True), shape, verify)

    train = None if private else ImageFiles(training, shape, verify)
    notes = {"classes": names, "shape": shape}
    data = Data(train, ImageFiles(testing, shape, verify), len(names), own if private else None, notes)
    mean, std = (IMAGENET_MEAN, IMAGENET_STD) if shape[0] == 3 else ((0.5,), (0.25,))
    return data.as_images(Pixels(mean, std, pad=min(shape[1:]) // 8, flip=True), augment)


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
    """Follow a sample of the test images."""
    shapes = {read_image(path).shape for path, _ in listing[:: max(1, len(listing) // 16)]}
    sides = {shape[1:] for shape in shapes} if size is None else {(size, size)}
    if size is None and (len(sides) > 1 or max(map(max, sides)) > LARGEST_DEFAULT_SIDE):
        sides = {(min(LARGEST_DEFAULT_SIDE, *(min(each) for each in sides)),) * 2}
    return (channels or max(shape[0] for shape in shapes), *sides.pop())
