import importlib.util
from pathlib import Path

import numpy as np

from quorumsgd.data.samples import ArraySamples, Data, Pixels
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS


@DATASETS.register("digits")
def digits() -> Data:
    """The 1,797 handwritten 8 x 8 digits (UCI) that come with scikit-learn. Every fifth is a test sample."""
    # Importing scikit-learn would take a second, so its file is read directly.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise InputError("data digits comes with scikit-learn, which is missing. Run: pip install scikit-learn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1]
    pixels, held_out = Pixels((0.305,), (0.376,), full=16), np.arange(len(table)) % 5 == 0
    train, test = (ArraySamples(images[part], labels[part]) for part in (~held_out, held_out))
    return Data(train, test, 10).as_images(pixels)
