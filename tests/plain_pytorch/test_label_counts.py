"""Batches with unequal numbers of labels train as one batch of all their samples does."""

import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.messages import LABELS
from quorumsgd.worker.worker import Worker

DRAWS = torch.Generator().manual_seed(0)
INPUTS = torch.randn(8, 3, 6, generator=DRAWS)
ALL_LABELS = torch.randint(4, (8, 6), generator=DRAWS)
LABELS_OF = ALL_LABELS.where(torch.arange(6) < torch.tensor([0, 1, 1, 2, 3, 5, 6, 6])[:, None], -100)
WEIGHTS = [1.0, 5.0, 0.2, 2.0]
JOB = {"transport": "inprocess", "steps": 3, "worker_momentum": 0, "checkpoint_every": 0, "workers": 4, "batch": 2}


def tagger():
    torch.manual_seed(0)
    return nn.Conv1d(3, 4, 1)


class OwnLoss(nn.Module):
    def __init__(self, smoothing=0.0):
        super().__init__()
        self.layer, self.smoothing = tagger(), smoothing

    def forward(self, inputs, labels):
        logits = self.layer(inputs)
        loss = functional.cross_entropy(logits, labels, label_smoothing=self.smoothing)
        return loss + 0.1 * self.layer.weight.square().sum(), logits


def smoothed(outputs, targets):
    return functional.cross_entropy(outputs, targets, label_smoothing=0.1)


def mean_of_the_samples_sums(outputs, targets):
    return functional.cross_entropy(outputs, targets, reduction="sum") / len(targets)


def mean_of_the_samples_means(outputs, targets):
    return (functional.cross_entropy(outputs, targets, reduction="none").sum(1) / (targets >= 0).sum(1)).mean()


def gap_to_a_plain_loop(model, plain_loss, folder, labels=LABELS_OF, momentum=0.0, **keys):
    """As a share of the way that the plain loop goes."""
    run(JOB | {"model": model, "data": (TensorDataset(INPUTS, labels),) * 2} | keys, folder)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1 * (1 - momentum), momentum)
    for _ in range(JOB["steps"]):
        optimizer.zero_grad()
        plain_loss(plain, labels).backward()
        optimizer.step()
    ours = load_file(folder / "model.safetensors")
    gap, way = (
        sum((value - other[name]).square().sum() for name, value in plain.state_dict().items())
        for other in (ours, model.state_dict())
    )
    return float(gap / way) ** 0.5


def cross_entropy(model, labels):
    return functional.cross_entropy(model(INPUTS), labels)


@pytest.mark.parametrize(
    "keys",
    [
        {"workers": 1, "accumulate": 4},
        {"workers": 2, "batch": 1, "accumulate": 4},
        {},
        {"batched": True},
        {"rule": "average"},
        {"f": 3, "attack": "reverse"},
        {"transport": "grpc"},
    ],
    ids=str,
)
def test_each_label_counts_alike_within_a_worker_and_between_workers(keys, tmp_path):
    assert gap_to_a_plain_loop(tagger(), cross_entropy, tmp_path, **keys) < 1e-5


def test_the_default_momentum_is_that_of_the_whole_batch(tmp_path):
    assert gap_to_a_plain_loop(tagger(), cross_entropy, tmp_path, momentum=0.9, worker_momentum=None) < 1e-5


def test_class_weights_count_too(tmp_path):
    def loss(model, labels):
        return functional.cross_entropy(model(INPUTS), labels, torch.tensor(WEIGHTS))

    keys = {"loss": {"name": "cross_entropy", "weight": WEIGHTS}, "batch": 1, "accumulate": 2}
    assert gap_to_a_plain_loop(tagger(), loss, tmp_path, ALL_LABELS, **keys) < 1e-5


@pytest.mark.parametrize("function", [smoothed, mean_of_the_samples_sums, mean_of_the_samples_means])
def test_your_own_loss_is_weighed_by_what_it_divides_by(function, tmp_path):
    labels = LABELS_OF.clone()
    labels[0, 0] = 1
    gap = gap_to_a_plain_loop(
        tagger(), lambda model, own: function(model(INPUTS), own), tmp_path, labels, loss=function
    )
    assert gap < 1e-5


def test_a_models_own_loss_with_a_penalty_is_weighed_too(tmp_path):
    assert gap_to_a_plain_loop(OwnLoss(), lambda model, own: model(INPUTS, own)[0], tmp_path, loss="model") < 1e-5


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_model_with_an_auxiliary_loss_has_an_accuracy(smoothing):
    summary = run(
        JOB | {"model": OwnLoss(smoothing), "loss": "model", "data": (TensorDataset(INPUTS, ALL_LABELS),) * 2}
    )
    assert summary["initial"]["accuracy"] == pytest.approx(
        (tagger()(INPUTS).argmax(1) == ALL_LABELS).float().mean().item()
    )


def soft_cross_entropy(outputs, targets):
    return -(outputs.log_softmax(1) * targets).sum(1).mean()


@pytest.mark.parametrize("loss", ["cross_entropy", "torch.nn:CrossEntropyLoss", soft_cross_entropy])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_one_hot_labels_have_an_accuracy(loss, smoothing):
    torch.manual_seed(1)
    model, inputs, labels = nn.Linear(6, 4), INPUTS.flatten(0, 1), ALL_LABELS.flatten()[:24]
    targets = functional.one_hot(labels) * (1 - smoothing) + smoothing / 4
    initial = run(JOB | {"model": model, "loss": loss, "data": (TensorDataset(inputs, targets),) * 2})["initial"]
    assert initial["accuracy"] == pytest.approx((model(inputs).argmax(1) == labels).float().mean().item())
    assert initial["test_loss"] == pytest.approx(functional.cross_entropy(model(inputs), targets).item())


def with_counts(monkeypatch, change):
    """Pass each count that a worker sends through `change`, with its rank and the step."""
    compute = Worker._compute

    def changed(worker, task):
        reply, state = compute(worker, task)
        values = {**reply.values, LABELS: change(worker.rank, task.step, reply.values.get(LABELS))}
        return replace(reply, values=values), state

    monkeypatch.setattr(Worker, "_compute", changed)


@pytest.mark.parametrize("claim", [1e6, 0.0, -3.0])
def test_a_false_count_leaves_the_clean_model(claim, monkeypatch):
    labels = LABELS_OF.clone()
    labels[0, 0] = 1
    job = JOB | {"model": tagger(), "data": (TensorDataset(INPUTS, labels),) * 2, "f": 1, "steps": 60}
    clean = run(job)["model_sha256"]
    with_counts(monkeypatch, lambda rank, step, count: claim if rank == 1 and step > 20 else count)
    summary = run(job)
    assert summary["model_sha256"] == clean and bool(summary["workers"][1]["banned"]) == (claim >= 0)


def test_private_sites_tell_no_counts(monkeypatch):
    told = []
    with_counts(monkeypatch, lambda rank, step, count: told.append(count))
    run(JOB | {"model": tagger(), "data": lambda rank: (TensorDataset(INPUTS, LABELS_OF),) * 2})
    assert set(told) == {None}
