import importlib.util
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from quorumsgd.data.samples import ArraySamples, Data, Pixels
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import Count

Digit = Annotated[int, Field(ge=0, le=9)]


@DATASETS.register("digits")
def digits() -> Data:
    """The 1,797 handwritten 8 x 8 digits (UCI) that come with scikit-learn. Every fifth is a test sample."""
    images, labels = _read()
    pixels, held_out = Pixels((0.305,), (0.376,), full=16), np.arange(len(labels)) % 5 == 0
    train, test = (ArraySamples(images[part], labels[part]) for part in (~held_out, held_out))
    return Data(train, test, 10).as_images(pixels)


@DATASETS.register("two_digits", draws=True)
def two_digits(first: Digit = 0, second: Digit = 1, train_size: Count = 256) -> Data:
    """Two classes of `digits`, relabelled 0 and 1, with pixels from 0 to 1. The seed draws `train_size` samples to
    train on.
    """
    images, labels = _read()
    chosen = np.random.permutation(np.flatnonzero((labels == first) | (labels == second)))
    if first == second:
        raise InputError(f"data.first and data.second are both {first}. Set two different digits.")
    if train_size >= len(chosen):
        raise InputError(
            f"data.train_size is {train_size}, and there are {len(chosen)} samples. Leave some to test on."
        )
    train, test = (ArraySamples(images[part], labels[part] == second) for part in np.split(chosen, [train_size]))
    return Data(train, test, 2).as_images(Pixels((0.0,), (1.0,), full=16))


def _read() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    # Importing scikit-learn would take a second, so its file is read directly.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise InputError("data digits comes with scikit-learn, which is missing. Run: pip install scikit-learn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    return table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1]
