"""CIFAR-10 and CIFAR-100, in the "python version" in which they are published."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.data.published import Published
from quorumsgd.data.samples import ArraySamples, Data, Pixels, check_labels
from quorumsgd.errors import InputError, cause
from quorumsgd.registry import DATASETS

_TEN_FILES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
TEN = Published("cifar10", _TEN_FILES, ("cifar-10-batches-py",), torchvision="CIFAR10")
HUNDRED = Published("cifar100", ("train", "test"), ("cifar-100-python",), torchvision="CIFAR100")


@DATASETS.register("cifar10")
def cifar10(root: Path | None = None, download: bool | None = None, augment: bool = True) -> Data:
    """Krizhevsky's 32 x 32 colour images in 10 classes. `augment` crops with a padding of 4, and mirrors."""
    pixels = Pixels((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616), pad=4, flip=True)
    return _load(TEN.find(root, download), "labels", 10).as_images(pixels, augment)


@DATASETS.register("cifar100")
def cifar100(root: Path | None = None, download: bool | None = None, augment: bool = True) -> Data:
    """Krizhevsky's 32 x 32 colour images in 100 classes. `augment` crops with a padding of 4, and mirrors."""
    pixels = Pixels((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), pad=4, flip=True)
    return _load(HUNDRED.find(root, download), "fine_labels", 100).as_images(pixels, augment)


def _load(files: list[Path], label_key: str, classes: int) -> Data:
    def joined(paths: list[Path]) -> ArraySamples:
        images, labels = zip(*(_read(path, label_key, classes) for path in paths), strict=True)
        return ArraySamples(np.concatenate(images), np.concatenate(labels))

    return Data(joined(files[:-1]), joined(files[-1:]), classes)


def _read(path: Path, label_key: str, classes: int) -> tuple[Any, Any]:
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file, encoding="latin1").load()
        content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
        labels = np.array(content[label_key], np.int64)
        images = np.asarray(content["data"], np.uint8).reshape(len(labels), 3, 32, 32)
    except Exception as error:
        raise InputError(f"data: {path} is truncated or damaged ({cause(error)}). Fetch it again.") from None
    check_labels(labels, classes, path)
    return images, labels


class _ArraysOnly(pickle.Unpickler):
    """The files are pickles, which could run any code. This reader builds numpy arrays and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        if module.partition(".")[0] == "numpy" and name in _ARRAY_PARTS:
            return _ARRAY_PARTS[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


_ARRAY_PARTS: dict[str, Any] = {
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "_reconstruct": np.empty(1).__reduce__()[0],
    "_frombuffer": np.empty(1).__reduce_ex__(5)[0],
    "scalar": np.int64(0).__reduce__()[0],
}
