"""Regression targets of any size train under the defaults, and every result is in their own units."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics as reference
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.cli import main
from quorumsgd.config.load import load_config
from quorumsgd.models.mlp import mlp
from tests.commands import metrics, summary
from tests.plain_pytorch.jobs import SMALL, WHOLE_SET, assert_refused, assert_saved, plain_loop, random, saved, seeded
from tests.runs.jobs import start_server, start_workers, undisturbed

FEATURES, NOISE = random(200, 4).split([3, 1], dim=1)
WORTH = FEATURES @ torch.tensor([0.8, -0.5, 0.3]) + 0.1 * NOISE[:, 0]
PRICES = 300_000 + 80_000 * WORTH
HOUSES, FEW = TensorDataset(FEATURES, PRICES), TensorDataset(FEATURES[:32], PRICES[:32])
JOB = SMALL | {"loss": "mse", "steps": 100}


def net():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Flatten(0))


def write_table(path, rows=slice(None)):
    np.savetxt(path, np.c_[FEATURES, PRICES][rows], delimiter=",", header="a,b,c,label", comments="")
    return str(path)


def least_squares_error(targets):
    return reference.mean_squared_error(targets, LinearRegression().fit(FEATURES, targets).predict(FEATURES))


def scale_of(out):
    return load_config(out / "config.yaml").scale_targets


@pytest.mark.parametrize(("mean", "std"), [(300_000, 80_000), (5e10, 1e10), (150, 70), (2000, 1), (0, 0.001)])
def test_targets_of_any_size_are_fitted_about_as_well_as_by_least_squares(mean, std, tmp_path):
    targets, path = mean + std * WORTH, tmp_path / "houses.npz"
    np.savez(path, x_train=FEATURES, y_train=targets, x_test=FEATURES, y_test=targets)
    result = run(JOB | {"data": {"name": "npz", "path": path}})
    assert result["test_loss"] == pytest.approx(least_squares_error(targets), rel=0.6)


def test_a_tables_scores_and_export_are_in_the_targets_units(tmp_path, capsys):
    out, table = tmp_path / "out", write_table(tmp_path / "houses.csv")
    keys = {"data": {"name": "csv", "path": table, "test": table}, "metrics": ["mae"], "checkpoint_every": 50}
    result = run(JOB | keys, out)
    main(["export", str(out), "--out", str(tmp_path / "exported")])
    recipe, model = json.loads((tmp_path / "exported/preprocessing.json").read_text()), mlp((3,), 1)
    model.load_state_dict(load_file(tmp_path / "exported/model.safetensors"))
    predicted = model((FEATURES - torch.tensor(recipe["mean"])) / torch.tensor(recipe["std"])).detach()
    assert result["test_loss"] == pytest.approx(reference.mean_squared_error(PRICES, predicted), rel=1e-3)
    assert result["mae"] == pytest.approx(reference.mean_absolute_error(PRICES, predicted), rel=1e-3)
    assert result["test_loss"] < 1.6 * least_squares_error(PRICES)
    assert result["loss"] == pytest.approx(result["test_loss"], rel=0.7)  # of the last batches

    def evaluated(*arguments):
        capsys.readouterr()
        main(["evaluate", str(out), "--json", *arguments])
        return json.loads(capsys.readouterr().out)["mae"]

    assert evaluated() == pytest.approx(result["mae"], rel=1e-3)
    other = ("--set", f"data.test={write_table(tmp_path / 'other.csv', slice(20))}")
    expected = reference.mean_absolute_error(PRICES[:20], predicted[:20])
    assert [evaluated(*other), evaluated(*other, "--step", "100")] == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("loss", "plain"), [("mse", functional.mse_loss), ("l1", functional.l1_loss)])
def test_it_trains_as_a_plain_loop_does_on_standardised_targets(loss, plain, batched, tmp_path):
    inputs, prices = FEW.tensors
    mean, std, model = prices.mean(), prices.std(correction=0), seeded(net)()
    run(WHOLE_SET | {"model": seeded(net), "data": FEW, "loss": loss, "batched": batched}, tmp_path)
    plain_loop(model, lambda model: plain(model(inputs), (prices - mean) / std))
    (trained := net()).load_state_dict(saved(tmp_path))
    torch.testing.assert_close(trained(inputs), model(inputs) * std + mean, rtol=1e-3, atol=0)


def test_each_column_has_a_scale_and_the_loss_keeps_its_own_units(tmp_path):
    targets, model = torch.stack([PRICES, 3 + WORTH], dim=1), nn.Linear(3, 2)
    data, loss = TensorDataset(FEATURES, targets), nn.HuberLoss(delta=5000)
    result = run(JOB | {"model": model, "data": (data, data), "loss": loss}, tmp_path)
    model.load_state_dict(saved(tmp_path))
    assert result["test_loss"] == pytest.approx(loss(model(FEATURES), targets).item(), rel=1e-3)
    assert ((model(FEATURES) - targets).abs().mean(dim=0) < torch.tensor([10_000, 2])).all()


def test_a_resume_and_a_new_start_go_on_from_the_trained_model(tmp_path):
    job = JOB | {"model": net, "data": (HOUSES, HOUSES)}
    first = run(job | {"steps": 50}, tmp_path / "out")
    run(job | {"start_from": tmp_path / "out/model.safetensors", "steps": 1}, tmp_path / "tuned")
    assert metrics(tmp_path / "tuned")[0]["loss"] == pytest.approx(first["test_loss"], rel=0.7)
    assert run(job, tmp_path / "out", resume=True)["model_sha256"] == undisturbed(job)


def test_the_users_own_loop_is_left_as_it_is(tmp_path):
    job = WHOLE_SET | {"model": seeded(net), "data": FEW, "loss": "mse", "optimizer": {"lr": 1e-6}}
    run(job, tmp_path / "plain")
    model, (inputs, prices) = seeded(net)(), FEW.tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    assert_saved(tmp_path / "plain", plain_loop(model, lambda m: functional.mse_loss(m(inputs), prices), optimizer))
    run(job | {"scale_targets": True}, tmp_path / "scaled")
    assert scale_of(tmp_path / "scaled").mean == pytest.approx([prices.mean().item()], rel=1e-5)


class Bounded(nn.Sequential):
    def forward(self, inputs):
        return 1e6 * super().forward(inputs).sigmoid()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model": Bounded(nn.Linear(3, 1))}, "does not end in a trained linear layer"),
        ({"model": nn.Linear(3, 1, bias=False)}, "does not end in a trained linear layer"),
        ({"loss": "torch.nn:PoissonNLLLoss"}, "the loss is not least where the outputs equal the targets"),
    ],
)
def test_a_job_whose_outputs_mean_something_else_is_not_scaled(keys, reason, tmp_path):
    job = JOB | {"data": HOUSES, "steps": 1} | keys
    assert_refused(job | {"scale_targets": True}, reason, tmp_path / "refused")
    run(job, tmp_path / "out")
    assert scale_of(tmp_path / "out") is False


def test_sites_with_tables_of_other_prices_take_the_servers_scale(commands, tmp_path):
    order = PRICES.argsort().numpy()
    for name, rows in (("test", order[::5]), (0, order[:100]), (1, order[100:])):
        write_table(tmp_path / f"{name}.csv", rows)
    data = {"name": "csv", "path": f"{tmp_path}/{{rank}}.csv", "test": f"{tmp_path}/test.csv"}
    job = {"workers": 2, "steps": 60, "loss": "mse", "data": data}
    commands.config(**job, transport="grpc", keys="keys", cluster={"master": commands.addresses(1)[0]})
    commands.start("keys", "job.yaml").succeeds()
    workers = start_workers(commands, range(2), "--set", "data.test=absent")
    for command in (start_server(commands), *workers):
        command.succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job)
    assert summary(tmp_path / "out")["test_loss"] < 0.05 * PRICES.var()


def test_a_gpu_ends_where_the_cpu_does(gpu):
    job = JOB | {"model": net, "data": (HOUSES, HOUSES), "steps": 5, "metrics": ["mae"]}
    assert run(job | {"device": "cuda"})["mae"] == pytest.approx(run(job | {"device": "cpu"})["mae"], rel=1e-3)
