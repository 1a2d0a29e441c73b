from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

from quorumsgd import QuorumError
from quorumsgd.data.image_files import read_image
from quorumsgd.data.image_folder import image_folder
from tests.data.files import everything, from_csv, noise, plan, write_classes, write_image

CSV = "width,height,label\n1.5,2000.25,cat\n-0.5,3,dog\n2,1e-3,cat\n"
FEATURES = [[1.5, 2000.25], [-0.5, 3], [2, 0.001]]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
        "sep=;\n" + CSV.replace(",", " ; "),
        CSV.replace(",", "\t").encode("utf-16"),
        b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n").encode(),
        CSV.replace("\n", "\r"),
        CSV.replace("25,cat", "25,cat.").replace("3,cat", "3,\uff43\uff41\uff54"),
        "Pets by label, 2026\n\n" + CSV.replace("\n", ",\n,,,\n\n"),
        CSV.replace("2000.25", '"2,000.25"').replace("-", "\u2212").replace("label", " Label "),
        CSV.replace("1.5", '"1,5"').replace("2000.25", '"2000,25"').replace("-0.5", '"-0,5"'),
        CSV.replace("3,cat", "3,CAT ").replace("dog\n", "dog\n# a note\nwidth,height,label\n"),
        ",width,height,label\n0,1.5,2000.25,cat\n1,-0.5,3,dog\n2,2,1e-3,cat",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text):
    data = from_csv(tmp_path, text)
    inputs, labels = everything(data.train)
    np.testing.assert_allclose(inputs, FEATURES)
    assert (labels.tolist(), data.notes["classes"]) == ([0, 1, 0], ["cat", "dog"])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CSV, {"label": "lable"}, "Did you mean label"),
        (CSV.replace("-0.5", ""), {}, "line 3 .* has '' in the column 'width'"),
        (CSV.replace("-0.5", "nan"), {}, "line 3 .* has 'nan'"),
        (CSV.replace("-0.5", '"0,5"'), {}, "line 3 .* has '0,5'"),
        (CSV.replace("dog", "N/A"), {}, "line 3 .* has no label"),
        (CSV.replace("-0.5", "-0,5"), {}, "line 3 .* has 4 cells"),
        (CSV.replace("dog", '"dog'), {}, "line 3 .* Close its quotes"),
        (CSV.replace("height", "width"), {}, "2 columns named 'width'"),
        ("a;label\n1,234;0\n2;1\n", {}, "line 2 .* has 1,234, which may be a fraction or thousands"),
        ("a,label\n1,0\n2,7\n", {"classes": 3}, "line 3 .* has the label 7"),
        ("a,label\n1,0.5\n2,7\n", {}, "Set loss to mse"),
        ("a,label\n", {}, "no rows"),
        ("", {}, "is empty"),
        (b"PK\x03\x04\x00\x00", {}, "not a text file"),
    ],
)
def test_a_faulty_csv_is_named_with_its_line(tmp_path, text, options, message):
    with pytest.raises(QuorumError, match=message):
        from_csv(tmp_path, text, **options)


def test_csv_labels_are_real_targets_under_a_regression_loss(tmp_path):
    data = from_csv(tmp_path, "id,a,price\nx,1,200\ny,3,350\n", "mse", label="price", ignore="id", standardise=True)
    inputs, targets = everything(data.train)
    assert (inputs.tolist(), targets.tolist(), data.classes) == ([[-1], [1]], [200, 350], None)
    assert data.preprocessing() == {"features": ["a"], "mean": [2], "std": [1]}


def test_a_held_out_share_is_apart_from_the_training_rows(tmp_path):
    data = from_csv(tmp_path, "a,label\n" + "".join(f"{i},{i % 2}\n" for i in range(50)), test=None)
    train, test = (everything(part).inputs.flatten().tolist() for part in (data.train, data.test))
    assert len(test) == 10 and sorted(train + test) == list(range(50))


def test_a_workers_own_csv_is_matched_by_heading_and_class_name(tmp_path):
    (tmp_path / "0.csv").write_text("label,height,width\ndog,7,8\n")
    (tmp_path / "1.csv").write_text("width,height,label\n1,2,cat\n")
    data = from_csv(tmp_path, CSV, path=tmp_path / "{rank}.csv")
    inputs, labels = everything(data.private(0))
    assert data.train is None and (inputs.tolist(), labels.tolist()) == ([[7, 8]], [1])
    assert everything(data.private(1)).inputs.tolist() == [[2, 1]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_images_may_have_their_channels_last(tmp_path, save):
    images, labels = noise(6, 9, 8, 3), np.array([[0], [1], [2], [0], [1], [2]])
    save(tmp_path / "d.npz", x_train=images, y_train=labels, X_test=np.asfortranarray(images[:3]), y_test=labels[:3])
    data = plan({"name": "npz", "path": tmp_path / "d.npz"}).data
    for part in (data.train, data.test):
        np.testing.assert_allclose(
            everything(part).inputs, (images[: len(part)].transpose(0, 3, 1, 2) / 255 - 0.5) * 4, atol=1e-6
        )
    assert data.classes == 3 and isinstance(data.train.source._inputs, np.memmap) == (save is np.savez)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1], "b": [2]}, "holds the arrays a, b"),
        ({"x": np.ones((3, 2)), "y": [0, 1]}, "Give each sample a target"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "sample 1 of .* has NaN"),
        ({"x": np.ones((3, 2)), "y": [0, -1, 1]}, "sample 1 of .* has the label -1"),
        ({"x": np.ones((3, 2)), "y": [0, 1, 999]}, "sample 2 of .* has the label 999"),
        (
            {"x": np.ones((2, 2)), "y": [0, 1], "x_test": np.ones((1, 2)), "y_test": [2]},
            "sample 0 of .*y_test.* label 2",
        ),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "plain arrays"),
    ],
)
def test_a_faulty_npz_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(QuorumError, match=message):
        plan({"name": "npz", "path": tmp_path / "d.npz"})


def test_an_image_folder_ignores_stray_files_and_evens_out_sizes(tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val", each=2)
    write_image(tmp_path / "train/cat/more/big.JPG", 30, (40, 20), "L")
    for stray in (
        ".DS_Store",
        "train/.DS_Store",
        "train/cat/._0.png",
        "train/cat/Thumbs.db",
        "train/.ipynb_checkpoints/a.png",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("junk")
    data = plan({"name": "image_folder", "root": tmp_path}).data
    assert (data.train.labels.tolist(), len(data.test), data.notes["classes"]) == ([0] * 6 + [1] * 5, 4, ["cat", "dog"])
    assert torch.equal(data.train.stored(np.array([5])), torch.full((1, 3, 8, 8), 30, dtype=torch.uint8))


def test_faults_in_an_image_folder_are_named(tmp_path):
    data = {"name": "image_folder", "root": tmp_path}
    write_classes(tmp_path)
    (tmp_path / "eel").mkdir()
    with pytest.raises(QuorumError, match="eel has no images"):
        plan(data)
    (tmp_path / "eel/cut.png").write_bytes((tmp_path / "cat/0.png").read_bytes()[:45])
    with pytest.raises(QuorumError, match="eel/cut.png is missing or corrupt"):
        plan(data)


@pytest.mark.parametrize("parts", [("train", "validation"), ("Training", "Testing"), ("seg_train", "seg_test")])
def test_the_parts_of_an_image_folder_never_become_its_classes(tmp_path, parts):
    write_classes(tmp_path / parts[0])
    write_image(tmp_path / parts[1] / "dog/0.png", 200)
    (tmp_path / parts[1] / "cat").mkdir()
    data = plan({"name": "image_folder", "root": tmp_path}).data
    assert (data.notes["classes"], len(data.train), data.test.labels.tolist()) == (["cat", "dog"], 10, [1])


def test_a_class_may_be_empty_among_the_test_images(tmp_path):
    for part, name in product(["train", "test"], "ab"):
        (tmp_path / part / name).mkdir(parents=True)
        if (part, name) != ("test", "a"):
            Image.new("L", (4, 4)).save(tmp_path / part / name / "0.png")
    data = image_folder(tmp_path)
    assert (data.notes["classes"], data.test.labels.tolist()) == (["a", "b"], [1])


def test_an_unknown_part_is_refused_and_a_train_may_be_a_class(tmp_path):
    for name in ("train", "bus"):
        write_classes(tmp_path / "deep" / name)
        for index in range(3):
            write_image(tmp_path / f"flat/{name}/{index}.png", 100 * index)
    assert plan({"name": "image_folder", "root": tmp_path / "flat"}).data.notes["classes"] == ["bus", "train"]
    with pytest.raises(QuorumError, match="the classes seem to lie below that: cat, dog"):
        plan({"name": "image_folder", "root": tmp_path / "deep"})


@pytest.mark.parametrize(
    ("pixels", "shades"),
    [
        (np.float32([[0, 0.2, 1]]), [0, 51, 255]),
        (np.uint16([[0, 51 * 257, 65535]]), [0, 51, 255]),
        (np.uint8([[[0, 0, 0, 255], [0, 0, 0, 204], [0, 0, 0, 0]]]), [0, 51, 255]),
        (np.uint8([[[255, 0], [255, 51], [255, 255]]]), [0, 51, 255]),
    ],
)
def test_floats_wide_pixels_and_transparent_drawings_keep_their_shades(tmp_path, pixels, shades):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    assert read_image(str(tmp_path / "a.tif"))[0, 0].tolist() == shades


def test_pixels_of_an_unknown_range_are_refused_or_named(tmp_path, caplog):
    Image.fromarray(np.float32([[0, 200]])).save(tmp_path / "a.tif")
    with pytest.raises(QuorumError, match="from 0 to 200"):
        read_image(str(tmp_path / "a.tif"))
    np.savez(tmp_path / "d.npz", x=noise(6, 64), y=[0, 1] * 3)
    plan({"name": "npz", "path": tmp_path / "d.npz"})
    assert "reach 255, and are not scaled" in caplog.text
