import copy
import math

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.methods.gan.adversarial import real_images
from quorumsgd.methods.gan.class_balance import Ledger, flaw_in_counts, kl_weights
from quorumsgd.methods.gan.sample_quality import frechet_distance
from quorumsgd.plan.prepare import prepare
from quorumsgd.streams import derive_seed, torch_stream
from quorumsgd.task import Result
from tests.runs.training import JOB, trained

COUNTS = np.array([[50.0, 50], [100, 0], [0, 100]])
SMALL = {"name": "mlp_gan", "hidden": 16, "latent": 8}


def worker_states(out, step):
    return [load_file(path) for path in sorted(out.glob(f"checkpoint/step-{step:08d}/worker-*.safetensors"))]


def test_the_frechet_distance_of_known_normals():
    unit = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], dtype=torch.float64) * math.sqrt(3) / 2  # covariance I
    assert frechet_distance(unit, 2 * unit + torch.tensor([3, 4])) == pytest.approx(27)
    assert math.isnan(frechet_distance(unit, unit * math.inf))


@pytest.mark.parametrize("count", [5, 60])
def test_the_frechet_distance_agrees_with_scipys_matrix_root(count):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(count, 8)) @ rng.normal(size=(8, 8)), rng.normal(1, 2, (40, 8))
    one, other = np.cov(first.T), np.cov(second.T)
    expected = ((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(
        one + other - 2 * scipy.linalg.sqrtm(one @ other).real
    )
    assert frechet_distance(torch.from_numpy(first), torch.from_numpy(second)) == pytest.approx(expected, rel=1e-6)


def test_kl_weights_and_balanced_picks():
    assert kl_weights(COUNTS, np.arange(3), -1) == pytest.approx([0.3865, 0.3068, 0.3068], abs=1e-4)
    assert kl_weights(COUNTS, np.arange(3), 1) == pytest.approx([0.2841, 0.3579, 0.3579], abs=1e-4)
    assert kl_weights(COUNTS, np.array([1, 2]), -1).tolist() == [0.5, 0.5]
    ledger = Ledger(COUNTS, np.zeros(2), np.zeros(3))
    assert [ledger.pick(2, {0, 1, 2}, step) for step in range(1, 5)] == [[0, 1], [2, 0], [1, 0], [2, 0]]
    assert ledger.pick(2, {1}, 5) == [1]


@pytest.mark.parametrize("counts", [[-1, 5], [0, 0], [0.5, 1], [1e30, 1]])
def test_impossible_counts_are_a_flaw(counts):
    assert flaw_in_counts(Result({"counts": torch.tensor(counts).float()}))
    assert flaw_in_counts(Result({"counts": torch.tensor([0.0, 3])})) is None


class Own(nn.Module):
    latent = 5

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Unflatten(1, (1, 8, 8))).double()
        self.discriminator = nn.Sequential(nn.Flatten(), nn.Linear(64, 7), nn.Tanh(), nn.Linear(7, 1)).double()


@pytest.mark.parametrize("disc_steps", [0, 2])
def test_the_generator_gets_autograds_gradient_of_the_mean_over_discriminators(tmp_path, disc_steps):
    method = {"name": "md_gan", "disc_steps": disc_steps, "eval_samples": 2}
    keys = {"method": method, "model": Own, "steps": 1, "optimizer": {"name": "sgd", "lr": 1}, "split": "label_sorted"}
    after, gan = trained(tmp_path, **keys)[1], prepare(load_config(JOB | keys)).learner.model
    noise = torch_stream(1, "latent", 0, 1)
    fakes = [gan.generator(torch.randn(32, 5, generator=noise).double()) for _ in range(2)][1]
    losses = []
    for state in worker_states(tmp_path / "run-0", 1):
        judge = copy.deepcopy(gan.discriminator)
        nn.utils.vector_to_parameters(state["state.discriminator.parameters"], judge.parameters())
        losses.append(nn.functional.softplus(-judge(fakes)).mean())
    assert len({loss.item() for loss in losses}) == (5 if disc_steps else 1)
    torch.stack(losses).mean().backward()
    for name, parameter in gan.generator.named_parameters():
        torch.testing.assert_close(parameter - after[f"generator.{name}"], parameter.grad, rtol=0, atol=1e-12)


def test_a_swap_leaves_no_discriminator_in_place_and_resets_adam(tmp_path):
    for swap_every in (0, 2):
        trained(tmp_path, method={"name": "md_gan", "disc_steps": 1, "swap_every": swap_every}, model=SMALL, steps=2)
    kept, swapped = (worker_states(tmp_path / name, 2) for name in ("run-0", "run-1"))
    own, dealt = ([state["state.discriminator.parameters"].tolist() for state in each] for each in (kept, swapped))
    assert sorted(own) == sorted(dealt) and all(a != b for a, b in zip(own, dealt, strict=True))
    assert all(len(state) > 1 for state in kept) and all(len(state) == 1 for state in swapped)


def test_one_fegan_worker_trains_as_plain_torch_does(tmp_path):
    keys = {"method": {"name": "fegan", "local_steps": 3, "eval_samples": 2}, "model": Own, "workers": 1, "steps": 2}
    plan = prepare(load_config(JOB | keys))
    gan, softplus = copy.deepcopy(plan.learner.model), nn.functional.softplus
    generator, judge = gan.generator, gan.discriminator
    optimizers = [torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999)) for network in (generator, judge)]
    for number in range(6):
        if number % 3 == 0:
            torch.manual_seed(derive_seed(1, "dropout", 0, number // 3 + 1))
        reals, fakes = (
            real_images(plan.job, plan.learner, plan.shard(0).batch(number)),
            generator(torch.randn(32, 5).double()),
        )
        assert reals.min() == pytest.approx(-1) and reals.max() == pytest.approx(1)
        for network in range(2):
            gan.zero_grad()
            fooled = softplus(judge(fakes.detach())) + softplus(-judge(reals))
            (fooled / 2 if network else softplus(-judge(fakes))).mean().backward()
            optimizers[network].step()
    torch.testing.assert_close(trained(tmp_path, **keys)[1], dict(gan.state_dict()), rtol=0, atol=1e-12)


def test_weak_workers_take_half_the_steps_and_auto_follows_the_rule(tmp_path):
    method = {"name": "fegan", "local_steps": 4, "weak_fraction": 0.4}
    trained(tmp_path, method=method, model=SMALL, steps=2)
    assert sorted(state["state.generator.0.step"] for state in worker_states(tmp_path / "run-0", 2)) == [4, 4, 8, 8, 8]
    for f, expected in ((0, ("balanced", "kl")), (1, ("random", "uniform"))):
        options = prepare(load_config({"method": method, "model": SMALL, "f": f})).config.method.options
        assert (options["sampling"], options["weighting"]) == expected


@pytest.mark.parametrize("method", [{"name": "md_gan", "disc_steps": 1}, {"name": "fegan", "local_steps": 1}], ids=str)
@pytest.mark.parametrize("model", ["lsgan", "dcgan"])
def test_a_run_writes_sample_grids_and_names_its_features(tmp_path, method, model):
    (tmp_path / "net.py").write_text("import torch\ndef coarse(): return torch.nn.AvgPool2d(8)\n")
    method = method | {"eval_samples": 64, "features": f"{tmp_path}/net.py:coarse"}
    keys = {
        "method": method,
        "model": {"name": model, "width": 2},
        "workers": 2,
        "batch": 4,
        "steps": 2,
        "eval_every": 1,
    }
    summary = run(JOB | keys, tmp_path / "out")
    assert summary["frechet_features"] == method["features"] and 0 < summary["frechet"] < 4 * 16
    assert [Image.open(path).size for path in (tmp_path / "out/samples").iterdir()] == [(8 * 34, 8 * 34)] * 2
    assert load_file(tmp_path / "out/model.safetensors")[f"generator.{4 if model == 'lsgan' else 2}.running_mean"].any()


def test_lsgan_has_the_published_layers():
    gan = prepare(load_config({"method": "md_gan"})).learner.model
    sizes = [
        sum(parameter.numel() for parameter in network.parameters()) for network in (gan.generator, gan.discriminator)
    ]
    convolutions = [9 * a * b + b for a, b in ((128, 128), (128, 64), (64, 1), (1, 16), (16, 32), (32, 64), (64, 128))]
    assert sizes == [101 * 8192 + sum(convolutions[:3]) + 2 * 192, sum(convolutions[3:]) + 2 * 224 + 513]


def test_options_without_a_name_go_to_the_methods_own_optimizer():
    config = load_config({"method": "fegan"}, ["optimizer.lr=0.01", "model.width=4"])
    assert config.optimizer.as_data() == {"name": "adam", "lr": 0.01, "betas": [0.5, 0.999]}
    assert config.model.as_data() == {"name": "lsgan", "width": 4}
