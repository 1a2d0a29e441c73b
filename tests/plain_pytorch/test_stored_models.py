"""`evaluate` and `export`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from quorumsgd import run
from quorumsgd.cli import main
from tests.commands import metrics, summary
from tests.plain_pytorch.jobs import POINT_SET, SMALL, WHOLE_SET, assert_saved, saved
from tests.plain_pytorch.models import WithExtraState

ROWS = np.random.default_rng(0).normal(50, 10, (200, 2))


def write_table(path, rows):
    path.write_text("a,b,label\n" + "".join(f"{a},{b},{'high' if a > b else 'low'}\n" for a, b in rows))
    return path


def linear(classes):
    return nn.Linear(2, classes)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    data = {"name": "csv", "path": write_table(folder / "table.csv", ROWS)}
    keys = {"model": f"{__name__}:linear", "data": data, "steps": 30, "eval_every": 5, "checkpoint_every": 5}
    run(SMALL | keys | {"keep_best": "accuracy", "metrics": ["f1"], "validation": 0.1}, folder / "out")
    return folder / "out"


@pytest.fixture
def evaluate(capsys):
    def scores(*arguments):
        assert main(["evaluate", *map(str, arguments), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return scores


def test_evaluate_repeats_the_runs_own_scores_for_each_stored_model(out, evaluate):
    (earlier,) = (out / "checkpoint").glob("step-*25")
    best = summary(out)["best"]["step"]
    for arguments, step in (([out], 30), ([out, "--best"], best), ([out, "--step", 25], 25), ([earlier], 25)):
        scores, names = evaluate(*arguments), ("step", "accuracy", "test_loss", "f1", "validation_loss")
        assert [scores[name] for name in names] == pytest.approx([metrics(out)[step - 1][name] for name in names])


@pytest.mark.parametrize("key", ["data.test", "data.path"])
def test_another_table_is_scored_whole_with_the_trainings_scaling_and_classes(key, out, evaluate, tmp_path):
    rows = ROWS[ROWS[:, 0] < ROWS[:, 1]] + 7  # all of the second class, `low`
    scores = evaluate(out, "--set", f"{key}={write_table(tmp_path / 'new.csv', rows)}")
    assert main(["export", str(out), "--out", str(tmp_path / "export")]) == 0
    notes = json.loads((tmp_path / "export/preprocessing.json").read_text())
    (model := linear(2)).load_state_dict(saved(tmp_path / "export"))
    logits = model(torch.tensor((rows - notes["mean"]) / notes["std"]).float())
    assert scores["accuracy"] == pytest.approx((logits.argmax(dim=1) == 1).double().mean().item())
    assert scores["test_loss"] == pytest.approx(-logits.log_softmax(dim=1)[:, 1].mean().item(), rel=1e-4)


def test_export_writes_the_best_model_and_overwrites_nothing(out, tmp_path, capsys):
    assert main(["export", str(out), "--best", "--out", str(tmp_path)]) == 0
    assert main(["export", str(out), "--out", str(tmp_path)]) == 2 and "exists" in capsys.readouterr().err
    assert_saved(tmp_path, saved(out, "best"), 0)


def test_a_run_of_python_objects_exports_with_its_extra_state(tmp_path):
    run(WHOLE_SET | {"model": WithExtraState(), "data": POINT_SET}, tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), "--out", str(tmp_path / "export")]) == 0
    (model := WithExtraState()).load_state_dict(torch.load(tmp_path / "export/model.pt", weights_only=True))
    assert_saved(tmp_path / "out", model.state_dict(), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--step", "7"], "has checkpoints of the steps"), (["--set", "workers=3"], "changes no score")],
)
def test_a_slip_is_named(arguments, message, out, capsys):
    assert main(["evaluate", str(out), *arguments]) == 2 and message in capsys.readouterr().err


def test_a_run_of_the_first_release_is_evaluated(tmp_path, evaluate):
    stored = Path("tests/runs/stored/format-1")
    shutil.copytree(stored, tmp_path / "old")
    assert evaluate(tmp_path / "old")["accuracy"] == pytest.approx(summary(stored)["accuracy"])


def test_a_built_in_model_exports_without_its_training_file(tmp_path):
    (table := tmp_path / "table.csv").write_text("x,label\n" + "1,yes\n-1,no\n" * 10)
    run(SMALL | {"data": {"name": "csv", "path": table}, "steps": 2}, tmp_path / "out")
    table.unlink()
    assert main(["export", str(tmp_path / "out"), "--out", str(tmp_path / "export")]) == 0
    assert_saved(tmp_path / "export", saved(tmp_path / "out"), 0)
    assert json.loads((tmp_path / "export/preprocessing.json").read_text())["classes"] == ["no", "yes"]
