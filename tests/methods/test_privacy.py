"""What `dp_fedavg` keeps secret, and what its epsilon counts."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import kstest
from torch import nn

from quorumsgd import QuorumError, run
from quorumsgd.compute import secret_draws
from quorumsgd.compute.privacy import epsilon
from quorumsgd.config.load import load_config
from quorumsgd.methods.dp_fedavg import DpFedAvg
from tests.commands import CONTEXT, metrics

METHOD = {"name": "dp_fedavg", "local_steps": 1, "clip": 0.1, "noise": 2.0}
JOB = {"transport": "inprocess", "device": "cpu", "workers": 3, "steps": 6, "checkpoint_every": 3, "method": METHOD}


def spent(rounds):
    return epsilon(1.0, 2.0, rounds, 1e-5)


def test_secret_numbers_have_their_distributions(monkeypatch):
    monkeypatch.setattr(secret_draws.secrets, "token_bytes", np.random.default_rng(0).bytes)
    assert kstest(secret_draws.secret_uniform(100_000), "uniform").pvalue > 0.01
    assert kstest(secret_draws.secret_normal(100_000), "norm").pvalue > 0.01
    monkeypatch.setattr(secret_draws.secrets, "token_bytes", bytes)
    assert secret_draws.secret_normal(1) == pytest.approx(-9.155, abs=1e-3)  # the quantile of 2^-65


@pytest.mark.parametrize("given", [{}, {"secret": "auto"}])
def test_neither_the_draw_nor_the_noise_follows_from_the_config(given, tmp_path):
    job = JOB | {"workers": 64, "batch": 4, "steps": 1, "method": METHOD | {"fraction": 0.5, "noise": 100.0} | given}
    summaries = [run(job, tmp_path / name) for name in "ab"]
    one, other = ([worker["replies"] for worker in summary["workers"]] for summary in summaries)
    assert one != other and summaries[0]["secret_noise"] is True and summaries[0]["epsilon"] > 0
    models = [load_file(tmp_path / name / "model.safetensors") for name in "ab"]
    gaps = torch.cat([(models[0][name] - models[1][name]).flatten() for name in models[0]])
    assert gaps.std() == pytest.approx(2**0.5 * 100 * 0.1 / 32, rel=0.1)
    assert load_config(tmp_path / "a/config.yaml").method.options["secret"] is True


def test_seeded_noise_repeats_and_has_no_epsilon():
    one, other = (run(JOB | {"method": METHOD | {"secret": False}}) for _ in range(2))
    assert one["model_sha256"] == other["model_sha256"] and (one["epsilon"], one["secret_noise"]) == (None, False)


def run_until_killed(out, last):
    """The process dies as soon as the server holds the model of that step."""
    descend = DpFedAvg._descend

    def descend_and_die(self, context, change, step):
        descend(self, context, change, step)
        if step == last:
            os.kill(os.getpid(), signal.SIGKILL)

    DpFedAvg._descend = descend_and_die
    run(JOB | {"checkpoint_every": 0}, out)


def test_steps_that_a_kill_loses_still_count(tmp_path):
    process = CONTEXT.Process(target=run_until_killed, args=(tmp_path, 4))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(metrics(tmp_path)) < 4
    for _ in range(2):  # the second resume makes no step
        summary = run(JOB, tmp_path, resume=True)
        assert (summary["released_models"], summary["epsilon"]) == (4 + 6, spent(10))
    assert run(JOB | {"steps": 8}, tmp_path, resume=True)["epsilon"] == spent(12)


def test_a_run_that_kept_no_count_goes_by_its_metrics(tmp_path):
    run(JOB, tmp_path)
    shutil.rmtree(tmp_path / "checkpoint/step-00000006")
    for name in ("privacy.json", "summary.json", "model.safetensors"):
        (tmp_path / name).unlink()
    assert run(JOB, tmp_path, resume=True)["released_models"] == 6 + 3


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "released_models": -1}', '{"format": 2}'])
def test_a_count_that_cannot_be_read_is_refused(text, tmp_path):
    run(JOB | {"steps": 1}, tmp_path)
    (tmp_path / "privacy.json").write_text(text)
    with pytest.raises(QuorumError, match=r"privacy.json (is damaged|has format 2)"):
        run(JOB, tmp_path, resume=True)


def test_a_run_that_stops_early_answers_for_all_its_steps(tmp_path):
    keys = {"steps": 60, "validation": 0.1, "keep_best": "validation_accuracy", "early_stop": 1, "eval_every": 1}
    summary = run(JOB | keys, tmp_path)
    assert summary["released_models"] == summary["steps"] < 60 and summary["epsilon"] == spent(60)
    assert json.loads((tmp_path / "privacy.json").read_text())["released_models"] == summary["steps"]


def test_the_manuals_job_after_fifty_lost_steps():
    assert [round(epsilon(0.05, 1.0, rounds, 1e-5), 2) for rounds in (100, 150)] == [3.54, 4.22]


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.BatchNorm1d(64).requires_grad_(False), nn.Linear(64, 10)
        self.norm.running_mean.fill_(0.25)

    def forward(self, inputs):
        return self.last(self.norm.eval()(inputs.flatten(1)))


@pytest.mark.parametrize("keys", [{}, {"batched": True}, {"attackers": 1, "attack": "gaussian"}])
def test_constant_buffers_are_taken_and_kept(keys, tmp_path):
    summary = run(JOB | {"model": FrozenNorm} | keys, tmp_path)
    assert [worker["replies"] for worker in summary["workers"]] == [6, 6, 6]
    saved = load_file(tmp_path / "model.safetensors")
    assert all(saved[name].equal(buffer) for name, buffer in FrozenNorm().named_buffers())


class Remembering(FrozenNorm):
    """It copies a sample into a buffer, but only once training has moved its bias."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.last.bias)
        self.register_buffer("sample", torch.zeros(64))

    def forward(self, inputs):
        if self.training and self.last.bias.any():
            self.sample.copy_(inputs[0].flatten())
        return super().forward(inputs)


def test_a_buffer_that_changes_only_after_the_trial_ends_the_run_and_reaches_no_model(tmp_path):
    with pytest.raises(QuorumError, match="changed the model's buffer sample"):
        run(JOB | {"model": Remembering}, tmp_path)
    buffers = load_file(max(tmp_path.glob("checkpoint/step-*")) / "server.safetensors")["buffers"]
    assert not buffers[:64].any() and buffers[64:128].eq(0.25).all()


class RememberingInAParameter(Remembering):
    def __init__(self):
        super().__init__()
        self.sample = nn.Parameter(torch.zeros(64), requires_grad=False)


def test_a_simulated_worker_cannot_write_to_the_servers_frozen_parameters(tmp_path):
    run(JOB | {"model": RememberingInAParameter}, tmp_path)
    assert not load_file(tmp_path / "model.safetensors")["sample"].any()
