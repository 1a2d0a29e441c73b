import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import Aggregator, QuorumError, aggregate, run
from quorumsgd.aggregators.fldetector_maths import upper_cluster
from quorumsgd.config.plugin import Plugin
from quorumsgd.streams import derive_seed
from tests.aggregators import reference_baselines as reference
from tests.aggregators.checks import assert_follows, echo, nobody, rounds, sample

seeds, sizes = st.integers(0, 10**6), st.sampled_from([(7, 1), (10, 2), (15, 3)])
DTYPES = [(torch.float64, 1e-9), (torch.float32, 1e-5)]
LAYERS = {"weight": slice(0, 150), "bias": slice(150, 203)}
SHAPES = {"weight": (3, 50), "bias": (53,)}


def assert_agrees(call, rows, expected_for):
    for dtype, tolerance in DTYPES:
        expected = expected_for(rows.to(dtype).double().numpy())
        np.testing.assert_allclose(call(rows.to(dtype)), expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("attack", [nobody, echo])
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
def test_foolsgold_follows_its_definition_while_workers_come_and_go(attack, dtype, tolerance):
    assert_follows(Plugin("foolsgold"), reference.FoolsGold(), rounds(attack, steps=30), dtype, 10 * tolerance)


@given(seeds, sizes)
def test_flame_admits_whom_hdbscan_does(seed, size):
    rows, point = sample(size[0], 203, size[1], seed), 30 * sample(1, 203, 0, seed + 1)[0]
    assert_agrees(
        lambda rows: Aggregator("flame", noise=0)(rows, parameters=point, step_size=0.1),
        rows,
        lambda rows: reference.flame(rows, list(point.numpy() - 0.1 * rows)),
    )
    assert_agrees(lambda rows: aggregate(rows, "flame", noise=0), rows, lambda rows: reference.flame(rows, list(rows)))


def test_flames_noise_goes_with_the_median_length():
    rows = torch.zeros(3, 40_000)
    rows[:, 0] = torch.tensor([4.0, 5, 600])
    assert aggregate(rows, "flame", noise=0.01)[1:].std() == pytest.approx(0.05, rel=0.02)


@given(seeds, sizes)
def test_signguard_keeps_whom_mean_shift_does(seed, size):
    rows = sample(size[0], 2003, size[1], seed)
    rows = (rows + torch.from_numpy(np.random.default_rng(seed).normal(0, 0.3, (size[0], 1)))) * (rows.abs() > 0.2)
    assert_agrees(lambda rows: aggregate(rows, "signguard", share=1), rows, reference.signguard)


@given(seeds, sizes, st.sampled_from([None, 0, 5]))
def test_the_robust_learning_rate_agrees(seed, size, threshold):
    assert_agrees(
        lambda rows: aggregate(rows, "rlr", f=size[1], threshold=threshold),
        sample(size[0], 203, size[1], seed),
        lambda rows: reference.robust_lr(rows, size[1] + 1 if threshold is None else threshold),
    )


@pytest.mark.parametrize(
    ("n", "f", "threshold"),
    [(10, 1, 4), (33, 3, 8), (40, 4, 8), (11, 5, 6), (1, 0, 1)],  # the authors' three, then f + 1, then n
)
def test_the_robust_learning_rates_threshold_is_the_authors_by_default(n, f, threshold):
    rows = torch.ones(n, n).triu()  # column j has j + 1 votes
    assert (aggregate(rows, "robust_lr", f=f) < 0).sum() == threshold - 1


@pytest.mark.parametrize(("layers", "sparse_columns"), [(SHAPES, LAYERS["weight"]), (LAYERS, slice(None))])
@given(seed=seeds, size=sizes)
def test_lasa_agrees_layer_by_layer(layers, sparse_columns, seed, size):
    assert_agrees(
        lambda rows: Aggregator("lasa")(rows, layers=layers),
        sample(size[0], 203, size[1], seed),
        lambda rows: reference.lasa(rows, LAYERS, sparse_columns),
    )


def test_lasa_averages_all_clipped_rows_where_none_is_ordinary():
    rows = torch.tensor([[3.0, 4], [0, 50], [1, 0]])  # the median length is 5
    assert aggregate(rows, "lasa", sparsity=0, length_radius=0).tolist() == pytest.approx([4 / 3, 3])


@pytest.mark.parametrize("rule", ["lasa", "foolsgold"])
def test_a_run_tells_a_rule_the_layers_shapes(rule):
    shapes, own = {"w1": (3, 64), "b1": (3,), "w2": (10, 3), "b2": (10,)}, Aggregator(rule, 1)
    job = {"workers": 5, "f": 1, "steps": 3, "transport": "inprocess", "model": {"name": "mlp", "hidden": 3}}
    job |= {"split": "dirichlet", "device": "cpu"}
    by_hand = run(job | {"rule": lambda rows: own(rows, layers=shapes)})
    assert run(job | {"rule": rule})["model_sha256"] == by_hand["model_sha256"]


def test_foolsgold_compares_the_output_layers_weights_and_reads_a_state_of_whole_rows():
    shapes = {"hidden": (2, 2), "output": (3, 2), "bias": (3,)}
    first, second = sample(6, 13, 1, seed=1), sample(6, 13, 1, seed=2)
    expected, on_whole_rows, resumed = (Aggregator("foolsgold") for _ in range(3))
    expected(first[:, 4:10]), expected(second[:, 4:10]), on_whole_rows(first)
    resumed.load_state_dict(on_whole_rows.state_dict())
    torch.testing.assert_close(resumed(second, layers=shapes), expected.weights @ second)
    on_whole_rows(second)
    assert not torch.allclose(on_whole_rows.weights, expected.weights)
    with pytest.raises(QuorumError, match="Pass the same layers in every call"):
        resumed(second)


@pytest.mark.parametrize("layers", [{"w": (2, 2)}, {"w": (-1, -5)}, {"w": (2, 2), "b": slice(4, 5)}, {}])
def test_layers_that_do_not_cover_a_row_are_refused(layers):
    with pytest.raises(QuorumError, match="Map names to shapes or to slices that cover the 5 columns"):
        Aggregator("lasa")(torch.ones(3, 5), layers=layers)


def test_signguard_takes_its_signs_from_one_run_of_adjacent_coordinates():
    rows = torch.ones(5, 1000)
    rows[0, 500:] = -1  # of the runs of 100, those in the first half do not show it
    kept = {bool(aggregate(rows, "signguard", seed=seed, report=True).weights[0]) for seed in range(10)}
    assert kept == {False, True}


def test_zeno_penalises_the_mean_of_the_squares():
    rows = torch.tensor([[2.0] * 4, [0] * 4])
    # The first row has the loss 0 and the penalty 0.2 * 4, and the second the loss 1. The sum would cost 0.2 * 16.
    assert Aggregator("zeno", 1, rho=0.2)(rows, loss_after=lambda row: 1 - row[0] / 2).tolist() == [2] * 4


@given(seeds, sizes)
def test_zeno_agrees(seed, size):
    point = sample(1, 203, 0, seed + 1)[0].numpy()

    def loss(weights):
        return np.abs(weights).sum()

    assert_agrees(
        lambda rows: Aggregator("zeno", size[1], rho=0.01)(rows, loss_after=lambda v: loss(point - 0.3 * v.numpy())),
        sample(size[0], 203, size[1], seed),
        lambda rows: reference.zeno(rows, size[1], loss, point, 0.3, 0.01),
    )


def test_zeno_says_what_it_lacks():
    with pytest.raises(QuorumError, match="needs loss_after. Pass loss_after="):
        aggregate(torch.ones(3, 2), "zeno")
    with pytest.raises(QuorumError, match="Set validation"):
        run({"rule": "zeno", "transport": "inprocess"})


def test_fldetector_follows_its_definition_on_a_quadratic_and_flags_the_erratic():
    rng = np.random.default_rng(0)
    curvature, optima, point = rng.uniform(0.5, 2, 30), rng.normal(size=(9, 30)), 10 * rng.normal(size=30)
    rule, expected = Aggregator("fldetector", 2, window=3, start=8), reference.FLDetector(window=3, start=8)
    for step in range(1, 12):
        rows = curvature * (point - optima) + 0.05 * rng.normal(size=(9, 30))
        rows[[2, 5]] += rng.normal(size=(2, 30))
        vector = rule(rows, parameters=point).numpy()
        draws = np.random.default_rng(derive_seed(0, "rule", 0, step))
        np.testing.assert_allclose(vector, expected.step(rows, point, draws), rtol=0, atol=1e-12)
        if 3 <= step < 8:
            np.testing.assert_allclose(rule.state_dict()["rule.shares"].mean(dim=0) / 9, expected.scores(), rtol=1e-7)
        assert (rule.weights == 0).nonzero().flatten().tolist() == ([2, 5] if step >= 8 else [])
        point = point - 0.2 * vector


def test_the_gap_statistic_agrees_on_one_cluster_and_on_two():
    verdicts = []
    for gap in (0, 1, 3, 8):
        scores = np.random.default_rng(gap).normal(size=12) + gap * (np.arange(12) % 4 == 0)
        verdicts.append(sorted(upper_cluster(scores, np.random.default_rng(1))))
        assert verdicts[-1] == reference.higher_cluster(scores, np.random.default_rng(1))
    assert (verdicts[0], verdicts[-1]) == ([], [0, 4, 8])


@pytest.mark.parametrize("rule", ["foolsgold", "flame", "signguard", "fldetector", "lasa", "zeno"])
def test_each_withstands_an_attack_that_ruins_the_average(rule):
    job = {"workers": 9, "f": 2, "steps": 60, "transport": "inprocess", "optimizer": {"lr": 0.3}, "validation": 0.1}
    job |= {"attack": {"name": "ipm", "epsilon": 8}, "batched": True, "checkpoint_every": 0}
    assert run(job | {"rule": "average"})["accuracy"] < 0.3 and run(job | {"rule": rule})["accuracy"] > 0.8
