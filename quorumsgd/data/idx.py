"""The IDX files in which MNIST and Fashion-MNIST are published."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quorumsgd.data.published import Published
from quorumsgd.data.samples import ArraySamples, Data, Pixels, check_labels
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS

FILES = tuple(f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))
MNIST = Published("mnist", FILES, ("MNIST/raw",), torchvision="MNIST")
FASHION = Published(
    "fashion_mnist",
    FILES,
    ("FashionMNIST/raw", "fashion-mnist"),
    torchvision="FashionMNIST",
    installed=Path("/usr/share/datasets/fashion-mnist"),
)


@DATASETS.register("fashion_mnist", "fmnist")
def fashion_mnist(root: Path | None = None, download: bool | None = None) -> Data:
    """Zalando's 28 x 28 clothes in 10 classes, from its four IDX files or Debian's `dataset-fashion-mnist`."""
    return _load(FASHION.find(root, download), Pixels((0.2860,), (0.3530,)))


@DATASETS.register("mnist")
def mnist(root: Path | None = None, download: bool | None = None) -> Data:
    """The 28 x 28 handwritten digits of LeCun, Cortes and Burges, from their four IDX files."""
    return _load(MNIST.find(root, download), Pixels((0.1307,), (0.3081,)))


def _load(files: list[Path], pixels: Pixels) -> Data:
    parts = []
    for image_file, label_file in (files[:2], files[2:]):
        images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
        if len(images) != len(labels):
            raise InputError(
                f"data: {image_file} has {len(images)} images, but {label_file} has {len(labels)} labels. "
                "Fetch both again."
            )
        check_labels(labels, 10, label_file)
        parts.append(ArraySamples(images[:, None], labels))
    return Data(parts[0], parts[1], 10).as_images(pixels)


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"data: {path} is truncated or damaged ({error}). Fetch it again.") from None
    start = 4 + 4 * dimensions
    if len(content) < start or content[:4] != bytes([0, 0, 8, dimensions]):
        raise InputError(f"data: {path} is truncated, or is no IDX file of {dimensions} dimensions. Fetch it again.")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    if len(content) - start != math.prod(shape):
        raise InputError(
            f"data: {path} is truncated or damaged: it has {len(content) - start:,} bytes of data, "
            f"and its header promises {math.prod(shape):,}. Fetch it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
