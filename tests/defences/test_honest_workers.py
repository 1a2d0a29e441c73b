"""No honest worker is banned: rounding is told from lies, and a job that cannot be repeated is refused beforehand."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from quorumsgd import Config, run
from quorumsgd.compute.portable_dropout import PortableDropout, use_portable_dropout
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError, RunError
from quorumsgd.messages import ROW
from quorumsgd.plan.auditing import random_hardware
from quorumsgd.plan.prepare import prepare
from quorumsgd.streams import global_stream
from quorumsgd.task import Result, Task
from tests.defences.claims import claim, recomputer, shifted
from tests.runs.jobs import cluster, start_server, start_workers
from tests.runs.training import small_convnet

JOB = {"workers": 3, "f": 1, "rule": "median", "steps": 15, "audit": 3, "transport": "inprocess", "checkpoint_every": 0}


def test_a_relu_that_the_last_bit_tips_is_no_lie_but_a_lie_of_that_size_elsewhere_is():
    plan, server = recomputer(model={"name": "mlp", "hidden": 4}, batch=4)
    layer = next(module for module in plan.learner.model.modules() if isinstance(module, nn.Linear))
    clear = Task("grad", 1, 0, plan.learner.snapshot())
    with torch.no_grad():
        layer.bias[0] -= layer(plan.shard(0).batch(0).inputs.flatten(1))[0, 0] + 1e-6  # just off for the first sample
        task = Task("grad", 1, 0, plan.learner.snapshot())
        layer.bias[0] += 2e-6  # and on hardware that rounds otherwise, just on
    tipped, own = server.result(task._replace(tensors=plan.learner.snapshot())), server.result(task)
    gap = tipped.tensors[ROW] - own.tensors[ROW]
    assert gap.norm() > 0.05 * own.tensors[ROW].norm()
    assert server.mismatch(claim(task, tipped), own) is None
    own = server.result(clear)
    assert server.mismatch(claim(clear, shifted(own, gap)), own)


def test_a_gradient_that_has_all_but_vanished_may_differ_wholly():
    plan, server = recomputer()
    task, tiny = Task("grad", 1, 0, plan.learner.snapshot()), torch.full([plan.learner.size], 1e-10)
    own = Result({ROW: tiny}, {"loss": 0.0})
    assert server.mismatch(claim(task, shifted(own, -tiny)), own) is None


@pytest.mark.parametrize("method", ["sgd", {"name": "local_sgd", "local_steps": 3}], ids=str)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_hardware_that_autocasts_other_layers_is_no_liar(precision, method):
    """The extreme of it: the worker rounds nothing at all."""
    keys = {"model": small_convnet, "method": method, "wire": "bfloat16", "optimizer": "adam"}
    (plan, server), (_, worker) = recomputer(**keys, precision=precision), recomputer(**keys)
    for step in range(1, 30):
        model = plan.learner.snapshot()
        model["parameters"] = model["parameters"].bfloat16()
        task = Task(*plan.spec.forms, step, 0, model, {"lr_factor": 1.0})
        assert server.mismatch(claim(task, worker.result(task)), server.result(task)) is None


def test_a_relu_that_rounded_activations_tip_is_no_lie_whatever_jitter_is_drawn():
    """At this step, the narrow jitters often leave that ReLU as it is."""
    keys = {"model": small_convnet, "wire": "bfloat16"}
    (plan, server), (_, worker) = recomputer(**keys, precision="float16"), recomputer(**keys)
    model = plan.learner.snapshot()
    task = Task("grad", 3, 0, model | {"parameters": model["parameters"].bfloat16()})
    claimed, own = claim(task, worker.result(task)), server.result(task)
    assert [server.mismatch(claimed, own) for _ in range(10)] == [None] * 10


def test_a_server_with_other_threads_bans_nobody(commands, tmp_path):
    model = "tests.runs.training:small_convnet"
    cluster(commands, workers=2, steps=30, audit=2, model=model, precision="bfloat16", wire="bfloat16")
    start_workers(commands, range(2))
    assert "finished after 30 steps" in start_server(commands, "--set", "threads=2").succeeds().output


def test_a_worker_that_keeps_its_own_momentum_is_refused_and_not_banned(commands):
    cluster(commands, workers=1, audit=1)
    (worker,) = start_workers(commands, [0], "--set", "audit=0")
    start_server(commands)
    assert worker.wait() == 2 and "audit" in worker.output


@given(st.floats(0.05, 0.95), st.integers(0, 1000))
def test_portable_dropout_keeps_its_share_independently_and_keeps_the_mean(p, seed):
    with global_stream(seed):
        first, second = (PortableDropout(p, 0)(torch.ones(40_000)) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    # A share of 40,000 has a deviation of at most 0.0025.
    assert (first > 0).float().mean() == pytest.approx(1 - p, abs=0.0125)
    for one, other in ((first, second), (first[1:], first[:-1])):
        assert (one * other > 0).float().mean() == pytest.approx((1 - p) ** 2, abs=0.0125)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(nn.Dropout1d, (9, 9, 4)), (nn.Dropout1d, (40, 4)), (nn.Dropout2d, (9, 9, 2, 2)), (nn.Dropout3d, (40, 2, 2, 2))],
)
def test_spatial_dropout_drops_the_same_units_as_torchs(kind, shape):
    def constant_axes(model):
        with global_stream(0):
            masked = model(torch.ones(shape))
        return [bool((masked.amin(axis) == masked.amax(axis)).all()) for axis in range(len(shape))]

    use_portable_dropout(model := nn.Sequential(kind()))
    assert isinstance(model[0], PortableDropout) and constant_axes(model) == constant_axes(kind())
    assert model.eval()(torch.ones(shape)).eq(1).all()


def test_a_checkpointed_block_drops_the_same_units_again():
    values = torch.ones(200, requires_grad=True)
    dropped = checkpoint(lambda x: PortableDropout(0.5, 0)(x).square(), values, use_reentrant=False)
    dropped.sum().backward()
    assert values.grad.equal(2 * dropped.detach())


class Noisy(nn.Linear):
    def __init__(self, source: str):
        super().__init__(64, 10)
        self.source, self.calls = source, 0

    def forward(self, inputs):
        self.calls += 1
        noise = {"torch": lambda: torch.rand(()), "calls": lambda: self.calls, "python": lambda: random.random() > 2}
        return super().forward(inputs.flatten(1) + noise[self.source]())


def test_only_a_model_with_draws_of_its_own_ties_a_cluster_to_one_kind_of_hardware():
    assert not random_hardware(prepare(Config(**JOB, model=small_convnet)).job, 0)
    (hardware,) = random_hardware(prepare(Config(**JOB, model={"name": Noisy, "source": "torch"})).job, 0).values()
    assert hardware.startswith("a CPU")


class Unseeded(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + np.random.default_rng().random(), label


def unseeded():
    return [Unseeded(torch.zeros(40, 4), torch.arange(40) % 2)] * 2


CALLS = itertools.count(1)


def fading_loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets) / next(CALLS)


class RarelyUnseeded(TensorDataset):
    """The check before the run reads the samples 0 and 2, and not 1."""

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + (index == 1) * 100 * torch.from_numpy(np.random.default_rng().normal(size=400)).float(), label


def rarely_unseeded():
    return [RarelyUnseeded(torch.ones(64, 400), torch.arange(64) % 2)] * 2


@pytest.mark.parametrize("attack", ["none", "sign_flip"])
def test_chance_that_the_check_misses_stops_the_run_and_passes_neither_for_a_lie_nor_for_rounding(attack, tmp_path):
    job = JOB | {"data": rarely_unseeded, "attack": attack, "batch": 64, "optimizer": {"lr": 1e-9}}
    with pytest.raises(RunError, match=r"at step \d+, .* twice and got two results"):
        run(job, tmp_path)
    assert not (tmp_path / "bans.json").exists()


def private(rank):
    return [TensorDataset(torch.zeros(40, 4), torch.arange(40) % 2)] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": private}, "each worker has its own data.\n.* by a vote"),
        ({"data": unseeded}, "gives other samples each time"),
        ({"model": {"name": Noisy, "source": "calls"}}, "model .* does not follow from the weights"),
        ({"model": {"name": Noisy, "source": "python"}}, "model .* does not follow from the weights"),
        ({"loss": fading_loss}, "loss .* does not follow from the weights"),
        ({"rule": {"name": "monna", "pivot": 2}}, "once audits have banned 1, monna has pivot 2, but there are 2 rows"),
        ({"method": "fegan"}, "method is fegan: a reply may depend on"),
        ({"audit": 4}, "audit asks for 4 replies, but a round has 3"),
        ({"audit": -1}, "audit.replies"),
        ({"audit": {"tolerence": 0.1}}, "Did you mean tolerance"),
        ({"audit": {"tolerance": 1}}, "audit.tolerance"),
    ],
)
def test_a_job_that_cannot_be_audited_is_refused_with_the_cause(keys, message):
    with pytest.raises(InputError, match=message):
        run(JOB | keys)


@pytest.mark.parametrize("audit", [2, 2.0, {"replies": 2}])
def test_the_tolerance_can_be_set_on_any_spelling(audit):
    loaded = load_config({"audit": audit}, ["audit.tolerance=0.2"]).audit
    assert (loaded.replies, loaded.tolerance) == (2, 0.2)
