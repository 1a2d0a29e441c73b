"""Metrics of two classes, against scikit-learn's on the saved model's predictions."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn

from quorumsgd import run
from quorumsgd.launch.scores import positive_class
from tests.data.files import plan
from tests.plain_pytorch.jobs import POINT_SET, SMALL, assert_refused, random, saved

FEATURES = random(200, 3)
IS_RARE = (FEATURES[:, 0] + FEATURES[:, 1] + FEATURES[:, 2].flip(0) > 1).numpy()
JUDGES = {"f1": reference.f1_score, "precision": reference.precision_score, "recall": reference.recall_score}


def table(folder, common, rare):
    labels = np.where(IS_RARE, rare, common)
    rows = "".join(f"{a},{b},{c},{label}\n" for (a, b, c), label in zip(FEATURES.tolist(), labels, strict=True))
    (folder / "t.csv").write_text("a,b,c,label\n" + rows)
    return {"name": "csv", "path": folder / "t.csv", "test": folder / "t.csv", "standardise": False}, labels


def trained(data, outputs, metrics, out):
    """Return the summary, and each sample's probability of each class."""
    model, loss = nn.Linear(3, outputs), "cross_entropy" if outputs == 2 else "torch.nn:BCEWithLogitsLoss"
    summary = run(SMALL | {"data": data, "model": model, "loss": loss, "metrics": metrics, "steps": 30}, out)
    model.load_state_dict(saved(out))
    logits = model(FEATURES).detach()
    return summary, (logits if outputs == 2 else torch.cat([0 * logits, logits], dim=1)).softmax(dim=1).numpy()


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    ("common", "rare", "options"),
    [(0, 1, {}), (2, 1, {"average": "binary"}), ("no", "yes", {}), ("ok", "fraud", {"positive": "Fraud"})],
)
def test_they_are_the_positive_classs(outputs, common, rare, options, tmp_path):
    data, labels = table(tmp_path, common, rare)
    metrics = [{"name": name, **options} for name in (*JUDGES, "average_precision")]
    summary, chances = trained(data, outputs, metrics, tmp_path / "out")
    names = sorted([common, rare])
    predicted = np.array(names)[chances.argmax(axis=1)]
    expected = {name: judge(labels, predicted, pos_label=rare) for name, judge in JUDGES.items()}
    expected["average_precision"] = reference.average_precision_score(IS_RARE, chances[:, names.index(rare)])
    assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert 0 < summary["recall"] < 1 and positive_class(plan(data, metrics=metrics)) == rare


def test_macro_still_averages_both_classes(tmp_path):
    data, labels = table(tmp_path, 0, 1)
    metrics = [{"name": "recall", "average": "macro"}]
    summary, chances = trained(data, 2, metrics, tmp_path / "out")
    assert summary["recall"] == pytest.approx(reference.recall_score(labels, chances.argmax(axis=1), average="macro"))
    assert positive_class(plan(data, metrics=metrics)) is None


def test_a_positive_class_that_cannot_be_is_refused(tmp_path):
    job, out = {"data": table(tmp_path, "no", "yes")[0]}, tmp_path / "out"
    assert_refused(job | {"metrics": [{"name": "f1", "positive": "si"}]}, "the classes are .*'no', 'yes'", out)
    assert_refused(job | {"metrics": ["recall", {"name": "f1", "positive": "no"}]}, "different positive classes", out)
    three = {"data": POINT_SET, "metrics": [{"name": "f1", "average": "binary"}]}
    assert_refused(three, "needs two classes", out)


@pytest.mark.parametrize(("common", "rare", "warns"), [("ok", "fraud", True), ("no", "yes", False)])
def test_a_positive_class_that_most_samples_have_is_pointed_out(common, rare, warns, tmp_path, caplog):
    trained(table(tmp_path, common, rare)[0], 2, ["recall"], tmp_path / "out")
    assert (f"`positive: {rare}`" in caplog.text) == warns
