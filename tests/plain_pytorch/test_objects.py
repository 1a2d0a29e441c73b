"""Data sets, loaders, streams and schedulers, handed over from Python."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, WeightedRandomSampler

from quorumsgd import run
from tests.plain_pytorch.jobs import (
    CLASSES,
    POINT_SET,
    POINTS,
    WHOLE_SET,
    assert_refused,
    assert_saved,
    classify_points,
    plain_loop,
    seeded,
)
from tests.plain_pytorch.models import TwoLayers

build = seeded(TwoLayers)
JOB = WHOLE_SET | {"model": build, "data": POINT_SET}


def test_a_loader_gives_its_batch_size_and_its_collation(tmp_path):
    def doubled(items):
        inputs, labels = torch.utils.data.default_collate(items)
        return 2 * inputs, labels

    job = {key: value for key, value in JOB.items() if key != "batch"}
    run(job | {"data": DataLoader(POINT_SET, batch_size=16, shuffle=True, collate_fn=doubled)}, tmp_path)
    assert_saved(tmp_path, plain_loop(build(), lambda m: torch.nn.functional.cross_entropy(m(2 * POINTS), CLASSES)))


def test_without_a_test_set_there_is_no_test_score():
    summary = run(JOB | {"validation": 0.25})
    assert summary["accuracy"] is None and "test_loss" not in summary and summary["validation_loss"] > 0


class Points(IterableDataset):
    def __iter__(self):
        return iter(zip(POINTS, CLASSES, strict=True))


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_workers_take_a_streams_batches_in_turn_and_go_on_from_there_after_a_resume(transport, tmp_path):
    job = JOB | {"data": (Points(), POINT_SET), "batch": 3, "transport": transport}
    run(job | {"steps": 3}, tmp_path)
    run(job, tmp_path, resume=True)
    batches = iter(torch.arange(48).view(8, 6) % 32)

    def loss_of(model):
        return torch.nn.functional.cross_entropy(model(POINTS[batch := next(batches)]), CLASSES[batch])

    assert_saved(tmp_path, plain_loop(build(), loss_of))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (lr_scheduler.StepLR, {"step_size": 3, "gamma": 0.5}),
        (lr_scheduler.CosineAnnealingLR, {"T_max": 8}),
        (lr_scheduler.OneCycleLR, {"max_lr": 0.5, "total_steps": 8}),
    ],
)
def test_torchs_schedulers_give_the_weights_of_a_plain_loop_also_across_a_resume(kind, options, tmp_path):
    job = JOB | {"schedule": {"name": kind, **options}, "optimizer": {"lr": 0.1, "momentum": 0.9}}
    run(job | {"steps": 4}, tmp_path)
    run(job, tmp_path, resume=True)
    optimizer = torch.optim.SGD((model := build()).parameters(), lr=0.1, momentum=0.9)
    assert_saved(tmp_path, plain_loop(model, classify_points, optimizer, scheduler=kind(optimizer, **options)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": DataLoader(POINT_SET, 4, sampler=WeightedRandomSampler([1] * 32, 32))}, "WeightedRandomSampler"),
        ({"data": (list(DataLoader(POINT_SET, 8)), POINT_SET)}, "as single samples and not as batches"),
        ({"data": (POINTS, CLASSES)}, "Pass TensorDataset"),
        ({"data": lambda: iter(POINT_SET)}, "can be read only once"),
        ({"data": Points(), "validation": 0.2}, "validation needs samples .* by number, .* it is a stream"),
        ({"schedule": lr_scheduler.ReduceLROnPlateau}, "goes by the step alone"),
        ({"schedule": {"name": lr_scheduler.OneCycleLR, "max_lr": 1, "total_steps": 3}}, "fails after 4 steps"),
        ({"optimizer": torch.optim.SGD(TwoLayers().parameters())}, "Pass the class"),
    ],
)
def test_what_cannot_be_followed_is_refused(keys, message, tmp_path):
    assert_refused(JOB | keys, message, tmp_path)


@pytest.mark.parametrize("sampler", [SequentialSampler(range(8)), RandomSampler(range(8)), list(range(8))])
def test_a_sampler_over_some_samples_keeps_the_others_out(sampler, tmp_path):
    run(JOB | {"data": DataLoader(POINT_SET, 4, sampler=sampler), "batch": 4}, tmp_path)
    assert_saved(tmp_path, plain_loop(build(), lambda model: cross_entropy(model(POINTS[:8]), CLASSES[:8])))


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_a_built_model_keeps_the_hooks_on_its_gradients(transport, tmp_path):
    def halve(parameter):
        parameter.grad /= 2

    first, second, *_ = (model := build()).parameters()
    first.register_hook(lambda gradient: gradient.triu())
    second.register_post_accumulate_grad_hook(halve)
    run(JOB | {"model": model, "transport": transport}, tmp_path)
    assert_saved(tmp_path, plain_loop(model, classify_points))


class Penalised(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, outputs, targets):
        return cross_entropy(outputs, targets) + sum(each.square().sum() for each in self.model.parameters())


@pytest.mark.parametrize("as_function", [False, True])
def test_a_loss_that_holds_the_model_is_refused(as_function, tmp_path):
    loss = Penalised(model := build())
    keys = {"model": model, "loss": (lambda outputs, targets: loss(outputs, targets)) if as_function else loss}
    assert_refused(JOB | keys, "For a penalty on the weights", tmp_path)


def test_a_frozen_batch_norm_and_a_summing_loss_are_warned_of(caplog):
    caplog.set_level("WARNING")
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 3))
    run(JOB | {"model": model.eval(), "loss": torch.nn.CrossEntropyLoss(), "steps": 1})
    assert not caplog.text
    model.train()[0].eval()
    run(JOB | {"model": model, "loss": torch.nn.CrossEntropyLoss(reduction="sum"), "steps": 1})
    assert "layer 0 of model" in caplog.text and "2 times shorter" in caplog.text
