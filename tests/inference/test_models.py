"""`load` and `predict` on images, arrays and texts, and with models of every origin."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import quorumsgd
from quorumsgd.cli import main
from quorumsgd.data.digits import digits
from quorumsgd.errors import Diverged, InputError
from tests.commands import summary
from tests.plain_pytorch.jobs import CLASSES, POINT_SET, POINTS, SMALL, WHOLE_SET
from tests.plain_pytorch.small_gpt import SENTENCES, job_on

STORED = Path(__file__).parents[1] / "runs/stored"
BRIEF = SMALL | {"steps": 5, "batch": 4}


def predicted(folder, samples, tmp_path, *options):
    assert main(["predict", str(folder), str(samples), "--out", str(tmp_path / "predictions.csv"), *options]) == 0
    return pandas.read_csv(tmp_path / "predictions.csv")


def loss_of(chances, labels):
    return -np.log(np.asarray(chances)[np.arange(len(labels)), labels]).mean()


def test_images_of_a_pretrained_model_need_no_download(tmp_path, monkeypatch):
    from quorumsgd.models import zoo

    rng = np.random.default_rng(0)
    for number in range(24):
        file = tmp_path / ("train", "test")[number // 16] / ("Cat", "Dog")[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20 + number, 30, 3), np.uint8)).save(file)
    data = {"name": "image_folder", "root": tmp_path / "train", "test": tmp_path / "test", "size": 17}
    with monkeypatch.context() as patch:
        patch.setattr(zoo, "_load_pretrained", lambda *_: None)
        job = {"data": data, "model": {"name": "squeezenet1_1", "pretrained": True}, "steps": 1, "workers": 1}
        test_loss = quorumsgd.run(BRIEF | job, tmp_path / "run")["test_loss"]
    monkeypatch.delattr(zoo, "_load_pretrained")
    shutil.rmtree(tmp_path / "train")
    written = predicted(tmp_path / "run", tmp_path / "test", tmp_path)
    assert list(written) == ["file", "prediction", "probability_Cat", "probability_Dog"]
    labels = written.file.str.contains("/Dog/").astype(int)
    assert labels.sum() == 4 and loss_of(written.iloc[:, 2:], labels) == pytest.approx(test_loss, rel=1e-5)
    model, file = quorumsgd.load(tmp_path / "run"), written.file[5]
    with Image.open(file) as image:
        for one in (file, [Path(file)], image):
            assert model.predict_proba(one)[0] == pytest.approx(written.iloc[5, 2:].tolist(), abs=1e-6)


def test_digits_of_the_first_release_as_arrays_and_as_a_file(tmp_path):
    model, test = quorumsgd.load(STORED / "format-1"), digits().test
    images = test.stored(np.arange(len(test))).numpy()
    for form in (images, images[:, 0], images.reshape(-1, 64).astype(float)):
        assert (model.predict(form) == test.labels).mean() == summary(STORED / "format-1")["accuracy"]
    black_and_white = images[0, 0] > 8
    Image.fromarray(black_and_white).save(tmp_path / "digit.png")
    assert model.predict_proba(tmp_path / "digit.png") == pytest.approx(model.predict_proba(16 * black_and_white))
    with pytest.raises(InputError, match="whole numbers from 0 to 16"):
        model.predict(images / 16)


def test_a_run_of_the_first_release_says_which_data_it_needs(tmp_path):
    config = shutil.copytree(STORED / "format-1", tmp_path / "old") / "config.yaml"
    keys = yaml.safe_load(config.read_text()) | {"data": {"name": "npz", "path": str(tmp_path / "gone.npz")}}
    config.write_text(yaml.safe_dump(keys))
    with pytest.raises(InputError, match="has no model.json.*cannot read .*gone.npz"):
        quorumsgd.load(tmp_path / "old")


def test_arrays_with_several_labels(tmp_path):
    inputs, labels = POINTS.numpy(), (POINTS[:, :3] > 0).long().numpy()
    np.savez(tmp_path / "all.npz", x_train=inputs, y_train=labels, x_test=inputs[:20], y_test=labels[:20])
    job = {"data": {"name": "npz", "path": tmp_path / "all.npz"}, "loss": "torch.nn:BCEWithLogitsLoss"}
    accuracy = quorumsgd.run(BRIEF | job, tmp_path / "run")["accuracy"]
    written = predicted(tmp_path / "run", tmp_path / "all.npz", tmp_path)
    assert list(written) == [f"{name}_{label}" for name in ("prediction", "probability") for label in range(3)]
    assert (written.iloc[:, :3] == labels[:20]).mean(axis=None) == accuracy
    model = quorumsgd.load(tmp_path / "run")
    assert model.classes is None and model.predict(inputs[0].tolist()).tolist() == [written.iloc[0, :3].tolist()]
    for wrong, message in ((inputs[:, :5], r"shape \(6,\)"), (inputs * np.nan, "NaN"), (["a"], "takes numbers")):
        with pytest.raises(InputError, match=message):
            model.predict(wrong)


NET = """import torch
from torch import nn
from parts.bend import bend

class Net(nn.Module):
    def __init__(self, classes, width=2):
        super().__init__()
        self.register_buffer("mix", torch.randn(6, width), persistent=False)
        self.last = nn.LazyLinear(classes)

    def forward(self, inputs):
        return self.last(bend(inputs @ self.mix))
"""


@pytest.mark.parametrize("name", ["net.py:Net", "net:Net"])
def test_the_users_own_files_travel_with_the_run(name, tmp_path, monkeypatch):
    source = tmp_path / "source"
    (source / "parts").mkdir(parents=True)
    files = {"net.py": NET, "parts/bend.py": "from .how import bend", "parts/how.py": "from torch import tanh as bend"}
    for file, text in (files | {"secrets_of_mine.py": ""}).items():
        (source / file).write_text(text)
    monkeypatch.chdir(source)
    monkeypatch.syspath_prepend(source)
    quorumsgd.run(WHOLE_SET | {"model": {"name": name, "width": 5}, "data": (POINT_SET, POINT_SET)}, tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    kept = tmp_path / "export/model-files/code"
    assert sorted(str(file.relative_to(kept)) for file in kept.rglob("*.*")) == sorted(files)

    def assert_loads(folder):
        chances = quorumsgd.load(folder).predict_proba(POINTS)
        assert loss_of(chances, CLASSES) == pytest.approx(summary(tmp_path / "run")["test_loss"], rel=1e-5)

    try:
        assert_loads(tmp_path / "run")
        (source / "parts/how.py").write_text("from torch import relu as bend")
        monkeypatch.setattr(sys.modules["parts.bend"], "bend", torch.relu)
        assert_loads(tmp_path / "run")
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(source)
        assert_loads(tmp_path / "export")
        assert sys.modules["parts.bend"].bend is torch.relu
    finally:
        for module in ("net", "parts", "parts.bend", "parts.how"):
            sys.modules.pop(module, None)


def test_an_object_of_another_program_must_be_passed(tmp_path, monkeypatch):
    def network():
        return nn.Sequential(nn.Linear(6, 3), nn.Softmax(dim=1))

    def loss(outputs, targets):
        return nn.functional.nll_loss(outputs.log(), targets)

    own = network()
    before = own[0].weight.clone()
    test_loss = quorumsgd.run(WHOLE_SET | {"model": own, "loss": loss, "data": (POINT_SET, POINT_SET)}, tmp_path)[
        "test_loss"
    ]
    models = [quorumsgd.load(tmp_path)]
    monkeypatch.setattr("quorumsgd.registry.table.LIVE_OBJECTS", {})
    with pytest.raises(InputError, match=r"an object in a Python program(.|\n)*model=Net"):
        quorumsgd.load(tmp_path)
    for model in (*models, quorumsgd.load(tmp_path, model=network), quorumsgd.load(tmp_path, model=network())):
        assert loss_of(model.predict_proba(POINTS), CLASSES) == pytest.approx(test_loss, rel=1e-5)
    assert own[0].weight.equal(before)


def test_a_folder_that_cannot_serve_says_why(tmp_path):
    quorumsgd.run(BRIEF | {"optimizer": {"lr": 1e30}}, tmp_path)
    with pytest.raises(Diverged):
        quorumsgd.load(tmp_path)
    (tmp_path / "summary.json").unlink()
    for path, message in ((tmp_path, "has not finished"), (tmp_path / "plain.safetensors", "has no plain")):
        with pytest.raises(InputError, match=message):
            quorumsgd.load(path)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_text_classifier_needs_neither_the_hub_nor_its_data(lora, small, tmp_path):
    hub = shutil.copytree(small, tmp_path / "hub")
    records = [{"text": text[: 9 + 3 * at], "label": ("blame", "Praise")[at % 2]} for at, text in enumerate(SENTENCES)]
    (hub / "texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    test_loss = quorumsgd.run(job_on(str(hub), "texts.jsonl", lora=lora), tmp_path / "run")["test_loss"]
    file = (hub / "texts.jsonl").rename(tmp_path / "texts.jsonl")
    hub.rename(tmp_path / "away")
    written = predicted(tmp_path / "run", file, tmp_path, "--keep", "label")
    chances = written[["probability_blame", "probability_Praise"]].to_numpy()
    assert loss_of(chances, (written.label == "Praise").astype(int)) == pytest.approx(test_loss, rel=1e-5)
    if lora:  # an adapter is loaded onto its base
        (tmp_path / "away").rename(hub)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    model, texts = quorumsgd.load(tmp_path / "export"), [record["text"] for record in records]
    (tmp_path / "texts.txt").write_text("\n\n".join(texts))
    pandas.DataFrame(records).to_csv(tmp_path / "texts.csv")
    for form in (texts, records, pandas.DataFrame(records), str(tmp_path / "texts.txt"), tmp_path / "texts.csv"):
        assert model.predict_proba(form) == pytest.approx(chances, abs=1e-6)
    assert model.predict(texts[3]).tolist() == [written.prediction[3]]


def test_a_language_model_gives_the_next_token_and_the_perplexity(small, tmp_path):
    test_loss = quorumsgd.run(job_on(small, lora=2), tmp_path / "run")["test_loss"]
    written, model = predicted(tmp_path / "run", Path(small, "corpus.txt"), tmp_path), quorumsgd.load(tmp_path / "run")
    assert np.log(written.perplexity).mean() == pytest.approx(test_loss, rel=1e-5)  # each line is one block
    tokens = model.generate(**model.tokenizer(SENTENCES[2], return_tensors="pt"), max_new_tokens=1)
    assert model.tokenizer.decode(tokens[0, -1]) == written.prediction[2]
