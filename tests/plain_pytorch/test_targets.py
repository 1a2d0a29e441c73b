"""The accuracy and the test loss, against a count by hand with the saved model."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from quorumsgd import run
from tests.commands import events
from tests.plain_pytorch.jobs import POINT_SET, POINTS, SMALL, random, saved
from tests.plain_pytorch.models import over_tokens


def trained(model, data, out, **keys):
    summary = run(SMALL | {"model": model, "data": (data, data), "batch": 5} | keys, out)
    model.load_state_dict(saved(out))
    return summary


@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        (-100, "cross_entropy"),
        (255, {"name": "cross_entropy", "ignore_index": 255}),
        (255, nn.CrossEntropyLoss(ignore_index=255)),
        (255, lambda outputs, targets: functional.cross_entropy(outputs, targets, ignore_index=255)),
    ],
)
def test_ignored_pixels_count_neither_way(ignored, loss, tmp_path):
    images, model = random(48, 1, 6, 6), nn.Conv2d(1, 2, 1)
    labels = (images[:, 0] > 0).long()
    labels[:, 3:], labels[:7, 1:] = ignored, ignored
    summary = trained(model, TensorDataset(images, labels), tmp_path, loss=loss, optimizer={"lr": 1})
    right = (model(images).argmax(dim=1) == labels)[labels != ignored]
    assert summary["accuracy"] == pytest.approx(right.double().mean().item()) and summary["accuracy"] > 0.9
    assert summary["test_loss"] == pytest.approx(
        functional.cross_entropy(model(images), labels, ignore_index=ignored).item(), rel=1e-5
    )


@pytest.mark.parametrize("batched", [False, True])
def test_a_batch_with_no_label_is_no_fault(batched, tmp_path):
    signals = random(60, 1, 6)
    labels = (signals[:, 0] > 0).long()
    labels[::2] = -100
    keys = {"batch": 2, "optimizer": {"lr": 1}, "batched": batched}
    summary = trained(nn.Conv1d(1, 2, 1), TensorDataset(signals, labels), tmp_path, **keys)
    assert summary["status"] == "finished" and summary["accuracy"] > 0.9 and not events(tmp_path, "rejected")


@pytest.mark.parametrize("length", [7, 3])  # at 3 there are as many positions as classes, so the shapes tell nothing
def test_token_logits_with_an_own_loss_are_scored_by_token(length, tmp_path):
    tokens, model = (random(40, length) * 4).long() % 12, nn.Embedding(12, 3)
    summary = trained(model, TensorDataset(tokens, tokens % 3), tmp_path, loss=over_tokens, optimizer={"lr": 0.5})
    assert summary["accuracy"] == pytest.approx((model(tokens).argmax(dim=-1) == tokens % 3).double().mean().item())


def test_a_loss_that_shifts_the_labels_is_scored_on_the_next_token(tmp_path):
    tokens = torch.arange(360).view(40, 9) % 11
    keys = {"loss": lambda outputs, targets: over_tokens(outputs[:, :-1], targets[:, 1:]), "optimizer": {"lr": 10}}
    assert trained(nn.Embedding(11, 11), TensorDataset(tokens, tokens), tmp_path, **keys)["accuracy"] == 1


def test_several_whole_labels_in_a_file_train_the_built_in_model(tmp_path):
    features = random(300, 8).numpy()
    np.savez(tmp_path / "tags.npz", x=features, y=(features[:, :4] > 0).astype(int))
    keys = {"data": {"name": "npz", "path": tmp_path / "tags.npz"}, "loss": "torch.nn:BCEWithLogitsLoss"}
    assert run(SMALL | keys | {"optimizer": {"lr": 2}})["accuracy"] > 0.85


@pytest.mark.parametrize(
    "loss", ["mse", "torch.nn:MSELoss", lambda outputs, targets: (outputs - targets).square().mean()]
)
def test_whole_targets_in_a_table_keep_their_values_under_any_regression_loss(loss, tmp_path):
    rows = "".join(f"{x},{10 + 2 * x}\n" for x in np.arange(120) % 5)
    (tmp_path / "counts.csv").write_text("x,count\n" + rows)
    data = {"name": "csv", "path": tmp_path / "counts.csv", "label": "count", "standardise": False}
    keys = {"data": data, "model": nn.Linear(1, 1), "loss": loss, "steps": 200, "worker_momentum": 0}
    assert run(SMALL | keys, tmp_path / "out")["accuracy"] is None
    assert [each.item() for each in saved(tmp_path / "out").values()] == pytest.approx([10, 2], abs=0.05)


def test_there_is_no_accuracy_where_the_task_is_unclear(tmp_path):
    def contrastive(outputs, targets):
        return (outputs @ outputs.T * (1 - 2 * (targets[:, None] == targets))).sigmoid().mean()

    assert trained(nn.Linear(6, 3), POINT_SET, tmp_path, loss=contrastive)["accuracy"] is None


@pytest.mark.parametrize(("keys", "largest"), [({}, 5), ({"eval_batch": 9}, 9)])
def test_an_evaluation_takes_no_more_samples_at_once_than_it_is_told(keys, largest, tmp_path):
    sizes, model = [], nn.Linear(POINTS.shape[1], 3)
    model.register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    trained(model, POINT_SET, tmp_path, steps=2, **keys)
    assert max(sizes) == largest
