"""What a run says of its final model, and its exit status."""

import json

import pytest
import torch
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.cli import main
from quorumsgd.record.quality import shortcomings
from quorumsgd.record.summary import absences_text
from tests.commands import summary

SMALL = {"transport": "inprocess", "workers": 3, "steps": 30}
EXPLODING = {"workers": 9, "f": 2, "attack": "reverse", "rule": "average", "steps": 60, "eval_every": 20}


def test_the_initial_scores_are_those_of_the_untrained_model_also_after_a_resume(tmp_path):
    untrained = run(SMALL | {"steps": 1, "optimizer": {"lr": 0}})
    first = run(SMALL, tmp_path)
    assert first["initial"] == {"accuracy": untrained["accuracy"], "test_loss": untrained["test_loss"]}
    assert run(SMALL | {"steps": 40}, tmp_path, resume=True)["initial"] == first["initial"]


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_a_diverged_run_exits_3_and_so_do_evaluate_and_export(transport, commands, tmp_path):
    job = commands.config(**EXPLODING, transport=transport, keep_best="test_loss")
    training = commands.start("run", job, "--out", "out")
    assert training.wait() == 3 and "diverged after" in training.output and "worse than it began" in training.output
    assert summary(tmp_path / "out")["status"] == "diverged"
    for arguments in (["evaluate", "out"], ["export", "out", "--out", "exported"]):
        command = commands.start(*arguments)
        assert command.wait() == 3 and "diverged at step" in command.output
    assert "after this model" in commands.start("evaluate", "out", "--best").succeeds().output


def test_a_model_that_only_gets_worse_finishes_and_says_so(tmp_path, capsys):
    (tmp_path / "job.json").write_text(json.dumps(SMALL | {"optimizer": {"lr": 0.03, "maximize": True}}))
    assert main(["run", str(tmp_path / "job.json"), "--out", str(tmp_path / "out")]) == 0
    closing = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("finished"))
    assert "worse than it began" in closing and "no better than a constant" in closing


def test_a_model_that_never_predicts_the_rare_class_is_named():
    samples = TensorDataset(torch.ones(100, 2), (torch.arange(100) < 3).long())
    result = run(SMALL | {"data": (samples, samples)})
    assert result["accuracy"] == result["constant"]["accuracy"] == 0.97
    assert shortcomings(result) == [
        "the model is no better than a constant prediction, whose accuracy is 97.0%",
        "the model never predicts the class 1",
    ]


def test_nothing_is_said_against_a_model_that_has_learnt():
    assert shortcomings(run(SMALL | {"steps": 100})) == []


@pytest.mark.parametrize(
    ("final", "is_worse"),
    [
        ({"test_loss": 1.5, "accuracy": 0.9}, False),  # only too sure of itself
        ({"test_loss": 1.5, "accuracy": 0.6}, True),
        ({"test_loss": None, "accuracy": 0.1}, True),
        ({"test_loss": 0.9, "accuracy": 0.6}, False),
    ],
)
def test_a_higher_loss_is_worse_unless_the_accuracy_is_better(final, is_worse):
    assert bool(shortcomings(final | {"initial": {"test_loss": 1.0, "accuracy": 0.7}})) == is_worse


@pytest.mark.parametrize(("attack", "remark"), [("crash", "missed 30 steps"), ("nan", "had 30 updates rejected")])
def test_the_closing_line_names_a_worker_whose_data_counted_less(attack, remark):
    assert absences_text(run(SMALL | {"workers": 5, "f": 1, "attack": attack})) == f"worker 0 {remark}"
