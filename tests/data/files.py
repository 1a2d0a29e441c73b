"""Small data sets in their published layouts."""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image

from quorumsgd.config.load import load_config
from quorumsgd.launch.local import prepare_local


def plan(data, **keys):
    return prepare_local(load_config({"data": data, "workers": 2, "transport": "inprocess", **keys}))


def everything(samples, seed=0):
    return samples.batch(np.arange(len(samples)), seed)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def write_idx(folder, count=20):
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = noise(count, 28, 28), np.arange(count, dtype=np.uint8) % 10
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), mtime=0))
    return images


def write_cifar(folder, names, label_key, classes):
    folder.mkdir()
    for name, protocol in zip(names, (2, 5, 4, 3, 2, 2), strict=False):
        content = {b"data": noise(4, 3072), label_key: [0, 1, 2, classes - 1], b"coarse_labels": [0] * 4}
        (folder / name).write_bytes(pickle.dumps(content, protocol))


def write_image(path, shade, size=(8, 8), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).convert(mode).save(path)


def write_classes(folder, each=5):
    for name, shade in (("cat", 30), ("dog", 220)):
        for index in range(each):
            write_image(folder / name / f"{index}.png", shade + index)


def from_csv(tmp_path, text, loss="cross_entropy", **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return plan({"name": "csv", "path": path, "test": path, "standardise": False, **options}, loss=loss).data
