import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd.data.shard import Shard
from quorumsgd.registry import SPLITS


def deal(name, labels, workers, seed=0, **options):
    rng = np.random.default_rng(seed)
    return SPLITS.find(name, "split").call(options, count=len(labels), labels=labels, workers=workers, rng=rng)


@pytest.mark.parametrize(
    ("name", "options"),
    [("iid", {}), ("label_sorted", {}), *[("dirichlet", {"alpha": alpha}) for alpha in (0.001, 0.3, 1000)]],
)
@given(
    workers=st.integers(1, 60), spare=st.sampled_from([0, 1, 500]), classes=st.integers(1, 12), seed=st.integers(0, 999)
)
def test_each_sample_goes_to_one_worker_and_none_is_empty(name, options, workers, spare, classes, seed):
    shares = deal(name, np.arange(workers + spare) % classes, workers, seed, **options)
    assert len(shares) == workers and all(map(len, shares))
    assert sorted(np.concatenate(shares)) == list(range(workers + spare))


def test_alpha_sets_how_much_the_workers_differ():
    labels = np.arange(20_000) % 10

    def largest_share_of_a_class(**split):
        counts = np.array(
            [np.bincount(labels[share], minlength=10) for share in deal(labels=labels, workers=5, **split)]
        )
        return (counts.max(axis=0) / 2000).mean()

    assert largest_share_of_a_class(name="dirichlet", alpha=1000) == pytest.approx(0.2, abs=0.02)
    assert largest_share_of_a_class(name="dirichlet", alpha=0.001) > 0.95
    assert largest_share_of_a_class(name="label_sorted") == 1


@pytest.mark.parametrize("size", [3, 7, 20])
def test_batches_go_through_the_shard_epoch_by_epoch_in_any_order_of_asking(size):
    shard = Shard(None, np.arange(100, 107), size, seed=1, rank=2)
    batches = [shard.batch_indices(number).tolist() for number in range(7)]
    epochs = np.reshape(batches, (size, 7))
    assert (np.sort(epochs) == np.arange(100, 107)).all() and len(np.unique(epochs, axis=0)) > 1
    assert [shard.batch_indices(number).tolist() for number in (6, 0, 3)] == [batches[6], batches[0], batches[3]]
