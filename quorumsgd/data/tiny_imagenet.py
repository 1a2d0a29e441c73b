from pathlib import Path

from quorumsgd.data.image_files import ImageFiles, Listing, list_images, subfolders
from quorumsgd.data.published import Published
from quorumsgd.data.samples import Data, Pixels
from quorumsgd.errors import InputError, shown
from quorumsgd.registry import DATASETS

TINY = Published(
    "tiny_imagenet",
    ("wnids.txt", "train", "val/val_annotations.txt"),
    ("tiny-imagenet-200",),
    archive="https://cs231n.stanford.edu/tiny-imagenet-200.zip",
)
SHAPE = (3, 64, 64)


@DATASETS.register("tiny_imagenet")
def tiny_imagenet(root: Path | None = None, download: bool | None = None, augment: bool = True) -> Data:
    """Stanford's 64 x 64 ImageNet subset in 200 classes, tested on `val`. `augment` crops (padding 8) and mirrors."""
    class_list, train, annotations = TINY.find(root, download)
    names = sorted(class_list.read_text(errors="replace").split())
    if missing := sorted(set(names) - set(subfolders(train))):
        raise InputError(f"data: the class folder {train / missing[0]} is missing. Unpack the data set again.")
    training = list_images(train, names, warn=False)  # each class has a text file of boxes
    samples = (ImageFiles(listing, SHAPE) for listing in (training, _validation(annotations, names)))
    pixels = Pixels((0.4802, 0.4481, 0.3975), (0.2764, 0.2689, 0.2816), pad=8, flip=True)
    return Data(next(samples), next(samples), len(names), notes={"classes": names}).as_images(pixels, augment)


def _validation(annotations: Path, names: list[str]) -> Listing:
    listing = []
    for number, line in enumerate(annotations.read_text(errors="replace").splitlines(), 1):
        if not (fields := line.split()):
            continue
        if len(fields) < 2 or fields[1] not in names:
            raise InputError(f"data: line {number} of {annotations} names no known class: {shown(line)}. Mend it.")
        listing.append((str(annotations.parent / "images" / fields[0]), names.index(fields[1])))
    return listing
