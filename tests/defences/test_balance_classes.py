import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.data import TensorDataset

from quorumsgd import Config, run
from quorumsgd.data.class_balance import ClassBalance, with_prior
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Site
from quorumsgd.plan.prepare import prepare

JOB = {"workers": 7, "f": 2, "steps": 8, "transport": "inprocess", "balance_classes": True, "checkpoint_every": 0}
JOB |= {"split": {"name": "dirichlet", "alpha": 0.3}}


def test_the_prior_follows_the_counts_up_to_thirty():
    labels = np.repeat([0, 1, 3], [500, 10, 30])
    assert ClassBalance(np.arange(540), labels, 5).log_prior.exp().tolist() == pytest.approx(
        [3 / 7, 1 / 7, 1e-9, 3 / 7, 1e-9]
    )


@given(st.lists(st.integers(0, 90), min_size=1, max_size=6).filter(any), st.integers(1, 70), st.integers(0, 99))
def test_a_batch_has_each_class_s_share_to_within_one_sample_and_only_the_worker_s_samples(counts, size, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    drawn = ClassBalance(1000 + 2 * np.arange(len(labels)), labels, len(counts)).draw(size, rng)
    shares = size * np.minimum(counts, 30) / np.minimum(counts, 30).sum()
    assert len(drawn) == size and drawn.min() >= 1000 and not (drawn % 2).any()
    assert np.abs(np.bincount(labels[(drawn - 1000) // 2], minlength=len(counts)) - shares).max() < 1


def test_in_the_long_run_each_sample_is_drawn_as_its_prior_says():
    balance, rng = ClassBalance(np.arange(63), np.repeat([0, 1], [60, 3]), 2), np.random.default_rng(0)
    times = np.bincount(np.concatenate([balance.draw(8, rng) for _ in range(8250)]))
    # 66,000 draws: 30/33 of them over 60 samples, and 3/33 over 3.
    assert times.tolist() == pytest.approx([1000] * 60 + [2000] * 3, rel=0.12)


def test_logits_and_log_probabilities_are_adjusted_alike():
    # Equal logits under the prior (1/4, 3/4) give class 1 the probability 3/4. The third output has no class.
    logits, log_prior, label = torch.zeros(1, 3), torch.tensor([0.25, 0.75]).log(), torch.tensor([1])
    assert cross_entropy(with_prior(logits, log_prior), label) == pytest.approx(-math.log(0.75))
    assert nll_loss(with_prior(logits.log_softmax(1), log_prior), label) == pytest.approx(-math.log(0.75))


def test_it_shrinks_the_spread_between_the_workers_mean_gradients():
    def spread(balance_classes):
        plan = prepare(Config(**JOB | {"balance_classes": balance_classes, "accumulate": 20}))
        sites = [Site(plan.job, rank, plan.learner, plan.shard(rank)) for rank in range(7)]
        return torch.stack([site.gradient({}, 1).row[-10:] for site in sites]).std(dim=0).norm()  # of the last bias

    assert spread(True) < 0.3 * spread(False)


@pytest.mark.parametrize("attack", ["none", "label_flip"])
def test_the_batched_simulator_agrees(attack):
    job = JOB | {"attack": attack, "rule": "average"}
    assert run(job | {"batched": True})["test_loss"] == pytest.approx(run(job)["test_loss"], 1e-5)


@pytest.mark.parametrize("method", ["sgd", "sam", "sampa", "local_sgd"])
def test_a_resume_ends_with_the_same_model(method, tmp_path):
    job = JOB | {"method": method}
    run(job | {"steps": 3}, tmp_path)
    whole = run(job)["model_sha256"]
    assert (
        run(job, tmp_path, resume=True)["model_sha256"]
        == whole
        != run(job | {"balance_classes": False})["model_sha256"]
    )


def skewed(rank):
    """Two classes a deviation either side of zero. Every worker has twenty times as many of class 0."""
    labels = torch.arange(2000) % 2 if rank is None else (torch.arange(1050) < 50).long()
    noise = torch.randn(len(labels), 1, generator=torch.Generator().manual_seed(rank or 9))
    return [TensorDataset(2 * labels[:, None] - 1 + noise, labels)] * 2


def test_on_private_data_it_learns_the_classifier_for_equal_classes():
    # That one cuts at 0 and is right in 84%. The one for the workers' own prior cuts at ln(20) / 2 and is right in 65%.
    job = JOB | {"data": skewed, "split": "iid", "steps": 150, "workers": 5, "optimizer": {"lr": 0.3}}
    assert run(job)["accuracy"] > 0.82 and run(job | {"balance_classes": False})["accuracy"] < 0.72


def summed(outputs, targets):
    return cross_entropy(outputs, targets, reduction="sum") / 32


def test_cross_entropy_of_the_user_s_own_will_do():
    job = JOB | {"batch": 32}
    assert run(job | {"loss": summed})["accuracy"] == run(job)["accuracy"]


def one_hot_mse(outputs, targets):
    return (outputs - torch.eye(10)[targets]).square().mean()


def hinge(outputs, targets):
    return torch.nn.functional.multi_margin_loss(outputs, targets)


def weighted(outputs, targets):
    return cross_entropy(outputs, targets, weight=torch.arange(1.0, 11))


def one_class_each(labels, workers):
    return [np.flatnonzero(labels == rank) for rank in range(workers)]


def never_0_with_1(labels, workers):
    return [np.flatnonzero(labels != rank % 2) for rank in range(workers)]


def one_private_class(rank):
    labels = torch.arange(40) % 2 if rank is None else torch.full([40], rank % 2)
    return [TensorDataset(torch.zeros(40, 4), labels)] * 2


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"split": never_0_with_1}, "no worker holds both classes of 1 of the 45 pairs"),
        ({"split": "iid", "data": one_private_class}, "worker 3 holds 1 of 2 classes"),
    ],
)
def test_classes_that_may_meet_on_no_worker_are_warned_of(keys, warning, caplog):
    run(JOB)
    assert "balance_classes" not in caplog.text
    run(JOB | keys)
    assert warning in caplog.text


def regression():
    return [TensorDataset(torch.zeros(40, 4), torch.zeros(40))] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": regression, "loss": "mse", "split": "iid"}, "has no single class"),
        ({"loss": {"name": "cross_entropy", "label_smoothing": 0.1}}, "loss.label_smoothing would undo"),
        *[({"loss": loss}, "is not plain cross-entropy") for loss in (one_hot_mse, hinge, weighted)],
        ({"split": one_class_each, "workers": 10}, "no worker holds both classes of 45 of the 45 pairs"),
    ],
)
def test_a_job_that_it_does_not_suit_is_refused_with_the_cause(keys, message):
    with pytest.raises(InputError, match=f"balance_classes is true, but .*{message}"):
        run(JOB | keys)


@pytest.mark.parametrize("method", ["d_rr", "cd_grab", "md_gan", "fegan"])
def test_a_method_that_it_does_not_suit_is_refused(method):
    with pytest.raises(InputError, match=f"balance_classes needs .*, but method is {method}: "):
        run(JOB | {"method": method})


def test_a_private_stream_is_refused_and_not_trained_unbalanced():
    pairs = torch.utils.data.TensorDataset(torch.rand(8, 2), torch.arange(8) % 2)

    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (pairs[number] for number in range(8))

    def data(rank):
        return (None, pairs) if rank is None else (Streamed(), None)

    with pytest.raises(InputError, match="has no single class"):
        run({"data": data, "balance_classes": True, "workers": 2, "steps": 1, "transport": "inprocess"})
