"""Audits are on by default, so an ordinary job must pass them, and one that cannot must get a rule."""

import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from tests.data.files import write_classes
from tests.methods.jobs import JOBS as METHODS
from tests.plain_pytorch.jobs import CLASSES, POINT_SET, POINTS
from tests.plain_pytorch.models import TwoLayers
from tests.plain_pytorch.small_gpt import job_on
from tests.runs.training import with_batch_norm, with_dropout

JOB = {"transport": "inprocess", "device": "cpu", "workers": 3, "batch": 4, "steps": 14, "checkpoint_every": 0}
ON_POINTS = {"model": TwoLayers, "data": (POINT_SET, POINT_SET)}
TOKENS = TensorDataset(torch.arange(160).view(32, 5), CLASSES)  # each row of an embedding is in one sample
PRICES = TensorDataset(POINTS, POINTS[:, :1] * 5e4 + 3e5)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(160, 4, sparse=True), nn.Linear(4, 3)
        self.lstm = nn.LSTM(4, 4, 2, dropout=0.3, batch_first=True)

    def forward(self, tokens):
        return self.out(self.lstm(self.embedding(tokens))[0][:, -1])


class Augmented(Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return POINTS[index] + 0.1 * (torch.randn(6) + np.random.rand() + random.random()), CLASSES[index]


class Langevin(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)

    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 0.01 * (torch.randn_like(parameter) + np.random.randn())


NOISY = f"{__name__}:Langevin"
JOBS = {
    "BatchNorm, accumulated, on a narrow wire": {"model": with_batch_norm, "accumulate": 2, "wire": "bfloat16"},
    "dropout on two threads": {"model": with_dropout, "threads": 2},
    "bfloat16": {"precision": "bfloat16"},
    "float16": {"precision": "float16"},
    "augmentation": ON_POINTS | {"data": (Augmented(), POINT_SET)},
    "sparse rows and an RNN": {"model": Recurrent, "data": (TOKENS, TOKENS), "optimizer": "adam"},
    "scaled targets": {"data": (PRICES, PRICES), "loss": "mse"},
    "noise on the server": ON_POINTS | {"optimizer": NOISY},
    "noise in a look ahead": ON_POINTS | {"optimizer": NOISY, "method": "sampa"},
    "noise in local steps": ON_POINTS
    | {"optimizer": NOISY, "method": {"name": "local_sgd", "local_steps": 2, "server_optimizer": NOISY}},
    "noise in inner steps": ON_POINTS | {"method": {"name": "diloco", "local_steps": 2, "inner": NOISY}},
    **{name: {"method": name} for name in ("sam", "d_rr", "cd_grab")},
    "sampa in pairs": {"method": {"name": "sampa", "pairs": True}, "workers": 4},
}


def assert_a_liar_changes_nothing(job, folder):
    """The liar begins unnoticed, and is caught in the last 10 steps at the latest. Return both summaries."""
    clean = run(JOB | job | {"f": 0}, folder / "clean")
    attacked = run(JOB | job | {"f": 1, "attack": {"name": "sign_flip", "start": 2}}, folder / "attacked")
    assert (attacked["status"], attacked["defence"]) == ("finished", "verified")
    assert [worker["rank"] for worker in attacked["workers"] if worker["banned"]] == [0]
    assert attacked["model_sha256"] == clean["model_sha256"]
    return clean, attacked


@pytest.mark.parametrize("name", JOBS)
def test_a_liar_leaves_the_model_of_the_run_without_audits(tmp_path, name):
    assert_a_liar_changes_nothing(JOBS[name], tmp_path)


@pytest.mark.slow
def test_so_it_does_with_augmented_images_from_loaders(tmp_path):
    write_classes(tmp_path / "images", each=8)
    data = {"name": "image_folder", "root": tmp_path / "images", "size": 8, "augment": True}
    assert_a_liar_changes_nothing({"data": data, "loaders": 1}, tmp_path)


def test_so_it_does_with_a_lora_adapter(tmp_path, small):
    job = job_on(small, lora=2)
    assert_a_liar_changes_nothing({"model": job["model"], "data": job["data"], "batch": 2}, tmp_path)


def test_so_it_does_on_a_gpu(tmp_path, gpu):
    assert_a_liar_changes_nothing({"model": with_dropout, "device": "cuda", "deterministic": True}, tmp_path)


def test_the_best_model_and_the_early_stop_are_those_of_the_clean_run(tmp_path, monkeypatch):
    monkeypatch.setattr("quorumsgd.ps.verify.spot_checks.chance_of_audit", lambda *_: 0)  # so only the end catches it
    job = {"validation": 0.2, "keep_best": "validation_loss", "early_stop": 2, "eval_every": 7}
    job |= {"optimizer": {"lr": 4}, "steps": 100}
    clean, attacked = assert_a_liar_changes_nothing(job, tmp_path)
    assert clean["stopped_early"] and attacked["undone_steps"]
    assert (attacked["steps"], attacked["best"]) == (clean["steps"], clean["best"])


def test_a_noisy_optimizer_draws_anew_for_each_step_worker_and_seed(tmp_path):
    draws = []

    class Drawing(torch.optim.SGD):
        def step(self):
            draws.append(torch.rand(()).item())

    for seed in (1, 2):
        method = {"name": "local_sgd", "local_steps": 2}
        run(JOB | {"optimizer": Drawing, "method": method, "steps": 2, "seed": seed}, tmp_path / str(seed))
    assert len(set(draws)) == len(draws) >= 2 * 2 * 3 * 2


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(POINT_SET)


class SeldomNegated(Augmented):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return POINTS[index] * (-1 if self.generator.random() < 1e-9 else 1), CLASSES[index]


class SeededByIndex(Augmented):
    generator = random.Random()

    def __getitem__(self, index):
        self.generator.seed(index)
        return POINTS[index] + self.generator.random(), CLASSES[index]


class SeldomFlipping(TwoLayers):
    generator = random.Random(0)

    def forward(self, x):
        return super().forward(x.flip(1) if self.generator.random() < 1e-9 else x)


class WarmingUp(TwoLayers):
    passes = 0

    def forward(self, x):
        self.passes += 1
        return super().forward(x) * (1 if self.passes < 100 else 2)


class LaterSmoothed(nn.Module):
    passes = 0

    def forward(self, outputs, targets):
        self.passes += 1
        return nn.functional.cross_entropy(outputs, targets, label_smoothing=0 if self.passes < 1000 else 0.1)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (ON_POINTS | {"data": (Streamed(), POINT_SET)}, "it is a stream"),
        (ON_POINTS | {"data": lambda rank: (POINT_SET, POINT_SET)}, "each worker has its own data"),
        (ON_POINTS | {"data": (SeldomNegated(), POINT_SET)}, "draws from a generator of its own"),
        (ON_POINTS | {"model": SeldomFlipping}, "SeldomFlipping or its loss draws from a generator of its own"),
        (ON_POINTS | {"model": WarmingUp}, "WarmingUp changes its attribute passes in each pass"),
        (ON_POINTS | {"loss": LaterSmoothed}, "LaterSmoothed changes its attribute passes in each pass"),
        (METHODS["md_gan"], "the work of method md_gan"),
        (METHODS["fegan"], "the work of method fegan"),
    ],
)
def test_a_job_that_cannot_be_repeated_gets_another_defence_and_is_told_why(tmp_path, caplog, keys, reason):
    with caplog.at_level(logging.INFO, "quorumsgd"):
        summary = run(JOB | keys | {"f": 1, "steps": 1}, tmp_path)
    (line,) = [message for message in caplog.messages if "Defence: " in message]
    defence = "rule guarded" if "There is no vote" in line else "the sites vote between a plain and a guarded model"
    assert f"Defence: {defence}, since the server cannot repeat the work" in line and reason in line
    assert summary["defence"] == ("rule" if "stream" in reason or "gan" in reason else "voted")
    assert len(set(caplog.messages)) == len(caplog.messages)


@pytest.mark.parametrize("keys", [{"data": (SeededByIndex(), POINT_SET)}, {"model": WarmingUp, "audit": 1}])
def test_state_that_is_set_anew_or_vouched_for_keeps_the_verified_mean(keys):
    assert prepare(load_config(JOB | ON_POINTS | keys | {"f": 1})).defence.startswith("the verified mean")
