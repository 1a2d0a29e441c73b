"""Each kind of model, trained with `average` and in a plain loop. The whole `state_dict` must agree."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from quorumsgd import run
from tests.plain_pytorch.jobs import (
    CLASSES,
    POINT_SET,
    POINTS,
    WHOLE_SET,
    assert_saved,
    classify_points,
    plain_loop,
    random,
    seeded,
)
from tests.plain_pytorch.models import TwoLayers, WithExtraState, over_tokens

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class BehindAClosure(TwoLayers):
    def __init__(self):
        super().__init__()
        self.encode = lambda x: self.first(x).tanh()

    def forward(self, x):
        return self.out(self.encode(x))


class BehindAHook(TwoLayers):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.first.register_forward_hook(lambda layer, inputs, output: output * self.gain)


class KeepsAnActivation(TwoLayers):
    def forward(self, x):
        self.features = self.first(x).tanh()
        return self.out(self.features)


class Reentrant(TwoLayers):
    def forward(self, x):
        return checkpoint(self.out, self.first(x).tanh(), use_reentrant=self.training)


class GrowingCache(TwoLayers):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.ones(1), persistent=False)

    def forward(self, x):
        if len(self.positions) < x.shape[1]:
            self.positions = torch.linspace(1, 2, x.shape[1])
        return super().forward(x * self.positions)


class TiedAndFrozen(TwoLayers):
    def __init__(self):
        super().__init__()
        self.second = nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.out.bias.requires_grad_(False)

    def forward(self, x):
        return super().forward(self.second(x))


class LateStatistics(TwoLayers):
    """No trial reaches its BatchNorm, which it uses from the fifth pass on."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x):
        self.passes += self.training
        return super().forward(self.norm(x) if self.passes > 4 else x)


def around(layer):
    return nn.Sequential(layer, nn.Tanh(), nn.Linear(6, 3))


def transformer():
    layer = nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten(), nn.Linear(6, 3))


CLASSIFIERS = {
    "plain": TwoLayers,
    "closure": BehindAClosure,
    "hook": BehindAHook,
    "kept activation": KeepsAnActivation,
    "reentrant checkpoint": Reentrant,
    "growing cache": GrowingCache,
    "extra state": WithExtraState,
    "tied and frozen": TiedAndFrozen,
    "late statistics": LateStatistics,
    "batch norm": lambda: around(nn.BatchNorm1d(6)),
    "weight norm": lambda: around(nn.utils.weight_norm(nn.Linear(6, 6))),
    "spectral norm": lambda: around(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))),
    "scripted": lambda: torch.jit.script(TwoLayers()),
    "transformer": transformer,
}
ON_ONE_WORKER = {"batch norm", "late statistics"}  # whose statistics are those of a worker's batch


@pytest.mark.parametrize("given_as", ["function", "object"])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier(kind, given_as, tmp_path):
    build = seeded(CLASSIFIERS[kind])
    job = WHOLE_SET | {"model": build if given_as == "function" else build(), "data": (POINT_SET, POINT_SET)}
    run(job | ({"workers": 1, "batch": 32} if kind in ON_ONE_WORKER else {}), tmp_path)
    assert_saved(tmp_path, plain_loop(build(), classify_points))


@pytest.mark.parametrize("kind", ["closure", "weight norm"])
def test_over_rpc(kind, tmp_path):
    build = seeded(CLASSIFIERS[kind])
    run(WHOLE_SET | {"model": build(), "data": (POINT_SET, POINT_SET), "transport": "rpc"}, tmp_path)
    assert_saved(tmp_path, plain_loop(build(), classify_points))


def test_lazy_layers_are_sized_by_a_batch(tmp_path):
    start = seeded(lambda: around(nn.Linear(6, 6)))()
    job = WHOLE_SET | {"data": (POINT_SET, POINT_SET)}
    run(job | {"model": start, "optimizer": {"lr": 0}}, tmp_path / "start")
    lazy = {"model": lambda: around(nn.LazyLinear(6)), "start_from": tmp_path / "start/model.safetensors"}
    run(job | lazy, tmp_path / "lazy")
    assert_saved(tmp_path / "lazy", plain_loop(start, classify_points))


def test_trainable_bfloat16_weights_stay_bfloat16(tmp_path):
    build = seeded(lambda: TwoLayers().bfloat16())
    run(WHOLE_SET | {"model": build, "data": POINT_SET, "workers": 1, "batch": 32}, tmp_path)
    expected = plain_loop(build(), lambda model: functional.cross_entropy(model(POINTS.bfloat16()), CLASSES))
    assert (expected["out.weight"] - build().out.weight).abs().max() > 0.05
    assert_saved(tmp_path, expected, tolerance=4e-3)


class Packed(list):
    @staticmethod
    def collate_fn(items):
        rows, labels = zip(*items, strict=True)
        return pack_sequence(rows, enforce_sorted=False), torch.tensor(labels)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(1, 4), nn.Linear(4, 3)

    def forward(self, packed):
        return self.out(self.lstm(packed)[1][0][-1])


class Autoencoder(nn.Linear):
    def forward(self, x):
        return functional.mse_loss(super().forward(x), x)


class OwnLoss(TwoLayers):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits, "loss": functional.cross_entropy(logits, labels) + logits.square().mean()}


class TwoHeads(TwoLayers):
    def forward(self, x):
        return {"logits": super().forward(x), "size": self.first(x).sum(dim=1)}


def both_heads(outputs, targets):
    return (
        functional.cross_entropy(outputs["logits"], targets["kind"]) + (outputs["size"] - targets["size"]).abs().mean()
    )


LINES = Packed((point[: 2 + at % 4, None], int(label)) for at, (point, label) in enumerate(POINT_SET))
TOKENS, TAGS, SIZES = (random(32, 5) * 2).long() % 7, (POINTS[:, :4] > 0).long(), POINTS.sum(dim=1)
WEIGHTS = [1.0, 5.0, 2.0]
OTHER_TASKS = {
    "packed sequences": (
        Recurrent,
        {"data": LINES},
        lambda model: functional.cross_entropy(model(Packed.collate_fn(LINES)[0]), CLASSES),
    ),
    "no labels": (lambda: Autoencoder(6, 6), {"data": TensorDataset(POINTS), "loss": "model"}, lambda m: m(POINTS)),
    "its own loss": (
        OwnLoss,
        {"data": [{"x": x, "labels": label} for x, label in POINT_SET], "loss": "model"},
        lambda model: model(POINTS, CLASSES)["loss"],
    ),
    "dict targets": (
        TwoHeads,
        {"data": [(x, {"kind": label, "size": x.sum()}) for x, label in POINT_SET], "loss": both_heads},
        lambda model: both_heads(model(POINTS), {"kind": CLASSES, "size": SIZES}),
    ),
    "tokens": (
        lambda: nn.Embedding(7, 3),
        {"data": TensorDataset(TOKENS, TOKENS % 3)},
        lambda model: over_tokens(model(TOKENS), TOKENS % 3),
    ),
    "sparse embedding": (
        lambda: nn.Embedding(7, 3, sparse=True),
        {"data": TensorDataset(TOKENS, TOKENS % 3), "loss": over_tokens},
        lambda model: over_tokens(model(TOKENS), TOKENS % 3),
    ),
    "several labels": (
        lambda: nn.Linear(6, 4),
        {"data": TensorDataset(POINTS, TAGS), "loss": "torch.nn:BCEWithLogitsLoss"},
        lambda model: functional.binary_cross_entropy_with_logits(model(POINTS), TAGS.float()),
    ),
    "whole numbers to regress on": (
        lambda: nn.Linear(6, 1),
        {"data": TensorDataset(POINTS, SIZES.long()), "loss": nn.HuberLoss()},
        lambda model: functional.huber_loss(model(POINTS)[:, 0], SIZES.long().float()),
    ),
    "class weights as a list": (
        TwoLayers,
        {
            "data": POINT_SET,
            "loss": {"name": "torch.nn:CrossEntropyLoss", "weight": WEIGHTS},
            "workers": 1,
            "batch": 32,
        },
        lambda model: functional.cross_entropy(model(POINTS), CLASSES, torch.tensor(WEIGHTS)),
    ),
}


@pytest.mark.parametrize("kind", OTHER_TASKS)
def test_another_task(kind, tmp_path):
    build, job, loss_of = OTHER_TASKS[kind]
    run(WHOLE_SET | job | {"model": seeded(build), "data": (job["data"], job["data"])}, tmp_path)
    assert_saved(tmp_path, plain_loop(seeded(build)(), loss_of))
