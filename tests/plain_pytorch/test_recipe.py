import json

import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.utils.data import TensorDataset

from quorumsgd import Callback, run
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from tests.commands import metrics
from tests.plain_pytorch.jobs import (
    CLASSES,
    POINT_SET,
    POINTS,
    WHOLE_SET,
    assert_refused,
    assert_saved,
    classify_points,
    plain_loop,
    saved,
    seeded,
)

build = seeded(lambda: nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 3)))
JOB = WHOLE_SET | {"model": build, "data": (POINT_SET, POINT_SET)}
# Its test labels are the wrong ones, so that the first evaluation has the lowest test loss.
OVERFITTING = JOB | {"data": (POINT_SET, TensorDataset(POINTS, (CLASSES + 1) % 3)), "eval_every": 2, "steps": 20}


def test_clipping_and_no_decay_give_the_weights_of_a_plain_loop(tmp_path):
    optimizer = {"name": "adamw", "lr": 0.05, "eps": 0.01, "weight_decay": 0.5, "no_decay": ["bias", "norm"]}
    run(JOB | {"optimizer": optimizer, "clip_grad_norm": 0.2}, tmp_path)
    first, norm, last = model = build()
    spared = [first.bias, norm.weight, norm.bias, last.bias]
    groups = [{"params": [first.weight, last.weight], "weight_decay": 0.5}, {"params": spared, "weight_decay": 0}]
    plain = torch.optim.AdamW(groups, lr=0.05, eps=0.01)
    expected = plain_loop(model, classify_points, plain, 8, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.2))
    assert_saved(tmp_path, expected)


def test_an_epoch_has_the_steps_of_a_plain_loop_whose_batch_is_all_the_workers(tmp_path):
    job = {key: value for key, value in JOB.items() if key != "steps"} | {"batch": 5}
    assert run(job | {"epochs": 3}, tmp_path)["steps"] == 12  # 32 samples in batches of 10
    assert run(job | {"epochs": 5}, tmp_path, resume=True)["steps"] == 20


def test_by_default_adam_gets_the_weights_of_a_plain_loop(tmp_path):
    job = {key: value for key, value in JOB.items() if key != "worker_momentum"}
    run(job | {"optimizer": {"name": "adam", "lr": 0.05, "eps": 0.01}}, tmp_path)
    model = JOB["model"]()
    assert_saved(tmp_path, plain_loop(model, classify_points, torch.optim.Adam(model.parameters(), lr=0.05, eps=0.01)))


@pytest.mark.parametrize(
    ("keys", "worker_momentum"),
    [
        ({}, 0.9),
        ({"optimizer": "rmsprop"}, 0.9),
        ({"optimizer": {"name": "adam", "betas": [0.0, 0.999]}}, 0.9),
        ({"optimizer": "adamw"}, 0),
        ({"optimizer": {"momentum": 0.9}}, 0),
        ({"schedule": {"name": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.1, "total_steps": 200}}, 0),
        ({"optimizer": "adamw", "worker_momentum": 0.5}, 0.5),
    ],
)
def test_by_default_there_is_one_momentum(keys, worker_momentum):
    assert prepare(load_config(keys)).config.worker_momentum == worker_momentum


def margin(outputs, targets):
    return outputs.gather(1, targets[:, None]).median()


def test_metrics_of_classes_are_scikit_learns_on_the_whole_test_set(tmp_path):
    named = ["f1", "precision", "recall", "auroc", "mcc", "perplexity", {"name": "top_k", "k": 2}, margin]
    summary = run(JOB | {"metrics": named, "eval_batch": 5, "steps": 2}, tmp_path)
    (model := build()).load_state_dict(saved(tmp_path))
    logits = model(POINTS).detach()
    chances, predicted = logits.double().softmax(dim=1), logits.argmax(dim=1)
    expected = {
        "f1": reference.f1_score(CLASSES, predicted, average="macro"),
        "precision": reference.precision_score(CLASSES, predicted, average="macro", zero_division=0),
        "recall": reference.recall_score(CLASSES, predicted, average="macro"),
        "auroc": reference.roc_auc_score(CLASSES, chances, multi_class="ovr"),
        "mcc": reference.matthews_corrcoef(CLASSES, predicted),
        "perplexity": torch.e ** reference.log_loss(CLASSES, chances),
        "top_k": reference.top_k_accuracy_score(CLASSES, chances, k=2),
        "margin": margin(logits, CLASSES).item(),
    }
    for scores in (summary, metrics(tmp_path)[-1]):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_metrics_of_a_regression_are_scikit_learns(tmp_path):
    from torchmetrics import MeanSquaredError

    sizes, model = POINTS.sum(dim=1), nn.Linear(6, 1)
    job = {"model": model, "data": (TensorDataset(POINTS, sizes),) * 2, "loss": "mse", "eval_batch": 5}
    summary = run(JOB | job | {"metrics": ["mae", "rmse", "r2", MeanSquaredError()], "eval_every": 2}, tmp_path)
    model.load_state_dict(saved(tmp_path))
    judges = (reference.mean_absolute_error, reference.root_mean_squared_error, reference.r2_score)
    expected = [judge(sizes, model(POINTS).detach()) for judge in (*judges, reference.mean_squared_error)]
    assert [summary[name] for name in ("mae", "rmse", "r2", "MeanSquaredError")] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("score", "pick"), [("test_loss", min), ("margin", max)])
def test_keep_best_has_the_model_of_the_best_step_also_after_a_resume(score, pick, tmp_path):
    job = OVERFITTING | {"keep_best": score, "metrics": [margin]}
    run(job | {"steps": 10}, tmp_path / "whole")
    (tmp_path / "whole/best.safetensors").unlink()
    summary = run(job, tmp_path / "whole", resume=True)
    best = pick((record for record in metrics(tmp_path / "whole") if score in record), key=lambda r: r[score])
    assert (summary["best"]["step"], summary["best"]["value"]) == (best["step"], best[score]) and best["step"] < 10
    run(job | {"steps": best["step"]}, tmp_path / "short")
    assert_saved(tmp_path / "short", saved(tmp_path / "whole", "best"), 0)


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_early_stop_ends_the_run_after_that_many_worse_evaluations(transport, tmp_path):
    job = OVERFITTING | {"keep_best": "test_loss", "early_stop": 3, "transport": transport}
    summary = run(job, tmp_path)
    assert (summary["status"], summary["stopped_early"]) == ("finished", True)
    assert summary["steps"] == summary["best"]["step"] + 3 * 2 == len(metrics(tmp_path)) < 20
    assert run(job, tmp_path, resume=True)["model_sha256"] == summary["model_sha256"]


class Notes(Callback):
    def __init__(self, folder, name="notes.json"):
        self.path, self.seen = folder / name, []

    def evaluated(self, record):
        self.seen.append(record["step"])

    def finished(self, summary):
        self.path.write_text(json.dumps([self.seen, summary["status"]]))


class Broken(Callback):
    def recorded(self, record):
        record.clear()
        raise OSError("the tracker is down")


def test_callbacks_follow_the_run_and_a_broken_one_does_not_end_it(tmp_path, caplog):
    run(JOB | {"callbacks": [Broken(), Notes], "eval_every": 3}, tmp_path)
    assert json.loads((tmp_path / "notes.json").read_text()) == [[3, 6, 8], "finished"]
    assert caplog.text.count("the tracker is down") == 1 and [r["step"] for r in metrics(tmp_path)] == [*range(1, 9)]


def test_mlflow_gets_every_step_in_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    uri, out = (tmp_path / "store").as_uri(), tmp_path / "out"
    job = JOB | {"callbacks": [{"name": "mlflow", "uri": uri}]}
    run(job | {"steps": 3}, out)
    summary = run(job, out, resume=True)
    client = MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("quorumsgd").experiment_id])
    assert (logged.info.status, logged.data.params["workers"]) == ("FINISHED", "2")
    assert logged.data.metrics["accuracy"] == summary["accuracy"]
    assert [each.value for each in client.get_metric_history(logged.info.run_id, "loss")] == [
        record["loss"] for record in metrics(out)
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"epochs": 2}, "both steps=8 and epochs=2"),
        ({"keep_best": "f1"}, "the run has no such score"),
        ({"early_stop": 2}, "Set keep_best"),
        ({"metrics": ["rmse"]}, "rmse does not suit this job"),
        ({"metrics": [lambda outputs, targets: outputs]}, "does not suit this job"),
        ({"callbacks": [Callback]}, "would never be called"),
    ],
)
def test_a_slip_is_refused(keys, message, tmp_path):
    assert_refused(JOB | keys, message, tmp_path)


def test_a_stop_between_two_evaluations_does_not_move_the_early_stop(tmp_path):
    job = OVERFITTING | {"keep_best": "test_loss", "early_stop": 3}
    straight = run(job)["steps"]
    run(job | {"steps": straight - 3}, tmp_path)
    assert run(job, tmp_path, resume=True)["steps"] == straight


def test_auroc_leaves_out_a_class_that_no_test_sample_has(tmp_path):
    points, classes = POINTS[CLASSES < 2], CLASSES[CLASSES < 2]
    summary = run(JOB | {"data": (POINT_SET, TensorDataset(points, classes)), "metrics": ["auroc"]}, tmp_path)
    (model := build()).load_state_dict(saved(tmp_path))
    scores = model(points).softmax(dim=1).detach()
    expected = [reference.roc_auc_score(classes == label, scores[:, label]) for label in (0, 1)]
    assert summary["auroc"] == pytest.approx(sum(expected) / 2)


WEIGHTS = [1, 5, 0.2]


@pytest.mark.parametrize("loss", [{"weight": WEIGHTS}, nn.CrossEntropyLoss(torch.tensor(WEIGHTS))])
def test_a_loss_with_class_weights_is_that_of_the_whole_test_set(loss, tmp_path):
    summary = run(JOB | {"loss": loss, "eval_batch": 3}, tmp_path)
    (model := build()).load_state_dict(saved(tmp_path))
    expected = nn.functional.cross_entropy(model(POINTS), CLASSES, torch.tensor(WEIGHTS))
    assert summary["test_loss"] == pytest.approx(expected.item())


def test_a_score_that_is_no_number_is_warned_of(caplog):
    spoilt = TensorDataset(POINTS.index_fill(0, torch.tensor(20), torch.nan), CLASSES)
    assert run(JOB | {"data": (POINT_SET, spoilt)})["test_loss"] is None and "the score test_loss is nan" in caplog.text
