"""`batched: true` against the exact path, and the validation split."""

import pytest
import torch
from torch import nn

from quorumsgd import QuorumError, run
from quorumsgd.compute.replay import _Recording
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from tests.runs.training import JOB, Odd, dict_samples, images, trained, with_batch_norm, with_dropout


@pytest.mark.parametrize(
    "keys",
    [
        {"f": 1, "attack": "ipm", "rule": "trimmed_mean"},
        {"f": 1, "attack": "backdoor", "rule": "average"},
        {"model": with_dropout},
        {"model": with_batch_norm},
        {"model": Odd, "data": dict_samples},
        {"model": with_dropout, "method": "sam"},
        {"model": with_dropout, "method": "sampa"},
        {"model": with_dropout, "method": {"name": "local_sgd", "fraction": 0.6}, "optimizer": {"momentum": 0.5}},
        {"model": with_batch_norm, "method": "local_sgd", "f": 1, "attack": {"name": "backdoor", "stop": 4}},
        {"method": {"name": "dp_fedavg", "fraction": 0.5, "noise": 0, "secret": False}, "balance_classes": True},
        {"f": 1, "attack": {"name": "slow", "start": 3, "stop": 4}, "deadline": 1},
    ],
)
def test_one_batched_call_gives_the_exact_model_up_to_rounding(tmp_path, keys):
    (_, exact), (_, batched) = (trained(tmp_path, steps=8, batched=batched, **keys) for batched in (False, True))
    torch.testing.assert_close(batched, exact, rtol=0, atol=2e-6)
    assert load_config(tmp_path / "run-1/config.yaml").batched


@pytest.mark.parametrize("method", ["sgd", {"name": "local_sgd", "local_steps": 2}])
@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_replaying_the_operators_changes_no_bit(monkeypatch, model, method):
    job = JOB | {
        "model": model,
        "data": images,
        "method": method,
        "workers": 2,
        "batch": 2,
        "steps": 5,
        "batched": True,
    }
    replays, replay = [], _Recording.__call__
    monkeypatch.setattr(_Recording, "__call__", lambda *given: replays.append(1) or replay(*given))
    replayed = run(job)["model_sha256"]
    assert len(replays) >= 3
    monkeypatch.setattr("quorumsgd.compute.replay.MOST_BYTES", 0)
    assert run(job)["model_sha256"] == replayed


def test_the_model_runs_once_a_step():
    calls = []

    class Model(nn.Linear):
        def forward(self, images):
            calls.append(self.training)
            return super().forward(images.flatten(1))

    for steps in (5, 15):
        calls.append("start")
        run(JOB | {"model": lambda: Model(64, 10), "batched": True, "steps": steps})
    second = calls.index("start", 1)
    assert calls[second:].count(True) - calls[:second].count(True) == 10


class Noisy(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1) + torch.randn(len(images), 64))


class Branching(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1) if images.sum() > 0 else -images.flatten(1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": lambda: Noisy(64, 10)}, "gives other gradients under vmap"),
        ({"model": lambda: Branching(64, 10)}, "does not run under vmap"),
        ({"transport": "rpc"}, "Set transport to inprocess"),
        ({"method": "diloco"}, "all compute at one point, but method is diloco"),
        ({"method": "local_sgd", "clip_grad_norm": 1}, "clip_grad_norm may look at a whole tensor"),
    ],
)
def test_what_cannot_be_batched_is_refused(keys, message):
    with pytest.raises(QuorumError, match=message):
        run(JOB | {"batched": True} | keys)


def test_no_worker_gets_a_validation_sample(tmp_path):
    keys = {"validation": 0.2, "split": "dirichlet"}
    plan = prepare(load_config(JOB | keys))
    dealt = [int(index) for rank in range(5) for index in plan.shard(rank).indices]
    assert len(plan.validation) == 287 and sorted(dealt + plan.validation.tolist()) == list(range(1437))
    summary, state = trained(tmp_path, **keys)
    plan.learner.model.load_state_dict(state)
    images, labels = plan.data.train.batch(plan.validation)
    assert summary["validation_accuracy"] == (plan.learner.model(images).argmax(1) == labels).sum().item() / 287
