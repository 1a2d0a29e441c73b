"""What a run computes, checked against plain PyTorch."""

import copy
import hashlib
import json
import logging
import math
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

from quorumsgd import Config, QuorumError, run
from quorumsgd.config.load import load_config
from quorumsgd.data.digits import digits
from quorumsgd.hardware.devices import choose_device
from quorumsgd.plan.prepare import prepare
from tests.commands import events, metrics
from tests.data.files import everything
from tests.runs.training import FASHION, JOB, Odd, dict_samples, needs_fashion, trained, with_batch_norm


@pytest.mark.parametrize(("beta", "accumulate"), [(0, 1), (0.9, 1), (0, 3)])
def test_the_average_is_plain_sgd_on_the_joined_batches(tmp_path, beta, accumulate):
    keys = {"worker_momentum": beta, "accumulate": accumulate, "optimizer": {"lr": 0.1, "weight_decay": 0.01}}
    keys["schedule"] = {"name": "multi_step", "milestones": [10], "gamma": 0.2}
    plan = prepare(load_config(JOB | keys))
    model = copy.deepcopy(plan.learner.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10], 0.2)
    momenta = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for step in range(20):
        batches = [plan.shard(rank).batch(step * accumulate + part) for rank in range(5) for part in range(accumulate)]
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        for parameter, momentum in zip(model.parameters(), momenta, strict=True):
            parameter.grad = momentum.mul_(beta).add_((1 - beta) * parameter.grad).clone()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(trained(tmp_path, **keys)[1], dict(model.state_dict()), rtol=0, atol=1e-6)


@needs_fashion
@pytest.mark.parametrize(
    ("rule", "attack", "low", "high"),
    [
        ("average", "none", 0.82, 1),
        ("average", "reverse", 0, 0.2),
        *[(rule, "reverse", 0.78, 1) for rule in ("median", "krum", "flag")],
    ],
)
def test_fashion_mnist_under_attack(rule, attack, low, high):
    config = load_config(FASHION, [f"rule={rule}", f"attack={attack}", "transport=inprocess"])
    assert low <= run(config)["accuracy"] <= high


@needs_fashion
@pytest.mark.parametrize("rule", ["median", "multi_krum"])
@pytest.mark.parametrize("attack", ["reverse", "random", "{name: ipm, epsilon: 2}"])
def test_the_most_suspected_workers_are_the_attackers(rule, attack):
    workers = run(load_config(FASHION, [f"rule={rule}", f"attack={attack}", "transport=inprocess"]))["workers"]
    suspicion = [worker["suspicion"] for worker in workers]
    assert max(suspicion) <= 1 and min(suspicion[:3]) > 0.5 > max(suspicion[3:]) and min(suspicion) >= 0


def test_the_folder_holds_the_run_and_its_config_repeats_it(tmp_path):
    out = tmp_path / "a run"
    summary = run(Config(**JOB, eval_every=8, f=1, attack="random", rule="bucketing+median", tensorboard=True), out)
    records = metrics(out)
    assert [record["step"] for record in records] == list(range(1, 21))
    assert [record["step"] for record in records if "accuracy" in record] == [8, 16, 20]
    assert (records[-1]["accuracy"], records[-1]["loss"]) == (summary["accuracy"], summary["loss"])
    assert records[3]["bytes_sent"] == records[3]["bytes_received"] == 5 * 1810 * 4
    assert all(records[3][f"{part}_seconds"] > 0 for part in ("compute", "transfer", "rule", "update"))
    assert summary == json.loads((out / "summary.json").read_text()) and len(events(out, "joined")) == 5
    assert summary["model_sha256"] == hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()
    assert summary["model_sha256"] == run(out / "config.yaml")["model_sha256"]
    assert summary["model_sha256"] != run(load_config(out / "config.yaml", ["seed=2"]))["model_sha256"]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [event.step for event in EventAccumulator(str(out / "tensorboard")).Reload().Scalars("accuracy")] == [
        8,
        16,
        20,
    ]
    with pytest.raises(QuorumError, match="already holds a run"):
        run(JOB, out)
    assert metrics(out) == records


def test_a_run_neither_uses_nor_changes_the_callers_random_state():
    def with_dropout():
        return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))

    results = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = torch.get_rng_state(), torch.get_num_threads()
        results.add(run(JOB | {"model": with_dropout})["model_sha256"])
        assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]
    assert len(results) == 1


def test_training_goes_on_while_an_evaluation_is_held_up(tmp_path):
    trained_on, calls = threading.Event(), []

    class Model(nn.Linear):
        def forward(self, images):
            calls.append(self.training)
            if sum(calls) > 5 * 15:
                trained_on.set()
            assert self.training or sum(calls) < 5 * 10 or trained_on.wait(60)  # not in the trial before step 1
            return super().forward(images.flatten(1))

    run(JOB | {"model": lambda: Model(64, 10), "eval_every": 10}, tmp_path / "held")
    at_ten = run(JOB | {"model": lambda: Model(64, 10), "steps": 10})
    assert metrics(tmp_path / "held")[9]["test_loss"] == at_ten["test_loss"]


def test_a_failure_in_evaluation_is_one_error_and_no_checkpoint_outruns_the_metrics(tmp_path):
    calls = []

    class Model(nn.Linear):
        def forward(self, images):
            calls.append(self.training)
            assert self.training or sum(calls) < 5 * 10, "broken"
            return super().forward(images.flatten(1))

    with pytest.raises(QuorumError, match="server 0 failed with AssertionError: broken"):
        run(JOB | {"model": lambda: Model(64, 10), "eval_every": 10, "checkpoint_every": 5}, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == ["step-00000005"]
    assert len(metrics(tmp_path)) == 9


def test_divergence_ends_the_run_with_its_result_in_strict_json(tmp_path):
    summary = run(JOB | {"f": 1, "rule": "average", "attack": {"name": "reverse", "scale": 1e30}}, tmp_path)
    assert summary["status"] == "diverged" and summary["accuracy"] < 0.2 and summary["test_loss"] is None


def test_more_bad_replies_than_f_are_no_quorum_and_not_divergence():
    with pytest.raises(QuorumError, match="workers 0, 1: non-finite"):
        run(JOB | {"f": 1, "attackers": 2, "attack": "nan", "audit": False})


def test_by_default_others_do_the_work_of_more_than_f_workers_that_send_nan():
    assert run(JOB | {"f": 1, "attackers": 2, "attack": "nan"})["model_sha256"] == run(JOB)["model_sha256"]


def test_f_drops_for_a_silent_worker_only_as_far_as_it_must_and_says_so(caplog):
    seen = []

    def spy(rows, f):
        seen.append((len(rows), f))
        return rows.mean(0)

    spy.min_rows = lambda f: 2 * f + 3
    for workers, attack, expected in (
        (9, "silent", (7, 2)),
        (7, "silent", (5, 1)),
        (9, "nan", (7, 2)),
        (9, "wrong_shape", (7, 0)),
    ):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "quorumsgd"):
            run(JOB | {"workers": workers, "f": 2, "attack": attack, "rule": spy, "steps": 2, "min_f": 0})
        assert seen[-1] == expected and caplog.text.count("so it runs with f=1") == (workers == 7)


@pytest.mark.parametrize("value", [1e6, -1])
def test_batch_norm_statistics_are_trained_and_withstand_an_attacker(tmp_path, value):
    attack = {"name": "poison_buffers", "value": value}
    summary, state = trained(tmp_path, model=with_batch_norm, steps=80, f=1, attack=attack, rule="median")
    model = with_batch_norm().eval()
    model.load_state_dict(state)
    inputs, labels = everything(digits().test)
    assert (model(inputs).argmax(1) == labels).sum().item() / len(labels) == summary["accuracy"] > 0.9
    assert state["2.num_batches_tracked"] == 80
    torch.testing.assert_close(state["2.running_mean"], model[:2](inputs).mean(0), rtol=0, atol=0.2)


def test_frozen_tied_and_unused_parameters_and_dict_batches(tmp_path):
    keys = {"model": Odd, "data": dict_samples, "steps": 100, "optimizer": {"name": "adam", "lr": 0.05}}
    initial = prepare(load_config(JOB | keys)).learner.model.state_dict()
    summary, state = trained(tmp_path, **keys)
    assert summary["accuracy"] == 1 and torch.equal(state["tied.weight"], state["first.weight"])
    assert {name for name in state if not torch.equal(state[name], initial[name])} == {
        f"{layer}.{part}" for layer in ("first", "tied") for part in ("weight", "bias")
    }
    assert metrics(tmp_path / "run-0")[0]["bytes_sent"] == 5 * (12 + 3 + 12) * 4


@pytest.mark.parametrize("loss", ["mse", "torch.nn:MSELoss"])
def test_regression_on_each_workers_private_data_finds_the_line(tmp_path, loss):
    def private(rank):
        x = torch.linspace(-1, 1, 5)[:, None] + (rank or 0) / 5
        return (None if rank is None else TensorDataset(x, 2 * x - 1)), TensorDataset(x, 2 * x - 1)

    summary, state = trained(tmp_path, model=lambda: nn.Linear(1, 1).double(), data=private, loss=loss, steps=300)
    assert [state["weight"].item(), state["bias"].item()] == pytest.approx([2, -1], abs=1e-3)
    assert summary["accuracy"] is None and summary["test_loss"] < 1e-6


@pytest.mark.parametrize("keys", [{"precision": "bfloat16"}, {"precision": "float16"}, {"wire": "bfloat16"}])
def test_fewer_bits_give_nearly_the_same_model(tmp_path, keys):
    (_, exact), (_, rough) = trained(tmp_path), trained(tmp_path, **keys)
    assert 0 < max((exact[name] - rough[name]).abs().max() for name in exact) < 5e-3
    first = metrics(tmp_path / "run-1")[0]
    assert first["bytes_sent"] == first["bytes_received"] == 5 * 1810 * (2 if "wire" in keys else 4)


def test_a_run_starts_from_a_safetensors_file_that_fits(tmp_path):
    summary, state = trained(tmp_path)
    start = {"start_from": tmp_path / "run-0/model.safetensors", "optimizer": {"lr": 0}, "seed": 9}
    assert run(JOB | start)["model_sha256"] == summary["model_sha256"]
    with pytest.raises(QuorumError, match=r"1.weight has the shape \(24, 64\), not \(9, 64\)"):
        run(JOB | start | {"model": {"hidden": 9}})
    save_file(state | {"1.bias": state["1.bias"] * math.nan}, start["start_from"])
    with pytest.raises(QuorumError, match="initial model's loss is nan"):
        run(JOB | start)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Linear(5, 10), r"does not fit data digits: on 4 samples of shape \(1, 8, 8\)"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 9)), "Give the model 10 outputs"),
        (lambda: nn.Linear(8, 8).requires_grad_(False), "nothing to train"),
        (lambda: "model", "Return a torch.nn.Module"),
    ],
)
def test_a_model_that_cannot_train_is_refused_before_the_folder_is_made(tmp_path, model, message):
    with pytest.raises(QuorumError, match=message):
        run(JOB | {"model": model}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rule", ["fltrust", "centered_clipping", "flag"])
def test_rules_with_a_root_a_state_or_their_own_scale_train(rule):
    assert run(JOB | {"f": 1, "attack": "reverse", "rule": rule, "steps": 150})["accuracy"] > 0.88


@pytest.mark.skipif(torch.cuda.is_available() or not torch.backends.cuda.is_built(), reason="needs CUDA to fail")
def test_a_gpu_that_only_nvml_knows_of_does_not_stop_the_cpu_and_auto_names_it():
    script = """
import torch, quorumsgd
torch.cuda._device_count_nvml = lambda: 1
job = {"workers": 1, "steps": 2, "optimizer": "adam", "transport": "inprocess"}
print(quorumsgd.run(job | {"device": "cpu"})["status"])
try:
    quorumsgd.run(job)
except quorumsgd.QuorumError as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("finished\ndevice is auto, and cuda:0 is listed but cannot be used") and "NVIDIA" in output


def test_workers_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [str(choose_device(name, 3)) for name in ("auto", "cuda", "cuda:0", "cpu")] == [
        "cuda:1",
        "cuda:1",
        "cuda:0",
        "cpu",
    ]
    with pytest.raises(QuorumError, match="cuda:0 to cuda:1"):
        choose_device("cuda:2")
