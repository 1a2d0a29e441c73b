import gzip
import hashlib
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import torchvision
from sklearn.datasets import load_digits

from quorumsgd import QuorumError
from quorumsgd.data.idx import MNIST
from tests.data.files import everything, noise, plan, write_cifar, write_idx, write_image

CIFAR10_FILES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


def test_digits_are_scikit_learns():
    data, theirs = plan("digits").data, load_digits()
    images, labels = everything(data.test)
    np.testing.assert_allclose(images[:, 0], (theirs.images[::5] / 16 - 0.305) / 0.376, atol=1e-6)
    assert labels.tolist() == theirs.target[::5].tolist() and len(data.train) == 1797 - 360


@pytest.mark.parametrize("folder", ["", "MNIST/raw"])
def test_idx_files_are_read_packed_or_not(tmp_path, folder):
    images = write_idx(tmp_path / folder)
    packed = tmp_path / folder / "t10k-images-idx3-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    inputs, labels = everything(plan({"name": "mnist", "root": tmp_path}).data.test)
    np.testing.assert_allclose(inputs[:, 0], (images / 255 - 0.1307) / 0.3081, atol=1e-6)
    assert labels.tolist() == list(range(10)) * 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed[:-20], "truncated"),
        (lambda packed: gzip.decompress(packed)[:-1], "header promises 20"),
        (lambda packed: b"", "truncated"),
        (lambda packed: gzip.decompress(packed)[:-1] + b"\x0a", "has the label 10"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, damage, message):
    write_idx(tmp_path)
    path = tmp_path / "train-labels-idx1-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(QuorumError, match=f"{path}.*{message}"):
        plan({"name": "fashion_mnist", "root": tmp_path})


@pytest.mark.parametrize(
    ("name", "folder", "files", "key", "classes"),
    [
        ("cifar10", "cifar-10-batches-py", CIFAR10_FILES, b"labels", 10),
        ("cifar100", "cifar-100-python", ["train", "test"], "fine_labels", 100),
    ],
)
def test_cifar_is_read_and_only_its_training_images_are_augmented(tmp_path, name, folder, files, key, classes):
    write_cifar(tmp_path / folder, files, key, classes)
    data = plan({"name": name, "root": tmp_path}).data
    assert (len(data.train), data.classes, data.test.labels.tolist()) == (
        4 * (len(files) - 1),
        classes,
        [0, 1, 2, classes - 1],
    )
    assert data.test.stored(np.arange(4)).flatten().tolist() == noise(4, 3072).ravel().tolist()
    assert torch.equal(everything(data.test, 1).inputs, everything(data.test, 2).inputs)
    assert torch.equal(everything(data.train, 1).inputs, everything(data.train, 1).inputs)
    assert not torch.equal(everything(data.train, 1).inputs, everything(data.train, 2).inputs)
    image = torch.nn.functional.pad(data.train.stored(np.arange(1)), [4] * 4)
    crops = [data.pixels.normalise(image[..., y : y + 32, x : x + 32]) for y in range(9) for x in range(9)]
    augmented = data.train.batch(np.arange(1), 5).inputs
    assert any(torch.equal(augmented, crop) or torch.equal(augmented, crop.flip(-1)) for crop in crops)


def test_a_cifar_file_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    write_cifar(tmp_path / "cifar-10-batches-py", CIFAR10_FILES, b"labels", 10)
    (tmp_path / "cifar-10-batches-py/data_batch_3").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(QuorumError, match="data_batch_3 is truncated or damaged.*mkdir"):
        plan({"name": "cifar10", "root": tmp_path})
    assert not (tmp_path / "marker").exists()


def test_tiny_imagenet_takes_its_test_labels_from_the_annotations(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for wnid in ("n02", "n01"):
        for index, mode in enumerate(("RGB", "L")):
            write_image(root / f"train/{wnid}/images/{wnid}_{index}.JPEG", 99, (64, 64), mode)
        (root / f"train/{wnid}/{wnid}_boxes.txt").write_text("boxes")
        write_image(root / f"val/images/val_{wnid}.JPEG", 99, (64, 64))
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "val/val_annotations.txt").write_text("val_n02.JPEG\tn02\t0\t0\t9\t9\nval_n01.JPEG\tn01\t0\t0\t9\t9\n")
    data = plan({"name": "tiny_imagenet", "root": tmp_path}).data
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 0, 1, 1], [1, 0])
    assert everything(data.train).inputs.shape == (4, 3, 64, 64)
    (root / "val/images/val_n01.JPEG").unlink()
    with pytest.raises(QuorumError, match="val_n01.JPEG is missing"):
        plan({"name": "tiny_imagenet", "root": tmp_path})


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Points torchvision's MNIST at a server on loopback, and returns the paths that were requested."""
    write_idx(tmp_path / "mirror")
    requested = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            if self.command == "GET":
                requested.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "mirror"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in (tmp_path / "mirror").iterdir()]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
    yield requested
    server.shutdown()
    server.server_close()


def test_several_loaders_download_once(tmp_path, mirror, caplog):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: MNIST.find(tmp_path / "data", True), range(3)))
    assert caplog.text.count("downloading mnist") == 1 and len(set(mirror)) == 4 and found[0] == found[1] == found[2]
    assert len(plan({"name": "mnist", "root": tmp_path / "data"}).data.train) == 20


def test_a_failed_download_says_which_files_to_put_where_and_that_works(tmp_path, mirror):
    (tmp_path / "mirror").rename(tmp_path / "offline")
    data = {"name": "mnist", "root": tmp_path / "data", "download": True}
    with pytest.raises(QuorumError, match=f"Put the mnist files train-images-idx3-ubyte.gz, .* in {tmp_path}/data"):
        plan(data)
    write_idx(tmp_path / "data")
    assert len(plan(data).data.train) == 20


def test_a_named_root_is_not_downloaded_to_unasked(tmp_path, mirror):
    with pytest.raises(QuorumError, match="set data.download to true"):
        plan({"name": "mnist", "root": tmp_path / "typo"})
    assert not mirror
